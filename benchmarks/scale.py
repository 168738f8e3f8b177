"""Overheads and growth: a round's fixed cost, start-up, the search loop's own speed, and large inputs."""

import argparse
import json
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from benchmarks.measuring import in_own_process, run_command
from benchmarks.scripted import InstantEngine
from benchmarks.table import publish
from flows.recipes.configuring import load_config
from infra import models
from infra.run import Run
from infra.runs.record import RunRecord
from mcts_core.problems.generators import word_problem
from tasks.intake import take_in
from tasks.pairs import make_pairs
from tasks.prepare import prepare
from tasks.search import search
from tasks.train import train

SCRIPTED = ["warm_start.problems=0", "prompt.response_tokens=256", "search.judge={kind: self}", "pairs.filter=none"]
SCRIPTED += ["search.root_breadth=2", "search.breadth=2", "data.train={source: arithmetic, count: 20500}"]


def command_seconds(*words: object) -> float:
    started = time.perf_counter()
    run_command(*words)
    return time.perf_counter() - started


def round_seconds(folder: Path) -> float:
    """From one round's last commit to the next one's, with next to no work in a round: so tracking counts too."""
    little = ["rounds=7", "warm_start.problems=0", "search.problems=2", "search.inject_reference=true"]
    little += ["search.judge={kind: self}", "pairs.filter=none", "data.validation_size=2", "data.test_size=0"]
    run_command("run", "smoke", "--out", folder, *little)
    record = RunRecord(str(folder))
    assert all(record.summary(number, "train")["updates"] for number in range(2, 8)), "a round skipped its trainer"
    ends = [record.require(number, "eval-validation-greedy").time for number in (1, 7)]
    return (ends[1] - ends[0]) / 6


def scripted_round(folder: str, problems: int) -> dict[str, float]:
    """The real search and pairs stages, with their store, around an engine that answers at once."""
    config = load_config("smoke", [*SCRIPTED, f"search.problems={problems}"])
    models.build_tiny_model(Path(folder, "model"), config.tiny, 0)
    engine = InstantEngine(models.load_prompter(Path(folder, "model"), config.prompt))
    with Run(f"{folder}/run", config, engine) as run, run.writer.advancing():
        prepare(run)
        train(run, 0)
        _ = run.prompter
        started = time.perf_counter()
        search(run, 1)
        searched = time.perf_counter()
        make_pairs(run, 1)
        assert (
            run.record.summary(1, "search")["trees"] == problems and run.record.summary(1, "pairs")["pairs"] >= problems
        )
    return {"seconds": time.perf_counter() - started, "expansions_per_second": engine.expansions / (searched - started)}


def prepared(folder: str, file: str) -> dict[str, float]:
    changes = [f"data.train={file}", "data.validation_size=500", "data.test_size=1000"]
    with Run(folder, load_config("smoke", changes)) as run, run.writer.advancing():
        models.build_tiny_model(Path(f"{folder}-warm-up"), run.config.tiny, 0)  # keeps imports out of the timing
        started = time.perf_counter()
        prepare(run)
        return {"seconds": time.perf_counter() - started}


def taken_in(folder: str, file: str) -> dict[str, float]:
    """The time of the intake that follows 1,000 more rows, in a process that has not read the run before."""
    problem_file(Path(file), 1000, seed=1)
    with Run(folder, RunRecord(folder).config) as run, run.writer.advancing():
        _ = run.prompter  # keeps imports out of the timing
        started = time.perf_counter()
        take_in(run, 1)
        assert run.record.summary(1, "intake")["added"] > 900
        return {"seconds": time.perf_counter() - started}


def long_run(folder: Path, rounds: int) -> dict[str, float]:
    """The time of a round with next to no work in it, early and late in a run.

    MLflow catches up in bursts, with many rounds at once. So those two are medians, and only the mean has its share.
    """
    little = ["warm_start.problems=0", "search={strategy: sample, leaves: 2, problems: 2, judge: {kind: outcome}}"]
    little += ["train.objective=grpo", "grading.function=benchmarks.scale:variety", "prompt.response_tokens=4"]
    little += ["tiny.layers=1", "data.validation_size=2", "data.test_size=0", "eval.every=10", f"rounds={rounds}"]
    run_command("run", "smoke", "--out", folder, *little)
    record = RunRecord(str(folder))
    ends = [record.require(number, "train").time for number in range(rounds + 1)]
    times, span = [later - earlier for earlier, later in pairwise(ends[1:])], min(20, rounds // 2)
    figures = {"early_round_seconds": median(times[:span]), "late_round_seconds": median(times[-span:])}
    return figures | {"mean_round_seconds": fmean(times)}


def variety(completions: list[str], **_: object) -> list[float]:
    return [float(sum(map(ord, completion))) for completion in completions]


def problem_file(file: Path, count: int, seed: int = 0) -> str:
    """Append so many made-up problems to the file."""
    rng = random.Random(seed)
    with file.open("a") as lines:
        for problem in (word_problem(rng, steps=5) for _ in range(count)):
            print(
                json.dumps({"question": problem.question, "answer": f"{problem.solution}\n#### {problem.answer}"}),
                file=lines,
            )
    return str(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["overheads", "round", "prepare", "long"])
    parser.add_argument("--rounds", type=int, default=300, help="those of the long run")
    options = parser.parse_args()
    only = options.only
    figures: dict[str, object] = {}
    with tempfile.TemporaryDirectory() as scratch:
        if only in (None, "overheads"):
            figures |= {
                "help_seconds": command_seconds("--help"),
                "round_seconds": round_seconds(Path(scratch, "fixed")),
            }
            figures |= {"smoke_seconds": command_seconds("run", "smoke", "--out", Path(scratch, "smoke"))}
        if only in (None, "round"):
            small, large = (
                in_own_process("benchmarks.scale", "scripted_round", f"{scratch}/{n}", n) for n in (2_000, 20_000)
            )
            figures |= {
                "expansions_per_second": large["expansions_per_second"],
                "round_20000_seconds": large["seconds"],
            }
            figures |= {"round_time_growth": large["seconds"] / small["seconds"]}
            figures |= {"round_memory_growth": large["peak_mb"] / small["peak_mb"], "round_peak_mb": large["peak_mb"]}
        if only in (None, "prepare"):
            files = [problem_file(Path(scratch, f"{count}.jsonl"), count) for count in (50_000, 500_000)]
            small, large = (in_own_process("benchmarks.scale", "prepared", f"{file}-run", file) for file in files)
            figures |= {"prepare_seconds": large["seconds"], "prepare_peak_mb": large["peak_mb"]}
            figures |= {"prepare_time_growth": large["seconds"] / small["seconds"]}
            intake = in_own_process("benchmarks.scale", "taken_in", f"{files[1]}-run", files[1])
            figures |= {"intake_seconds": intake["seconds"], "intake_share": intake["seconds"] / large["seconds"]}
        if only in (None, "long"):
            figures |= long_run(Path(scratch, "long"), options.rounds)
    publish(figures)


if __name__ == "__main__":
    main()
