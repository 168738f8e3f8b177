"""Registering the flows with Prefect, straight from the installed package."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, get_args

from prefect.automations import Automation
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import EventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Interval, Schedule
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from flows.loop import improve, next_round, stage_on_pool
from flows.pools import deployment_name
from flows.practice import build_practice_set
from flows.work import StageName
from mcts_core.errors import UserError
from mcts_core.seeds import fingerprint

TAG = "mcts-dpo"
ZOMBIE_AUTOMATION = "mcts-dpo: mark silent flow runs as crashed"
ZOMBIE_SILENCE = timedelta(minutes=10)  # three missed heartbeats, at Prefect's default rate


def make_schedule(cron: str | None, interval: float | None) -> Schedule | None:
    if cron is not None and interval is not None:
        raise UserError("give --cron or --interval, not both")
    if interval is not None and interval <= 0:
        raise UserError("--interval must be a positive number of seconds")
    try:
        return Cron(cron) if cron is not None else Interval(timedelta(seconds=interval)) if interval else None
    except ValueError:
        raise UserError(f"`{cron}` is not a cron expression; write five fields, as in '0 2 * * *'") from None


def deploy(pools: Sequence[str], parameters: dict[str, Any], schedule: Schedule | None = None) -> list[str]:
    """Returns the deployments' names. The first pool runs the parent flows; every pool can run every stage."""
    for pool in pools:
        _ensure_pool(pool)
    # Without an `out`, two people who start the same deployment must each say where their run goes.
    recipe = {name: value for name, value in parameters.items() if name != "out"}
    wanted: list[tuple[Any, str, str, dict[str, Any]]] = [
        (improve, "run", pools[0], {"parameters": recipe}),
        (next_round, "next-round", pools[0], {"parameters": recipe}),
        (build_practice_set, "build", pools[0], {}),
    ]
    if schedule:  # one for each run, so that scheduling a second run leaves the first one's alone
        name = f"next-round-{parameters['out'].rpartition('/')[2]}-{fingerprint(parameters['out'])[:4]}"
        wanted.append((next_round, name, pools[0], {"parameters": parameters, "schedules": [schedule]}))
    for pool in pools:
        wanted += [
            (stage_on_pool, deployment_name(stage, pool), pool, {"parameters": {"stage": stage}})
            for stage in get_args(StageName)
        ]
    # No concurrency limits: a lease in the store decides, and Prefect's own would crash flows when its server restarts.
    for flow, name, pool, options in wanted:
        flow.to_deployment(
            name, work_pool_name=pool, tags=[TAG], entrypoint_type=EntrypointType.MODULE_PATH, **options
        ).apply()
    _ensure_zombie_automation()
    return [f"{flow.name}/{name}" for flow, name, _, _ in wanted]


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
