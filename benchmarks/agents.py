"""What the endpoint costs the search's process, with an engine that answers at once and real agents' processes."""

import json
import time
from collections.abc import Mapping, Sequence
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

EPISODES = 32


def chat(row: Mapping[str, Any], base_url: str) -> float:
    """An agent that appends, with a light client."""
    address, messages = urlsplit(base_url), []
    connection = HTTPConnection(address.netloc)
    for turn in range(row["turns"]):
        messages.append(
            {"role": "user", "content": f"You are in room {turn}. There is a door to the north, and a key."}
        )
        connection.request("POST", f"{address.path}/chat/completions", json.dumps({"messages": messages}).encode())
        messages.append(json.load(connection.getresponse())["choices"][0]["message"])
    return 1.0


def main() -> None:
    # Not at the top, since each agent's process imports this file.
    from benchmarks.measuring import MODEL
    from benchmarks.table import publish
    from infra import models
    from infra.searching import config_with
    from infra.workbench import Workbench
    from mcts_core import Problem
    from mcts_core.engine import Sample, Sampling, Tokens, together

    settings = {"strategy": "sample", "leaves": 1, "prompt": {"max_tokens": 8192}}
    config = config_with(MODEL, settings | {"environment": {"agent": f"{__file__}:chat", "max_turns": 200}}, trust=True)
    prompter = models.load_prompter(models.find_model(MODEL), config.prompt)
    reply = prompter.reply("take the key and go north")

    class InstantEngine:
        async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
            return [Sample(reply, [-0.1] * len(reply), "eos") for _ in draws]

    with Workbench(config) as bench:
        searcher = bench.searcher(InstantEngine(), prompter, config.search.judge)

        def cpu_seconds(turns: int) -> float:
            """Of one episode."""
            rows = [Problem(kind="custom", columns={"turns": turns}, situation=str(n)) for n in range(EPISODES)]
            started = time.process_time()
            trees = bench.wait(together(searcher.for_training(row, bench.grader, 0) for row in rows))
            if not all(tree.final.reward == 1 and tree.tool_use["turns"] == turns for tree in trees):
                raise SystemExit("an episode did not end as it should")
            return (time.process_time() - started) / EPISODES

        cpu_seconds(2)  # which starts the processes, and has the trial
        costs = {turns: cpu_seconds(turns) for turns in (8, 16, 32, 64, 128)}
    publish({f"requests_per_cpu_second_at_{turns}_turns": turns / cost for turns, cost in costs.items()})


if __name__ == "__main__":
    main()
