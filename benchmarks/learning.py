"""Is the tree worth it? Methods on two test beds, at equal budgets, over five seeds.

All methods start from the same warm starts, and get their recipe's sampled tokens, cap on trained tokens and number of
updates. Each one's rate is chosen on the validation problems of two seeds; its last round is then tested on every seed.
Everything is stored under --out, so the same command resumes.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from benchmarks.table import publish
from flows.recipes.configuring import load_config
from flows.scheduling.stages import Stage, perform
from infra.machine import processor
from infra.run import Run
from mcts_core.evaluation.statistics import Estimate, average
from mcts_core.search.leaves import answers
from tasks.evaluate import evaluate_set

BEDS = {"short": "testbed-tree", "long": "testbed-long"}
TUNING_SEEDS = 2
RATES = (4e-6, 1e-5, 3e-5, 1e-4, 3e-4, 8e-4, 2.4e-3, 7e-3)
Figures = dict[str, float]


@dataclass(frozen=True)
class Method:
    """`rate` is the middle of the three that are tried first. An ablation has none: it takes the tree's, and
    runs on the short bed only."""

    settings: str
    rate: float | None = None
    is_tree: bool = False


TREE = "repair"
_SAMPLED = "search.strategy=sample search.leaves=6 search.temperature=0.8"
_RESAMPLED = "search.strategy=sample search.greedy_first=true search.until_right=true search.temperature=0.5"
_DPO = "train.objective=dpo train.reference=moving train.beta=0.2 train.length_exponent=1 train.nll_weight=1"
_PUCT = (
    "search.strategy=puct search.step=line search.root_breadth=4 search.breadth=4 search.depth=3 search.iterations=2 "
    "search.stop_when_settled=true search.judge.kind=rollout search.judge.rollouts=2"
)
METHODS = {
    TREE: Method("", 8e-4, is_tree=True),
    "puct, step pairs": Method(f"{_PUCT} {_DPO}", 1e-4, is_tree=True),
    "whole-answer pairs": Method(f"{_SAMPLED} {_DPO}", 1e-4),
    "grpo": Method(f"{_SAMPLED} train.objective=grpo train.kl_weight=0", 1e-4),
    "right answers: sampled": Method(f"{_SAMPLED} train.objective=sft", 1e-4),
    "right answers: greedy": Method("search.strategy=sample search.leaves=1 search.greedy_first=true", 3e-4),
    "right answers: greedy, then up to 2 resampled": Method(f"{_RESAMPLED} search.leaves=3", 3e-4),
    "right answers: greedy, then up to 5 resampled": Method(f"{_RESAMPLED} search.leaves=6", 3e-4),
    "repair, at a random fork": Method("search.fork=random", is_tree=True),
    "repair, contrast on the fork's token": Method("train.contrast=token", is_tree=True),
    "repair, DPO at the fork": Method("train.contrast=dpo train.reference=moving", is_tree=True),
}


def has_right_steps(question: str, response: str) -> bool:
    """Whether a response works a chain such as `7+5-3` from left to right with no slip."""
    total, *changes = map(int, re.findall(r"[+-]?\d+", question))
    steps = [f"{total}{change:+}={(total := total + change)}" for change in changes]
    return response.splitlines()[:-1] == steps


def train_and_evaluate(recipe: str, out: str, overrides: list[str], on: str) -> Figures:
    """The loop without Prefect and MLflow. Only the last round is evaluated, on the one set."""
    with Run(out, load_config(recipe, overrides)) as run, run.writer.advancing():
        last = run.config.rounds
        stages = [Stage(name, number) for number in range(1, last + 1) for name in ("search", "pairs", "train")]
        for stage in (Stage("prepare"), Stage("train"), *stages):
            perform(run, stage)
        figures = {on: 100 * evaluate_set(run, last, on, "greedy").summary["accuracy"]}
        for stage_name, figure in (("search", "sampled_tokens"), ("pairs", "tokens"), ("train", "updates")):
            figures[figure] = sum(run.record.summary(number, stage_name)[figure] for number in range(1, last + 1))
        sound = [
            has_right_steps(tree.question, "".join(step.text for step in path))
            for number in range(1, last + 1)
            for tree in run.record.trees(number)
            for path in answers(tree)
            for _ in range(path[-1].count * (path[-1].verdict == "correct"))
        ]
        return figures | {"right_steps": mean(sound or [0])}


class Contest:
    def __init__(self, recipe: str, root: Path, seeds: list[int], overrides: list[str], workers: Executor) -> None:
        self.recipe, self.root, self.seeds, self.overrides, self.workers = recipe, root, seeds, overrides, workers
        self.starts = self.runs("start", ["rounds=0"], seeds, "test")

    def runs(self, name: str, settings: list[str], seeds: list[int], on: str) -> list[Figures]:
        with ThreadPoolExecutor() as threads:
            return list(threads.map(lambda seed: self._run(name, settings, seed, on), seeds))

    def _run(self, name: str, settings: list[str], seed: int, on: str) -> Figures:
        """A run goes on from a copy of its seed's warm start."""
        out = self.root / f"{re.sub('[^a-z0-9.]+', '-', name.lower())}-{seed}"
        if not (result := out.with_name(f"{out.name}.{on}.json")).exists():
            if name != "start" and not out.exists():
                partial = out.with_name(f".{out.name}")
                shutil.copytree(self.root / f"start-{seed}", partial, dirs_exist_ok=True).rename(out)
            overrides = [*self.overrides, *settings, f"seed={seed}"]
            figures = self.workers.submit(train_and_evaluate, self.recipe, str(out), overrides, on).result()
            result.write_text(json.dumps(figures))
        return dict(json.loads(result.read_text()))

    def at(self, name: str, rate: float, seeds: list[int], on: str) -> list[Figures]:
        return self.runs(f"{name} {rate}", [*METHODS[name].settings.split(), f"train.learning_rate={rate}"], seeds, on)

    def best_rate(self, name: str) -> float:
        """Further rates are tried until the best has a worse one on either side, or `RATES` ends."""
        best, scores = RATES.index(METHODS[name].rate), dict[int, float]()
        while untried := {best - 1, best, best + 1}.intersection(range(len(RATES))) - scores.keys():
            for place in sorted(untried):
                tried = self.at(name, RATES[place], self.seeds[:TUNING_SEEDS], "validation")
                scores[place] = mean(figures["validation"] for figures in tried)
            best = max(scores, key=scores.__getitem__)
        return RATES[best]

    def hold(self, names: list[str]) -> Figures:
        with ThreadPoolExecutor(len(names)) as threads:
            tuned = [name for name in names if METHODS[name].rate]
            rates = dict(zip(tuned, threads.map(self.best_rate, tuned), strict=True))
            rates |= {name: rates[TREE] for name in names if name not in rates}
            tested = threads.map(lambda name: self.at(name, rates[name], self.seeds, "test"), rates)
            results = dict(zip(rates, tested, strict=True))
        print(f"\n{self.recipe}, from {', '.join(format(start['test'], '.1f') for start in self.starts)}%\n")
        print("| Method | Rate | Sampled | Trained | Right steps | Gain by seed | Gain | The tree's lead |")
        print("|---" * 8 + "|")
        for name, runs in results.items():
            sampled, trained, sound = (
                mean(r[key] for r in runs) for key in ("sampled_tokens", "tokens", "right_steps")
            )
            gains = ", ".join(
                f"{run['test'] - start['test']:+.1f}" for start, run in zip(self.starts, runs, strict=True)
            )
            rate = f"{rates[name]:g}" + " (edge)" * (rates[name] in (RATES[0], RATES[-1]))
            lead = difference(runs, results[TREE])
            margin = "" if name == TREE else f"{lead.mean:+.1f} ({lead.low:+.1f} to {lead.high:+.1f})"
            costs = f"{sampled:,.0f} | {trained:,.0f} | {sound:.0%}"
            print(f"| {name} | {rate} | {costs} | {gains} | {difference(self.starts, runs).mean:+.1f} | {margin} |")
        figures = {"gain": difference(self.starts, results[TREE]).mean}
        if leads := [difference(runs, results[TREE]) for name, runs in results.items() if not METHODS[name].is_tree]:
            closest = min(leads, key=lambda lead: lead.mean)
            figures |= {"lead": closest.mean, "lead_low": closest.low}
        return figures


def difference(before: list[Figures], after: list[Figures]) -> Estimate:
    """In points of test accuracy, with a 95% interval over the seeds."""
    return average([b["test"] - a["test"] for a, b in zip(before, after, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--beds", nargs="+", choices=BEDS, default=list(BEDS))
    parser.add_argument("--methods", type=json.loads, default=list(METHODS), help="a JSON list")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--jobs", type=int, default=processor.core_count(), help="runs side by side")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes for every method")
    options = parser.parse_args()
    if unknown := set(options.methods) - METHODS.keys():
        parser.error(f"no method is called {min(unknown)!r}; choose from {json.dumps(list(METHODS))}")
    names, figures = list(dict.fromkeys([TREE, *options.methods])), {}
    os.environ["OMP_NUM_THREADS"] = "1"  # a tiny model gains more from runs side by side
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as workers:
        for bed in options.beds:
            contest = Contest(BEDS[bed], options.out.absolute() / bed, options.seeds, options.set, workers)
            found = contest.hold([name for name in names if bed == "short" or METHODS[name].rate])
            figures |= {name if bed == "short" else f"{bed}_{name}": figure for name, figure in found.items()}
    publish(figures)


if __name__ == "__main__":
    main()
