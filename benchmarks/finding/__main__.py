import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import finding
from benchmarks.finding.curves import Point, lead, point_of
from benchmarks.finding.recording import RecordingEngine
from benchmarks.table import publish
from infra import models, read_problems
from infra.runs.resolving import resolve_model
from infra.searching import config_with
from infra.workbench import Workbench
from mcts_core.config import apply_overrides
from mcts_core.engine import together
from mcts_core.problems.types import Problem
from mcts_core.search.tree import Tree

GREEDY = {"strategy": "sample", "greedy_first": True, "until_right": True}


class Searches:
    """One model and one list of problems, searched by one method after another."""

    def __init__(self, options: argparse.Namespace, bench: Workbench, problems: Sequence[Problem]) -> None:
        self.options, self.bench, self.problems = options, bench, problems
        folder = resolve_model(options.model)
        self.engine = RecordingEngine(bench.serve(folder), options.out / f"{models.weights_fingerprint(folder)}.sqlite")
        self.searcher = bench.searcher(
            self.engine, models.load_prompter(folder, bench.config.prompt), bench.config.search.judge
        )

    def _search_settings(self, settings: dict[str, Any]) -> Any:
        shared = apply_overrides({}, self.options.set).get("search", {})
        return config_with(self.options.model, shared | settings, trust=False).search

    async def trees(self, settings: dict[str, Any]) -> list[Tree]:
        searcher = replace(self.searcher, config=self._search_settings(settings))
        grader, seed = self.bench.grader, self.options.seed
        return await together(searcher.for_training(problem, grader, seed) for problem in self.problems)

    async def curve(self, settings: dict[str, Any], greedy: Sequence[Tree]) -> list[Point]:
        """The largest limit comes first, since its batches are fullest, and the others then find all on disk."""
        most = self._search_settings(settings).model_dump()["leaves"]
        points = [point_of(n, await self.trees(settings | {"leaves": n}), greedy) for n in range(most, 1, -1)]
        return points[::-1]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=finding.__doc__)
    parser.add_argument("problems", help="a file or a data set")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="or RUN@ROUND, with its settings"
    )
    parser.add_argument("--count", type=int, default=300, help="the first so many problems")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every method, such as prompt.response_tokens=384"
    )
    parser.add_argument(
        "--methods", type=json.loads, default={"default": {}}, help="a JSON object: names, with settings of `search`"
    )
    parser.add_argument("--temperatures", type=float, nargs="*", default=[0.3, 0.6], help="those of resampling")
    parser.add_argument("--samples", type=int, default=5, help="the most fresh samples after the greedy answer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/finding"), help="where samples are kept")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    rivals = {
        f"resampled at {each:g}": GREEDY | {"temperature": each, "leaves": options.samples + 1}
        for each in options.temperatures
    }
    methods = options.methods | rivals
    with Workbench(config_with(options.model, apply_overrides({}, options.set), trust=False)) as bench:
        searches = Searches(options, bench, read_problems(options.problems, count=options.count))
        greedy = bench.wait(searches.trees(GREEDY | {"leaves": 1}))
        found = bench.wait(together(searches.curve(settings, greedy) for settings in methods.values()))
    curves = dict(zip(methods, found, strict=True))
    print("| Method | Leaves | Further tokens | Solved |\n|---|---|---|---|")
    for name, curve in curves.items():
        for point in curve:
            print(f"| {name} | {point.answers} | {point.tokens:,} | {point.solved} |")
    figures = {
        "problems": len(greedy),
        "missed": sum(not tree.solved for tree in greedy),
        "median_tokens": median(tree.sampled_tokens for tree in greedy),
        "newly_sampled": searches.engine.usage.sampled,
    }
    figures |= {f"{name}: solved": curve[-1].solved for name, curve in curves.items()}
    leads = {f"{name}: lead": lead(curves[name], [curves[rival] for rival in rivals]) for name in options.methods}
    publish(figures | leads)


if __name__ == "__main__":
    main()
