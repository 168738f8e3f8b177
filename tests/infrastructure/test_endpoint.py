"""The endpoint, as the official client sees it."""

import json
import subprocess
from runpy import run_path

import openai
import psutil
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from infra.agents.conversations import Conversations
from infra.agents.endpoint import Endpoint
from infra.workbench import Workbench
from mcts_core.text.prompts import Prompter
from tests.support.agents import user
from tests.support.needs import ROOT
from tests.support.runs import BIN
from tests.support.talking import Talker, cached_tokenizer, config_for

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def script(seen):
    if "<tool_response>" in seen:
        return {"It is 2.": 1}
    return {f"{CALL}\n{CALL}": 1} if "<tools>" in seen else {"one, two~": 0.7, "three": 0.3}


@pytest.fixture(scope="module")
def talking():
    config, endpoint = config_for("appends"), Endpoint()
    engine = Talker(Prompter(cached_tokenizer("qwen2_5"), config.prompt), script)
    with Workbench(config) as bench:
        bench.wait(endpoint.start())
        yield (
            openai.OpenAI(base_url=endpoint.add(Conversations(engine, engine.prompter).respond), api_key="none"),
            engine,
        )
        bench.wait(endpoint.close())


def complete(client, *messages, **fields):
    sent = {"model": "any", "messages": messages or [user("Count.")], **fields}
    return ChatCompletion.model_validate(json.loads(client.chat.completions.with_raw_response.create(**sent).text))


def test_stop_strings_limits_seeds_and_usage(talking):
    client, engine = talking
    whole, stopped, short = (complete(client, **each) for each in ({}, {"stop": ", t"}, {"max_tokens": 2}))
    choices = [(each.choices[0].message.content, each.choices[0].finish_reason) for each in (whole, stopped, short)]
    assert choices == [("one, two\ufffd", "stop"), ("one", "stop"), ("on", "length")]
    assert whole.usage.prompt_tokens == len(engine.prompter.conversation([user("Count.")]))
    assert whole.usage.completion_tokens == len("one, two~") + 1
    drawn = [[complete(client, temperature=1, seed=n).choices[0].message.content for n in range(9)] for _ in range(2)]
    assert drawn[0] == drawn[1] and len(set(drawn[0])) == 2
    assert [model.id for model in client.models.list()] == ["policy"]


def test_a_conversation_goes_on_from_the_ids_that_were_sampled(talking):
    client, engine = talking
    reply = complete(client, user("Begin.")).choices[0].message
    engine.contexts.clear()
    complete(client, user("Begin."), reply, user("More."))
    assert min(engine.contexts, key=len).count(engine.prompter.encode("é")[0]) == 1


def test_calls_whole_and_streamed(talking):
    client, _ = talking
    [choice] = complete(client, tools=[ADD]).choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and len({call.id for call in calls}) == 2
    assert (calls[0].function.name, json.loads(calls[0].function.arguments)) == ("add", {"a": 1})
    assert len(complete(client, tools=[ADD], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert not complete(client, tools=[ADD], tool_choice="none").choices[0].message.tool_calls
    results = [{"role": "tool", "tool_call_id": call.id, "content": "2"} for call in calls]
    assert (
        complete(client, user("Count."), choice.message, *results, tools=[ADD]).choices[0].message.content == "It is 2."
    )

    sent = {"model": "any", "messages": [user("Count.")], "tools": [ADD], "stream_options": {"include_usage": True}}
    chunks = [
        ChatCompletionChunk.model_validate(c.to_dict()) for c in client.chat.completions.create(**sent, stream=True)
    ]
    assert [call.id for call in chunks[0].choices[0].delta.tool_calls] == [call.id for call in calls]
    assert chunks[1].choices[0].finish_reason == "tool_calls" and chunks[-1].usage.completion_tokens > 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, "`n`"),
        ({"logprobs": True}, "`logprobs`"),
        ({"tool_choice": "required"}, "`tool_choice`"),
        ({"response_format": {"type": "json_object"}}, "`response_format`"),
        ({"frequency_penalty": 0.5}, "`frequency_penalty`"),
        ({"extra_body": {"guided_regex": "a"}}, "`guided_regex` is not supported"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]}, "such as an image"),
        ({"messages": [user("a" * 5000)]}, "prompt.max_tokens is 4000"),
        ({"messages": [{"role": "assistant", "tool_calls": ["add"]}]}, "needs a name"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(talking, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(talking[0], **fields)


def test_only_an_episodes_own_address_answers(talking):
    client, _ = talking
    for path in ("/v1", "/guess/v1"):
        with pytest.raises(openai.APIStatusError, match="no episode"):
            complete(client.with_options(base_url=client.base_url.join(path)))
    with pytest.raises(openai.NotFoundError, match="only POST /chat/completions"):
        client.responses.create(model="any", input="Count.")


@pytest.mark.slow
def test_serve_answers_on_loopback_with_a_runs_champion_and_its_template(smoke):
    question = smoke.problems("test").__next__().question
    with subprocess.Popen([BIN / "mcts-dpo", "serve", smoke.address, "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            client = openai.OpenAI(base_url=server.stdout.readline().decode().strip(), api_key="none")
            answer = complete(client, user(question))
            final = run_path(ROOT / "examples/agents/chat_loop.py")["solve"]({"question": question}, client.base_url)
            listening = [
                each.laddr.ip for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"
            ]
        finally:
            server.terminate()
    assert "####" in answer.choices[0].message.content and listening == ["127.0.0.1"]
    assert answer.usage.prompt_tokens <= len(question) + 2
    assert final, "an agent that was written for training runs against it unchanged"
