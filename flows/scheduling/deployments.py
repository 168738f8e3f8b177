"""Registering the flows with Prefect, straight from the installed package."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from prefect.automations import Automation
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import DeploymentFilter
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import EventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Interval, Schedule
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from flows.loop import SCHEDULED, improve, next_round, stage_on_pool
from flows.practice import build_practice_set
from flows.scheduling.pools import deployment_name
from flows.scheduling.table import PLACES
from flows.sweeps import sweep
from mcts_core.errors import UserError
from mcts_core.seeds import fingerprint

TAG = "mcts-dpo"
ZOMBIE_AUTOMATION = "mcts-dpo: mark silent flow runs as crashed"
ZOMBIE_SILENCE = timedelta(minutes=10)  # three missed heartbeats, at Prefect's default rate


def make_schedule(cron: str | None, interval: float | None) -> Schedule | None:
    if cron is not None and interval is not None:
        raise UserError("give --cron or --interval, not both")
    if interval is not None:
        if interval <= 0:
            raise UserError("--interval must be a positive number of seconds")
        return Interval(timedelta(seconds=interval))
    try:
        return Cron(cron) if cron is not None else None
    except ValueError:
        raise UserError(f"`{cron}` is not a cron expression; write five fields, as in '0 2 * * *'") from None


def deploy(pools: Sequence[str], parameters: dict[str, Any], schedule: Schedule | None = None) -> list[str]:
    """Returns the deployments' names. The first pool runs the parent flows; every pool can run every stage."""
    for pool in pools:
        _ensure_pool(pool)
    # Without an `out`, two people who start the same deployment must each say where their run goes.
    defaults = {} if schedule else {name: value for name, value in parameters.items() if name != "out"}
    wanted: list[tuple[Any, str, str, dict[str, Any]]] = [(build_practice_set, "build", pools[0], {})]
    for flow, name in ((improve, "run"), (next_round, "next-round"), (sweep, "sweep")):
        before = _existing(f"{flow.name}/{name}")
        if not (before and schedule):  # one run's schedule leaves alone what all share
            wanted.append((flow, name, pools[0], {"parameters": defaults or (before.parameters if before else {})}))
    if schedule:
        options = {"parameters": parameters, "schedules": [schedule], "paused": False}
        wanted.append((next_round, _schedule_name(parameters["out"]), pools[0], options))
    for pool in pools:
        wanted += [
            (stage_on_pool, deployment_name(stage, pool), pool, {"parameters": {"stage": stage}}) for stage in PLACES
        ]
    # No concurrency limits: a lease in the store decides, and Prefect's own would crash flows when its server restarts.
    for flow, name, pool, options in wanted:
        flow.to_deployment(
            name, work_pool_name=pool, tags=[TAG], entrypoint_type=EntrypointType.MODULE_PATH, **options
        ).apply()
    _ensure_zombie_automation()
    return [f"{flow.name}/{name}" for flow, name, _, _ in wanted]


def _schedule_name(out: str) -> str:
    return f"{SCHEDULED}{out.rpartition('/')[2]}-{fingerprint(out)[:4]}"


def _existing(name: str) -> Any:
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        return client.read_deployment_by_name(name)
    return None


def schedules() -> list[dict[str, str]]:
    """Each run that has a schedule."""
    ours = DeploymentFilter.model_validate({"name": {"like_": SCHEDULED}, "tags": {"all_": [TAG]}})
    with get_client(sync_client=True) as client:
        found = client.read_deployments(deployment_filter=ours)
    return [
        {
            "run": deployment.parameters["out"],
            "when": getattr(entry.schedule, "cron", None) or f"every {getattr(entry.schedule, 'interval', '?')}",
            "state": "paused" if deployment.paused or not entry.active else "active",
            "pool": deployment.work_pool_name or "",
        }
        for deployment in found
        for entry in deployment.schedules
    ]


def remove_schedule(out: str) -> None:
    if not (found := _existing(f"{next_round.name}/{_schedule_name(out)}")):
        raise UserError(f"{out} has no schedule; `mcts-dpo schedules` lists those that have")
    with get_client(sync_client=True) as client:
        client.delete_deployment(found.id)


def _ensure_pool(name: str) -> None:
    """A pool that exists is left as it is, whatever its type."""
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(name)
        except ObjectNotFound:
            template = ProcessWorker.get_default_base_job_template()
            client.create_work_pool(WorkPoolCreate(name=name, type="process", base_job_template=template))


def _ensure_zombie_automation() -> None:
    """A flow run whose worker died with it would otherwise show as Running for ever."""
    with get_client(sync_client=True) as client:
        if client.read_automations_by_name(ZOMBIE_AUTOMATION):
            return
    trigger = {
        "after": {"prefect.flow-run.heartbeat"},
        "expect": {"prefect.flow-run.*"},
        "match": {"prefect.resource.id": "prefect.flow-run.*"},
        "match_related": {"prefect.resource.id": f"prefect.tag.{TAG}"},
        "for_each": {"prefect.resource.id"},
        "posture": "Proactive",
        "threshold": 1,
        "within": ZOMBIE_SILENCE,
    }
    action = ChangeFlowRunState(
        name=None, force=False, state=StateType.CRASHED, message="It stopped sending heartbeats."
    )
    Automation(name=ZOMBIE_AUTOMATION, trigger=EventTrigger.model_validate(trigger), actions=[action]).create()
