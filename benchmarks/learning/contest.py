"""The methods of one bed: tuned on validation, tested on every seed, and set against the tree."""

import json
import re
import shutil
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.learning.entries import DEFAULT, METHODS, RATES, TREE, TRL, Bed
from benchmarks.learning.peer import train_with_trl
from benchmarks.learning.runs import Figures, train_and_evaluate
from mcts_core.evaluation.statistics import Estimate, average

COLUMNS = {
    "sampled_tokens": ("Sampled", ",.0f"),
    "tokens": ("Trained", ",.0f"),
    "tool_calls": ("Tool calls", ",.0f"),
    "seconds": ("Seconds", ",.0f"),
    "right_steps": ("Right steps", ".0%"),
    "pass_at_8": ("pass@8", ".1f"),
}


def _cell(runs: list[Figures], key: str) -> str:
    found = [run[key] for run in runs if key in run]
    return format(mean(found), COLUMNS[key][1]) if found else ""


class Contest:
    def __init__(self, bed: Bed, root: Path, seeds: list[int], overrides: list[str], workers: Executor) -> None:
        self.bed, self.root, self.seeds, self.overrides, self.workers = bed, root, seeds, overrides, workers
        self.starts = self.runs("start", ["rounds=0"], seeds, "test")

    def runs(self, name: str, settings: list[str], seeds: list[int], on: str) -> list[Figures]:
        with ThreadPoolExecutor() as threads:
            return list(threads.map(lambda seed: self._run(name, settings, seed, on), seeds))

    def _folder(self, name: str, seed: int) -> Path:
        return self.root / f"{re.sub('[^a-z0-9.]+', '-', name.lower())}-{seed}"

    def _discard(self, name: str, seeds: list[int]) -> None:
        """The figures stay. A run of even a 135M model holds several GB, and a contest has dozens."""
        for seed in seeds:
            shutil.rmtree(self._folder(name, seed), ignore_errors=True)

    def _run(self, name: str, settings: list[str], seed: int, on: str) -> Figures:
        """A run goes on from a copy of its seed's warm start."""
        out, start = self._folder(name, seed), self._folder("start", seed)
        result = out.with_name(f"{out.name}.{on}.json")
        if not result.exists():
            overrides = [*self.overrides, *settings, f"seed={seed}", f"data.seed={0 if self.bed.made_up else seed}"]
            if name.startswith(TRL):
                work = partial(train_with_trl, self.bed.recipe, str(start), overrides, on)
            else:
                if out != start and not out.exists():
                    shutil.copytree(start, out.with_name(f".{out.name}"), dirs_exist_ok=True).rename(out)
                extras = {"every_round": name == DEFAULT, "checks_steps": self.bed.made_up}
                extras["samples"] = self.bed.pass_at_8 and on == "test"
                work = partial(train_and_evaluate, self.bed.recipe, str(out), overrides, on, **extras)
            result.write_text(json.dumps(self.workers.submit(work).result()))
            if on == "test" and out != start:
                self._discard(name, [seed])
        return dict(json.loads(result.read_text()))

    def at(self, name: str, rate: float | None, seeds: list[int], on: str) -> list[Figures]:
        settings = METHODS[name].settings.split()
        if rate is None:
            return self.runs(name, settings, seeds, on)
        return self.runs(f"{name} {rate}", [*settings, f"train.learning_rate={rate}"], seeds, on)

    def best_rate(self, name: str) -> float:
        """Further rates are tried until the best has a worse one on either side, or `RATES` ends."""
        best, scores = RATES.index(self.bed.rate or METHODS[name].rate), dict[int, float]()
        seeds = self.seeds[: self.bed.tuning_seeds]
        while untried := {best - 1, best, best + 1}.intersection(range(len(RATES))) - scores.keys():
            for place in sorted(untried):
                scores[place] = mean(run["validation"] for run in self.at(name, RATES[place], seeds, "validation"))
            best = max(scores, key=lambda place: (scores[place], place == best))
            for place in scores.keys() - {best}:
                self._discard(f"{name} {RATES[place]}", seeds)
        return RATES[best]

    def hold(self, names: list[str], given: dict[str, float]) -> Figures:
        """A method whose rate is `given` is not tuned."""
        with ThreadPoolExecutor(len(names)) as threads:
            untuned = [name for name in names if METHODS[name].rate and name not in given]
            found = given | dict(zip(untuned, threads.map(self.best_rate, untuned), strict=True))
            rates = {name: None if name == DEFAULT else found.get(name, found[TREE]) for name in names}
            tested = threads.map(lambda name: self.at(name, rates[name], self.seeds, "test"), rates)
            results = dict(zip(rates, tested, strict=True))
        self._print(rates, results)
        figures = {"gain": difference(self.starts, results[TREE]).mean}
        leads = [difference(runs, results[TREE]) for name, runs in results.items() if not METHODS[name].is_tree]
        if leads:
            closest = min(leads, key=lambda lead: lead.mean)
            figures |= {"lead": closest.mean, "lead_low": closest.low}
        if DEFAULT in results:
            figures["gain_with_no_rate"] = difference(self.starts, results[DEFAULT]).mean
        if DEFAULT in results and TRL in results:
            figures["share_of_trl_time"] = share_of_time(self.starts, results[DEFAULT], results[TRL])
        return figures

    def _print(self, rates: dict[str, float | None], results: dict[str, list[Figures]]) -> None:
        print(f"\n{self.root.name}, from {', '.join(format(start['test'], '.1f') for start in self.starts)}%", end="")
        print(f", with a pass@8 of {_cell(self.starts, 'pass_at_8')}%\n" if self.bed.pass_at_8 else "\n")
        shown = [key for key in COLUMNS if any(key in run for runs in results.values() for run in runs)]
        columns = ["Method", "Rate", *(COLUMNS[key][0] for key in shown), "Gain by seed", "Gain"]
        print("|", " | ".join(columns), "| The tree's lead |\n" + "|---" * (len(columns) + 1) + "|")
        for name, runs in results.items():
            rate, lead = rates[name], difference(runs, results[TREE])
            cells = [
                name,
                "steered" if rate is None else f"{rate:g}",
                *(_cell(runs, key) for key in shown),
                ", ".join(f"{run['test'] - start['test']:+.1f}" for start, run in zip(self.starts, runs, strict=True)),
                f"{difference(self.starts, runs).mean:+.1f}",
                "" if name == TREE else f"{lead.mean:+.1f} ({lead.low:+.1f} to {lead.high:+.1f})",
            ]
            if rate in (RATES[0], RATES[-1]):
                cells[1] += " (edge)"
            print("|", " | ".join(cells), "|")


def difference(before: list[Figures], after: list[Figures]) -> Estimate:
    """In points of test accuracy, with a 95% interval over the seeds."""
    return average([b["test"] - a["test"] for a, b in zip(before, after, strict=True)])


def share_of_time(starts: list[Figures], ours: list[Figures], peers: list[Figures]) -> float | str:
    """Our time until the round from which we stay at the peer's final accuracy, over its time, as means of seeds."""
    goal = mean(run["test"] for run in peers)
    if goal <= mean(start["test"] for start in starts):
        return "TRL gained nothing"
    reached = None
    for points in reversed(list(zip(*(run["timeline"] for run in ours), strict=True))):
        if mean(accuracy for _, accuracy in points) < goal:
            break
        reached = mean(seconds for seconds, _ in points)
    return "not reached" if reached is None else reached / mean(run["seconds"] for run in peers)
