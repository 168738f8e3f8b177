"""Is the tree worth it? Methods on the test bed, at equal sampled tokens, over three seeds.

Each method tries the same learning rates on seed 0 and keeps the best on validation. Each run's best round on
validation is then tested. Everything is stored under --out, so the same command resumes.
"""

import argparse
import functools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from benchmarks.measuring import in_own_process, publish
from flows.configuring import load_config
from flows.stages import Stage, perform
from mcts_core.evaluation.statistics import paired_difference
from tasks.record import RunRecord, evaluation_stage
from tasks.run import Run

SEEDS = (0, 1, 2)
RATES = (1.5e-4, 4e-4)
PILOT_PROBLEMS = 200
# A quarter of the recipe's problems, because the study makes 27 runs.
BUDGET = ["rounds=3", "search.problems=1000", "train.schedule_updates=120"]
STEPS = "online step pairs"
ANSWERS = [
    "search.step=answer",
    "search.root_breadth=6",
    "search.judge={kind: outcome}",
    "search.stop_when_settled=false",
]
METHODS = {
    STEPS: [],
    "offline step pairs": ["search.sampling=offline"],
    "online whole-answer pairs": ANSWERS,
    "fine-tuning on right answers": [*ANSWERS, "train.objective=sft"],
    "grpo": [*ANSWERS, "train.objective=grpo", "train.kl_weight=0", "train.batch_size=64"],
    "ppo": [*ANSWERS, "train.objective=ppo", "train.batch_size=64"],
}
CONTROL = "warm start continued"


def run(out: str, overrides: list[str], stages: list[tuple[str, int]] | None = None) -> dict[str, float]:
    """The test bed's loop without Prefect and MLflow; or only the given stages."""
    with Run(out, load_config("testbed", [*BUDGET, *overrides])) as opened, opened.advancing():
        names = ["search"] * opened.config.searches + ["pairs", "train", "evaluate"]
        everything = [("prepare", 0), ("train", 0), ("evaluate", 0)]
        everything += [(name, number) for number in range(1, opened.config.rounds + 1) for name in names]
        for name, number in stages or everything:
            perform(opened, Stage(name, number))
        if not stages:
            perform(opened, Stage("evaluate", opened.best(), test=True))
    return {}


class Study:
    def __init__(self, root: Path) -> None:
        self.root = root

    def branch(self, name: str, seed: int, overrides: list[str], stages: list | None = None) -> RunRecord:
        """A run that starts from a copy of its seed's warm start."""
        out = self.root / f"{name.replace(' ', '-')}-{seed}"
        if name != "start" and not out.exists():
            shutil.copytree(self.root / f"start-{seed}", partial := out.with_name(f".{out.name}"), dirs_exist_ok=True)
            partial.rename(out)
        in_own_process("benchmarks.learning", "run", str(out), [f"seed={seed}", *overrides], stages)
        return RunRecord(str(out))

    @functools.cache  # noqa: B019 (one study a process)
    def pilot(self, method: str) -> tuple[float, float]:
        """The tokens that a method samples for a problem, and the updates that it gets from one."""
        settings = [*METHODS[method], f"search.problems={PILOT_PROBLEMS}"]
        pilot = self.branch(f"pilot {method}", 0, settings, [("search", 1), ("pairs", 1)])
        examples = pilot.summary(1, "pairs")["pairs"] + pilot.summary(1, "pairs")["traces"]
        updates = examples / pilot.header["config"]["train"]["batch_size"]
        return pilot.summary(1, "search")["sampled_tokens"] / PILOT_PROBLEMS, updates / PILOT_PROBLEMS

    def method(self, method: str) -> list[RunRecord]:
        """With as many problems as spend the tokens of step pairs, and a rate that decays as far as theirs does."""
        recipe = load_config("testbed", BUDGET)
        (tokens, updates), (own_tokens, own_updates) = self.pilot(STEPS), self.pilot(method)
        problems = recipe.search.problems * tokens / own_tokens
        schedule = recipe.train.schedule_updates * (problems * own_updates) / (recipe.search.problems * updates)
        settings = [*METHODS[method], f"search.problems={round(problems)}", f"train.schedule_updates={round(schedule)}"]

        def attempt(rate: float, seed: int) -> RunRecord:
            return self.branch(f"{method} {rate}", seed, [*settings, f"train.learning_rate={rate}"])

        tried = {rate: attempt(rate, SEEDS[0]) for rate in RATES}
        rate = max(tried, key=lambda rate: max(score for n, score in tried[rate].validation_scores().items() if n))
        return [tried[rate], *(attempt(rate, seed) for seed in SEEDS[1:])]

    def control(self, seed: int, steps: RunRecord) -> RunRecord:
        """Reference solutions, for as many updates as step pairs made, at their rate."""
        train = steps.header["config"]["train"]
        problems = round(total(steps, "train", "updates") / steps.rounds[-1]) * train["batch_size"]
        settings = ["train.objective=sft", "train.sft_source=solutions", f"search.problems={problems}"]
        return self.branch(CONTROL, seed, [*settings, f"train.learning_rate={train['learning_rate']}"])


def total(record: RunRecord, stage: str, figure: str) -> float:
    return sum(record.summary(number, stage).get(figure, 0) for number in record.rounds[1:])


def on_test(runs: list[RunRecord]) -> list[list[float]]:
    return [[p.merit for p in record.predictions(record.best(), evaluation_stage("test"))] for record in runs]


def gain(before: list[RunRecord], after: list[RunRecord]) -> tuple[float, float, float]:
    """In points, with a 95% interval over the test problems, each averaged over the seeds."""
    change = paired_difference(
        *([mean(seeds) for seeds in zip(*on_test(side), strict=True)] for side in (before, after))
    )
    return 100 * change.mean, 100 * change.low, 100 * change.high


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--methods", type=json.loads, default=list(METHODS), help="a JSON list")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs side by side")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # a tiny model gains more from runs side by side
    study = Study(options.out.absolute())
    with ThreadPoolExecutor(options.jobs) as threads:
        starts = list(threads.map(lambda seed: study.branch("start", seed, ["rounds=0"]), SEEDS))
        study.pilot(STEPS)  # before the threads, which all need it
        names = list(dict.fromkeys([STEPS, *options.methods]))
        results = dict(zip(names, threads.map(study.method, names), strict=True))
        results[CONTROL] = list(threads.map(study.control, SEEDS, results[STEPS]))

    print(
        "| method | rate | sampled tokens | updates | test accuracy by seed | gain | against step pairs |\n"
        + "|---" * 7
        + "|"
    )
    for name, runs in ({"round 0": starts} | results).items():
        tokens, updates = (
            mean(total(r, *figure) for r in runs) for figure in (("search", "sampled_tokens"), ("train", "updates"))
        )
        rate = runs[0].header["config"]["train"]["learning_rate"] if updates else ""
        accuracies = ", ".join(f"{mean(merits):.1%}" for merits in on_test(runs))
        changes = [
            "" if base is runs else "{:+.1f} ({:+.1f} to {:+.1f})".format(*gain(base, runs))
            for base in (starts, results[STEPS])
        ]
        print(f"| {name} | {rate} | {tokens:,.0f} | {updates:.0f} | {accuracies} | {changes[0]} | {changes[1]} |")
    publish({name: gain(starts, runs)[0] for name, runs in results.items()})


if __name__ == "__main__":
    main()
