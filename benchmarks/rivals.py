"""Trains one method from a run's round, on that run's problems and a given number of sampled tokens, and tests it.

Run it once for each method that is to be set beside the run. It trains in a session, and so stores no round.
"""

import argparse
import tempfile
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.table import publish
from infra import open_searcher, open_session
from infra.runs.record import RunRecord, open_round
from infra.session import Session
from mcts_core.config import apply_overrides
from mcts_core.problems.types import Problem

SAMPLED_PROBLEMS = 200  # for pass@8, which costs several greedy evaluations
FIRST_WAVE = 32  # problems, from which the tokens of the next are estimated


def measure(model: str, record: RunRecord, engine: dict[str, Any]) -> dict[str, float]:
    """Greedy accuracy on the run's held-out sets, and the share of test problems that eight sampled answers solve."""
    validation = list(record.problems("validation"))
    test = [problem for name in record.test_sets for problem in record.problems(name)]
    shared = {"strategy": "sample", "prompt": record.config.prompt.model_dump(mode="json"), "engine": engine}
    with open_searcher(model, leaves=1, greedy_first=True, **shared) as greedy:
        trees = greedy.search(validation + test)
    with open_searcher(model, leaves=8, temperature=record.config.eval.temperature, **shared) as sampling:
        sampled = sampling.search(test[:SAMPLED_PROBLEMS])
    groups = {"validation": trees[: len(validation)], "test": trees[len(validation) :], "pass_at_8": sampled}
    figures = {name: 100 * fmean(tree.solved for tree in group) for name, group in groups.items()}
    return figures | {"answer_tokens": fmean(tree.sampled_tokens for tree in trees)}


def train(session: Session, problems: list[Problem], rounds: int, tokens: int) -> dict[str, float]:
    """Each round searches as many problems as its share of the tokens pays for, by the cost of the last ones."""
    stream, spent, updates = cycle(problems), 0, 0
    trees = session.search(islice(stream, min(FIRST_WAVE, len(problems))))
    cost = fmean(tree.sampled_tokens for tree in trees)
    for number in range(1, rounds + 1):
        left = tokens * number / rounds - spent - sum(tree.sampled_tokens for tree in trees)
        trees += session.search(islice(stream, max(1, round(left / cost))))
        figures = session.learn(trees)
        spent, updates = spent + figures["sampled_tokens"], updates + figures["updates"]
        print(f"round {number}: {len(trees)} problems, {figures}", flush=True)
        cost, trees = figures["sampled_tokens"] / len(trees), []
    return {"sampled_tokens": spent, "updates": updates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", help="RUN@ROUND, which brings its settings and its problems")
    parser.add_argument("settings", nargs="*", help="the method, each change as key=value")
    parser.add_argument("--rounds", type=int, default=10, help="with 0, the run's own round is tested")
    parser.add_argument("--tokens", type=int, default=280_000, help="those to sample, over all rounds")
    options = parser.parse_intermixed_args()
    record, settings = open_round(options.start)[0], apply_overrides({}, options.settings)
    engine = settings.get("engine", {})
    if not options.rounds:
        publish(measure(options.start, record, engine))
        return
    problems, seen = list(record.problems("train")), record.config.warm_start.problems
    with tempfile.TemporaryDirectory() as folder:
        with open_session(options.start, **settings) as session:
            spent = train(session, problems[seen:] + problems[:seen], options.rounds, options.tokens)
            trained = session.save(Path(folder, "model"))
        publish(spent | measure(str(trained), record, engine))


if __name__ == "__main__":
    main()
