"""Each stage as a Prefect task with retries: run in place, or sent to a work pool."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.states import State

from flows.scheduling.pools import delegate
from flows.scheduling.table import Stage, perform
from infra.run import Run
from infra.runs.writing.fork import borrow
from mcts_core.config import FlowConfig
from mcts_core.errors import may_pass
from tasks import search

log = logging.getLogger("mcts_dpo")
Result = TypeVar("Result")


def as_task(work: Callable[[], Result], name: str, title: str, config: FlowConfig) -> Result:
    """Run `work` as a Prefect task with retries, and return what it returns."""
    return cast(Result, _task_for(work, name, title, config, lambda: False)())


def _task_for(
    work: Callable[[], Any], name: str, title: str, config: FlowConfig, is_hopeless: Callable[[], bool]
) -> Any:
    """A Prefect task that does `work`. It runs on the thread that calls it, so that signals reach it.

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

    return attempt


def run_stage(run: Run, stage: Stage, after: Sequence[State] = ()) -> State | None:
    """Make sure that a stage is done, wherever the config sends it. Returns its task's state, if it took one.

    `after` has the states of the stages that it needed, which Prefect's page then links it to.
    """
    if not stage.is_done(run) and run.siblings:
        borrow(run.writer, run.siblings, stage.kind.commits(run, stage))
    if stage.is_done(run):
        return None
    stop, pool = run.bench.stop, _pool_for(run, stage)

    def work() -> None:
        stop.check()
        if pool:
            _run_on_pool(run, stage, pool)
        else:
            perform(run, stage)

    attempt = _task_for(work, stage.name, stage.title, run.config.flow, lambda: bool(stop.cause) or stop.has_failed)
    state: State = attempt(wait_for=list(after), return_state=True)
    state.result()  # raises the failure
    return state


def _pool_for(run: Run, stage: Stage) -> str | None:
    """The work pool that a stage is sent to, or None if it runs in this process."""
    if stage == Stage("train") and not run.config.warm_start.problems:
        return None  # there is nothing to train, which is not worth a GPU worker
    pool: str | None = getattr(run.config.flow.pools, stage.kind.place)
    return pool


def _run_on_pool(run: Run, stage: Stage, pool: str) -> None:
    if not (run.config.overlaps or stage.kind.runs_aside(run.config)):
        run.bench.release()  # the worker may be on this machine
    if stage.name != "search":
        delegate(run, [replace(stage, name=stage.kind.place)], pool)
        run.record.refresh()
        return
    shards = run.config.flow.search_shards
    parts = [replace(stage, shard=shard, shards=shards) for shard in range(shards)]
    delegate(run, parts, pool)
    while search.needs_another_wave(run, stage.round):
        delegate(run, parts, pool)
    with run.writer.holding(stage.lease):
        search.collect_trees(run, stage.round)
