"""A loop on the `openai` client: the model answers, and is then asked to check itself."""

from openai import OpenAI


def solve(row, base_url):
    client = OpenAI(base_url=base_url, api_key="none")
    messages = []
    for request in (row["question"], 'Check your work, and end with "The answer is" and the result.'):
        messages.append({"role": "user", "content": request})
        reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
        messages.append(reply)
    return reply.content  # a text goes to the run's grader
