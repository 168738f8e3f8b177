"""Each stage as a Prefect task with retries: run in place, or sent to a work pool."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

from prefect import task
from prefect.cache_policies import NO_CACHE

from flows.scheduling.pools import delegate
from flows.scheduling.work import Stage, perform
from infra.run import Run
from infra.runs.writing.fork import borrow
from mcts_core.config import FlowConfig
from mcts_core.errors import may_pass
from tasks import search

log = logging.getLogger("mcts_dpo")
Result = TypeVar("Result")


def as_task(
    work: Callable[[], Result],
    name: str,
    title: str,
    config: FlowConfig,
    is_hopeless: Callable[[], bool] = lambda: False,
) -> Result:
    """Run `work` as a Prefect task, on this thread so that signals reach it.

    A failure that may pass is retried, unless `is_hopeless` says that the run has already failed elsewhere.
    """

    def worth_retrying(_task: Any, _task_run: Any, state: Any) -> bool:
        if not may_pass(state.data) or is_hopeless():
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


def _sampled_by(run: Run, stage: Stage) -> int | None:
    """The round whose weights a stage samples with."""
    if stage.name == "search":
        return run.plan(stage.round).sampled_by
    return stage.round if stage.name == "evaluate" else None


def start_behind(run: Run, stage: Stage, after: Stage | None = None) -> None:
    """`run_stage`, on another thread."""
    view = run.for_another_thread()
    run.bench.behind.start(stage.lease, lambda: run_stage(view, stage), after.lease if after else None)


def run_stage(run: Run, stage: Stage) -> None:
    """Make sure that a stage is done, wherever the config sends it."""
    if stage.is_done(run):
        return
    pool, weights = getattr(run.config.flow.pools, stage.name), _sampled_by(run, stage)
    for sibling in run.siblings:
        sibling.refresh()
    offered = [other for other in run.siblings if any(other.get(stage.round, name) for name in stage.commits(run))]
    if weights is not None and (pool or offered):  # only the store can tell others about them
        run.settle(weights)
    if offered:
        run.record.refresh()
        borrow(run.writer, offered, stage.round, stage.commits(run))
    if stage.is_done(run):
        return
    if stage.name == "train" and stage.round == 0 and not run.config.warm_start.problems:
        pool = None  # nothing to train: not worth a GPU worker

    def work() -> None:
        run.bench.behind.check()
        if pool is None:
            return perform(run, stage)
        if not (run.config.overlaps or run.bench.behind.has(stage.lease)):
            run.bench.release()
        if stage.name == "search":
            shards = run.config.flow.search_shards
            parts = [Stage("search", stage.round, shard=shard, shards=shards) for shard in range(shards)]
            delegate(run, parts, pool)
            while search.needs_another_wave(run, stage.round):
                delegate(run, parts, pool)
            with run.writer.holding(stage.lease):
                return search.collect_trees(run, stage.round)
        delegate(run, [stage], pool)
        return run.record.refresh()

    as_task(work, stage.name, stage.title, run.config.flow, lambda: run.bench.behind.is_over)
