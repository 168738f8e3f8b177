"""A plain-text game of TextArena. A row is only a number, such as {"seed": 7}."""

import textarena
from openai import OpenAI


def solve(row, base_url):
    client = OpenAI(base_url=base_url, api_key="none")
    game = textarena.make("GuessTheNumber-v0-raw")
    game.reset(num_players=1, seed=int(row["seed"]))
    messages, is_over = [], False
    while not is_over:
        player, news = game.get_observation()
        messages.append({"role": "user", "content": "\n".join(text for sender, text, _ in news if sender != player)})
        move = client.chat.completions.create(model="policy", messages=messages, max_tokens=32).choices[0].message
        messages.append(move)
        is_over, _ = game.step(move.content)
    rewards, _ = game.close()
    return {"reward": rewards[player], "moves": len(messages) // 2}
