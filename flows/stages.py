"""Each stage as a Prefect task with retries: run in place, or sent to a work pool."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

from prefect import task
from prefect.cache_policies import NO_CACHE

from mcts_core.config import FlowConfig
from mcts_core.errors import FinalError
from tasks import evaluate, pairs, prepare, search, train
from tasks.record import stage_name
from tasks.run import Run

log = logging.getLogger("mcts_dpo")
StageName = Literal["prepare", "search", "pairs", "train", "evaluate"]
Result = TypeVar("Result")
LEASE_POLL_SECONDS = 2


@dataclass(frozen=True)
class Stage:
    """`test` adds the test sets to an evaluation. `shard` is one part of a search, of `shards`."""

    name: StageName
    round: int = 0
    test: bool = False
    shard: int | None = None
    shards: int = 1

    @property
    def lease(self) -> str:
        return stage_name(self.round, self.name) + ("" if self.shard is None else f"-{self.shard}")

    @property
    def title(self) -> str:
        part = "" if self.shard is None or self.shards == 1 else f" {self.shard + 1} of {self.shards}"
        return "prepare" if self.name == "prepare" else f"round {self.round} {self.name}{part}"

    def is_done(self, run: Run) -> bool:
        if self.name == "evaluate":
            return evaluate.is_evaluated(run, self.round, self.test)
        return run.get(self.round, self.name) is not None


def perform(run: Run, stage: Stage) -> None:
    """Do a stage in this process, under its own lease. If an orphaned attempt still holds that, wait for it."""
    while run.lease(stage.lease).is_held():
        time.sleep(LEASE_POLL_SECONDS)
        run.confirm_leases()
    run.files.cache.let_go()  # what this stage needs, it asks for again
    with run.holding(stage.lease):
        run.check_grader()
        if stage.name == "prepare":
            prepare.prepare(run)
        elif stage.name == "search" and stage.shard is not None:
            search.search_shard(run, stage.round, stage.shard, stage.shards)
        elif stage.name == "search":
            search.search(run, stage.round)
        elif stage.name == "pairs":
            pairs.make_pairs(run, stage.round)
        elif stage.name == "train":
            train.train(run, stage.round)
        else:
            evaluate.evaluate(run, stage.round, stage.test)


def as_task(work: Callable[[], Result], name: str, title: str, config: FlowConfig) -> Result:
    """Run `work` as a task, on this thread so that signals reach it. A `FinalError` is not retried."""

    def worth_retrying(_task: Any, _task_run: Any, state: Any) -> bool:
        if isinstance(state.data, FinalError):
            return False
        log.warning("%s failed, and will be tried again: %s", title.capitalize(), state.data)
        return True

    delays = [config.retry_seconds * 2 ** min(attempt, 6) for attempt in range(min(config.retries, 50))]

    @task(
        name=name,
        task_run_name=title,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=config.retries,
        retry_delay_seconds=delays or 0,
        retry_condition_fn=worth_retrying,
    )
    def attempt() -> Any:
        return work()

    return cast(Result, attempt())


def run_stage(run: Run, stage: Stage) -> None:
    """Make sure that a stage is done, wherever the config sends it."""
    if stage.is_done(run):
        return
    pool = getattr(run.config.flow.pools, stage.name)
    if stage.name == "train" and stage.round == 0 and not run.config.warm_start.problems:
        pool = None  # nothing to train: not worth a GPU worker

    def work() -> None:
        if pool is None:
            return perform(run, stage)
        from flows.pools import delegate

        run.bench.release()
        if stage.name == "search":
            shards = run.config.flow.search_shards
            parts = [Stage("search", stage.round, shard=shard, shards=shards) for shard in range(shards)]
            delegate(run, parts, pool)
            while search.needs_another_wave(run, stage.round):
                delegate(run, parts, pool)
            with run.holding(stage.lease):
                return search.collect_trees(run, stage.round)
        delegate(run, [stage], pool)
        return run.refresh()

    as_task(work, stage.name, stage.title, run.config.flow)
