"""Sending stages to work pools, and following them there. Parent and child share only the store."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any

from prefect.client.orchestration import get_client
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Cancelled, Cancelling, Crashed

from flows.scheduling.table import Stage
from infra.run import Run
from mcts_core.config import Config
from mcts_core.config.history import as_first_released
from mcts_core.errors import FinalError, MctsDpoError, StoreError, UserError
from mcts_core.seeds import fingerprint

log = logging.getLogger("mcts_dpo")
STAGE_FLOW = "mcts-dpo-stage"
REFUSED, GAVE_UP = "Refused", "GaveUp"  # the names of the failed states of a child that must not be retried
POLL_SECONDS = 1
SILENCE_SECONDS = 30
UNCLAIMED_SECONDS = 60


def deployment_name(stage: str, pool: str) -> str:
    return f"{stage}-on-{pool}"


def runs_at_once(config: Config) -> int:
    """How many such runs the pools have workers for. One, if a stage that needs a GPU runs in the parent's process."""
    pools = config.flow.pools
    needed = {pools.train, pools.evaluate, *([pools.search] if config.searches else [])}
    if None in needed:
        return 1
    client: Any
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        workers = {
            (pool, w.name) for pool in needed for w in client.read_workers_for_work_pool(pool) if w.status == "ONLINE"
        }
        return max(1, len(workers))
    return 1


@dataclass
class _Child:
    stage: Stage
    id: Any
    pool: str
    state: Any = None
    last_seen: float = field(default_factory=time.monotonic)
    warn_at: float = field(default_factory=lambda: time.monotonic() + UNCLAIMED_SECONDS)


def delegate(run: Run, stages: list[Stage], pool: str) -> None:
    """Run the stages at once, and wait for them all. Raises if one fails; the others go on, to be found again."""
    children = [_Child(stage, _start_or_rejoin(run, stage, pool), pool) for stage in stages]
    client: Any
    with get_client(sync_client=True) as client:
        try:
            while children := [child for child in children if not _has_finished(run, child, client)]:
                time.sleep(POLL_SECONDS)
                run.bench.stop.check()
        except BaseException as error:
            # Prefect passes a cancellation on only after a minute, and never to a child that was rejoined.
            if (
                isinstance(error, KeyboardInterrupt | FinalError)
                or client.read_flow_run(flow_run.id).state.is_cancelling()
            ):
                for child in children:
                    state = client.read_flow_run(child.id).state
                    if not state.is_final():
                        client.set_flow_run_state(child.id, Cancelled() if state.is_scheduled() else Cancelling())
            raise


def _start_or_rejoin(run: Run, stage: Stage, pool: str) -> Any:
    """One key always gives one flow run, even a failed one. So take the first key whose run has not ended."""
    settings = as_first_released(run.writer.settings(stage.round, stage.name))
    identity = fingerprint(
        run.record.header["id"], run.record.address, asdict(stage), settings, pool, run.record.header.get("redone", 0)
    )
    name = f"{STAGE_FLOW}/{deployment_name(stage.name, pool)}"
    parameters = {"out": run.record.address, "stage": stage.name} | {
        k: v for k, v in asdict(stage).items() if k != "name"
    }
    for attempt in count():
        try:
            child: Any = run_deployment(
                name,
                parameters=parameters,
                flow_run_name=f"{run.record.name}: {stage.title}",
                timeout=0,
                idempotency_key=f"{identity}-{attempt}",
            )
        except ObjectNotFound:
            raise UserError(
                f"there is no deployment {name}; register it with `mcts-dpo deploy --pool {pool}`"
            ) from None
        if not (child.state.is_final() or child.state.is_cancelling()):
            log.info("%s runs on the pool %s", stage.title.capitalize(), pool)
            return child.id
    raise AssertionError("unreachable")


def _has_finished(run: Run, child: _Child, client: Any) -> bool:
    state = client.read_flow_run(child.id).state
    if state.is_completed():
        return True
    if state.is_final():
        final = FinalError if state.name == GAVE_UP or state.is_cancelled() else MctsDpoError
        kind = UserError if state.name == REFUSED else final
        raise kind(f"{child.stage.title} ended as {state.name}: {state.message}")
    if state.is_scheduled() and time.monotonic() > child.warn_at:
        child.warn_at = math.inf
        log.warning(
            "No worker has taken %s yet. Is one free? Start one with `prefect worker start --pool %s`",
            child.stage.title,
            child.pool,
        )
    # A run whose worker died with it stays Pending or Running for ever. Its lease tells the truth.
    alive = True
    with suppress(StoreError):
        alive = (
            state.is_scheduled() or state.type != child.state or run.writer.leases.named(child.stage.lease).is_held()
        )
    child.state, limit = state.type, run.config.flow.pending_seconds if state.is_pending() else SILENCE_SECONDS
    if alive:
        child.last_seen = time.monotonic()
    elif time.monotonic() - child.last_seen > limit:
        ending = Cancelled if state.is_cancelling() else Crashed
        client.set_flow_run_state(child.id, ending(message="No process holds its lease."), force=True)
    return False
