import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks import fleet
from benchmarks.fleet.servers import Model, Simulation
from benchmarks.table import publish
from flows.recipes.configuring import load_config
from infra import models, open_searcher
from infra.engines.sglang.connection import Connection
from mcts_core import Problem
from mcts_core.config import TinyModelConfig


def one_round(folder: Path, servers: int, problems: int | None) -> dict[str, float]:
    """One search with the settings of `recommended`."""
    recipe, urls = load_config("recommended"), [f"http://simulated-{number}" for number in range(servers)]
    asked = [
        Problem(question=f"Problem {n:06}: {'x' * 40}", answer="7") for n in range(problems or recipe.search.problems)
    ]
    prompter = models.load_prompter(folder, recipe.prompt)
    endings = (prompter.response(f"\nThe answer is {number}") for number in (7, 8))
    model = Model(len(prompter.prompt(asked[0].without_labels())), prompter.encode("abcdefgh"), *endings)
    simulation = Simulation(urls, model)
    engine = recipe.engine.model_dump(include={"problems_in_flight", "max_requests"}) | {"urls": urls}
    prompt = recipe.prompt.model_dump(include={"max_tokens", "response_tokens"})
    with (
        patch.object(Connection, "request", staticmethod(simulation.request)),
        open_searcher(folder, engine=engine, prompt=prompt) as searcher,
    ):
        trees = searcher.search(asked)
    kept, sampled = sum(tree.sampled_tokens for tree in trees), sum(s.tokens for s in simulation.servers.values())
    return {
        "seconds": simulation.now,
        "tokens_per_second": kept / simulation.now,
        "dropped_share": max(0.0, 1 - kept / sampled),
        "solved": sum(tree.solved for tree in trees),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=fleet.__doc__)
    parser.add_argument("--problems", type=int, help="in the round; by default those of `recommended`")
    parser.add_argument("--checkout", type=Path, help="simulate that code instead of this")
    options = parser.parse_args()
    if options.checkout:
        with tempfile.TemporaryDirectory() as folder:  # in which only the benchmarks are ours
            Path(folder, "benchmarks").symlink_to(Path(__file__).parents[1])
            words = [
                sys.executable,
                "-m",
                "benchmarks.fleet",
                *(["--problems", str(options.problems)] * bool(options.problems)),
            ]
            variables = os.environ | {"PYTHONPATH": str(options.checkout.absolute())}
            raise SystemExit(subprocess.run(words, cwd=folder, env=variables, check=False).returncode)
    with tempfile.TemporaryDirectory() as folder:
        models.build_tiny_model(Path(folder), TinyModelConfig(), 0)
        config = Path(folder, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 4096}))
        one, eight = (one_round(Path(folder), servers, options.problems) for servers in (1, 8))
    print("This is a simulation. Tokens that were sampled ahead and then dropped do not count as speed.")
    figures = {f"{name}_{key}": value for name, each in (("one", one), ("eight", eight)) for key, value in each.items()}
    publish(figures | {"speedup": eight["tokens_per_second"] / one["tokens_per_second"], "simulated": True})


if __name__ == "__main__":
    main()
