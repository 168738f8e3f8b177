"""What the schedule costs: whole runs under Prefect, with an engine and a learner that each only wait a fixed time."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import Sequence
from unittest.mock import patch

import flows
from benchmarks.table import publish
from flows.scheduling.local import prefect_server
from infra import workbench
from infra.runs.record import RunRecord
from infra.trainer.job import MODEL, Job, Result
from mcts_core.engine import Sample, Sampling, Tokens, Usage

ROUNDS = 16
SETTINGS = ["search={strategy: sample, leaves: 1, problems: 8, judge: {kind: outcome}}", "train.objective=grpo"]
SETTINGS += ["warm_start.problems=0", "data.validation_size=0", "data.test_size=0", "tracking.enabled=false"]
SETTINGS += ["search.leaves=2", "grading.function=benchmarks.overlap:length", f"rounds={ROUNDS}"]


def length(completions: list[str], **_: object) -> list[float]:
    return [float(len(completion)) for completion in completions]


class WaitingEngine:
    def __init__(self, seconds: float) -> None:
        self.seconds, self.usage = seconds, Usage()

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        with self.usage.busy:
            await asyncio.sleep(self.seconds)
        return [Sample([*[40] * size, 1], [-1.0] * (size + 1), "eos") for size, _ in enumerate(draws, 1)]

    async def load_weights(self, *_: object) -> None:
        """It has none."""

    release = close = load_weights


class WaitingLearner:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def learn(self, job: Job, *_: object, **__: object) -> None:
        self.job, self.began = job, time.time()
        time.sleep(self.seconds)

    def measure(self) -> Result:
        return Result([{"loss": 0.0}], None, True, 0, self.seconds, began=self.began, ended=time.time())

    def is_holding(self, _: int) -> bool:
        return True

    def save(self) -> None:
        shutil.copytree(self.job.model, self.job.output / MODEL)

    def close(self) -> None:
        """It holds nothing."""


def share(sampling: str, search: float, train: float) -> float:
    """From the first search's start to the last commit, over the slower side's total."""
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(workbench, "create_engine", lambda *_: WaitingEngine(search)),
        patch.object(workbench, "Learner", lambda _: WaitingLearner(train)),
    ):
        flows.run("smoke", out=out, overrides=[*SETTINGS, f"search.sampling={sampling}"])
        record = RunRecord(out)
    if not all(record.summary(number, "train")["updates"] for number in range(1, ROUNDS + 1)):
        raise SystemExit("a round had nothing to train on")
    began = record.require(1, "search").details["busy"][0][0]
    return (record.require(ROUNDS, "train").time - began) / (ROUNDS * max(search, train))


def main() -> None:
    with prefect_server(["flows.loop"]):
        figures = {"in_turn": share("online", 3, 3), "slower_engine": share("overlapped", 3, 2)}
        figures |= {"slower_learner": share("overlapped", 2, 3), "equal": share("overlapped", 3, 3)}
    publish(figures)


if __name__ == "__main__":
    main()
