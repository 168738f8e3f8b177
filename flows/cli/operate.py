"""`up`, `deploy` and `doctor`."""

import logging
import os
import secrets
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from flows.api import config_for
from flows.checks.doctor import Doctor, planned_machine
from flows.checks.trial import Trial
from flows.cli.arguments import Recipe, Settings, Trust
from flows.publishing.summary import print_table
from flows.recipes.configuring import config_for_run
from flows.scheduling.local import prefect_server, require_api
from infra.processes import services
from infra.processes.children import redact
from infra.run import Run
from infra.runs.record import RunRecord
from infra.runs.trust import config_to_read
from infra.store import open_store
from infra.tracking.client import Tracker
from mcts_core.config import Config, TrackingConfig
from mcts_core.config.readers import all_settings
from mcts_core.errors import MctsDpoError, UserError

log = logging.getLogger("mcts_dpo")


def up(*, pool: Sequence[str] = ("cpu", "gpu"), prefect_port: int = 4200, mlflow_port: int = 5000) -> None:
    """
    Args:
        pool: A work pool to serve; repeat for several. By default, cpu and gpu.
        prefect_port: By default, 4200.
        mlflow_port: By default, 5000.
    """
    pools = list(pool)
    for flag, port in (("--prefect-port", prefect_port), ("--mlflow-port", mlflow_port)):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except (OSError, OverflowError):
                raise UserError(f"port {port} is not free; choose another with {flag}") from None
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell ignores SIGINT in what it starts in the background
        signal.signal(number, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        log.info("Starting Prefect and MLflow")
        prefect, api = services.start_prefect(prefect_port, ui=True)
        children = {"Prefect": stack.enter_context(prefect)}
        mlflow, tracking = services.start_mlflow(mlflow_port)
        children["MLflow"] = stack.enter_context(mlflow)
        os.environ["PREFECT_API_URL"], runs = api, Tracker(TrackingConfig(uri=tracking)).link()
        from flows.scheduling import deployments

        deployments.deploy(pools, {})
        for served in pools:  # the first runs parent flows, which wait for stages; the others have a GPU to share
            worker = services.start_worker(
                served, api, {"MLFLOW_TRACKING_URI": tracking}, None if served == pools[0] else 1
            )
            children[f"The worker of {served}"] = stack.enter_context(worker)
        print(f"Prefect  {api.removesuffix('/api')}\nMLflow   {runs}\nPools    {', '.join(pools)}\n")
        print(f"In another terminal:\n  export PREFECT_API_URL={api} MLFLOW_TRACKING_URI={tracking}")
        print("  prefect deployment run mcts-dpo/run -p recipe=smoke -p out=$PWD/runs/smoke --watch\n")
        print("Ctrl-C stops everything.", flush=True)
        while True:
            for name, child in children.items():
                if child.exit_code is not None:
                    raise MctsDpoError(f"{name} stopped. The end of {child.log}:\n{child.tail()}")
            time.sleep(1)


def deploy(
    recipe: str | None = None,
    /,
    *,
    pool: Sequence[str] = ("cpu",),
    out: str | None = None,
    cron: str | None = None,
    interval: float | None = None,
    settings: Settings,
) -> None:
    """
    Args:
        recipe: The deployments' default recipe, or with --out, that of a run which does not exist yet.
        pool: Work pools for the stages. The first also runs the parent flows.
        out: The run that a schedule advances.
        cron: Advance it by one round on this schedule, as in '0 2 * * *' (UTC).
        interval: Or after this many seconds.
    """
    require_api()
    pools, scheduled = list(pool), cron is not None or interval is not None
    if scheduled != bool(out) or (settings and not (recipe or out)):
        raise UserError("a schedule needs --out, and --cron or --interval; settings need a recipe or a schedule")
    with prefect_server():
        from flows.scheduling import deployments

        schedule, parameters = deployments.make_schedule(cron, interval), dict[str, Any]()
        if out:
            config, parameters = _settle(recipe, out, settings), {"recipe": "", "out": open_store(out).address}
        elif recipe:
            config, shipped = config_for_run({}, recipe, settings)
            parameters = {
                "recipe": recipe if recipe in shipped else str(Path(recipe).absolute()),
                "overrides": settings,
            }
        pools += filter(None, config.flow.pools.model_dump().values() if parameters else ())
        print("\n".join(deployments.deploy(list(dict.fromkeys(pools)), parameters, schedule)))


def _settle(recipe: str | None, out: str, settings: list[str]) -> Config:
    """Write the config that a schedule goes on with into the run, so that its ticks need nothing else."""
    if not ((header := RunRecord(out).header) or recipe):
        raise UserError(f"there is no run in {out} yet, so its schedule needs a recipe")
    if header and recipe:
        log.info("%s goes on with its own config, and not with %s. Change it with key=value", out, recipe)
    config, recipes = config_for_run(header, None if header else recipe, settings)
    if not header or (settings and config.model_dump(mode="json") != header["config"]):  # a tick may hold the run
        with Run(out, config) as run, run.writer.advancing(recipes):
            pass
    return config


def schedules(*, remove: str | None = None) -> None:
    """
    Args:
        remove: The run whose schedule to remove. The run itself stays.
    """
    require_api()
    with prefect_server():
        from flows.scheduling import deployments

        if remove:
            deployments.remove_schedule(open_store(remove).address)
        rows = deployments.schedules()
    if rows:
        print_table([list(rows[0]), *(list(row.values()) for row in rows)])
    else:
        print("No run has a schedule")


def doctor(
    recipe: Recipe = None,
    /,
    *,
    out: str | None = None,
    gpu: str | None = None,
    gpus: int | None = None,
    is_tried: Annotated[bool, Parameter(name="--try")] = False,
    trust: Trust = False,
    settings: Settings,
) -> int:
    """
    Args:
        gpu: Only size the run, for another machine whose GPUs each have this much memory, such as 80GB.
        gpus: How many GPUs that machine has. By default 1.
        is_tried: After the checks, run two tiny rounds here, in a scratch folder, and print what they measured.
        out: Where the run lives or will live. By default, a new folder in this one. Nothing is left there.
    """
    planned = planned_machine(gpu or "", gpus or 1) if gpu or gpus else None
    if planned and is_tried:
        raise UserError("--try runs on this machine, and --gpu plans for another; give one of them")
    place, printed = out or f"run-{secrets.token_hex(4)}", list[str]()

    def say(verdict: str, name: str, finding: object) -> None:
        printed.append(f"{verdict:<5} {name:<9} {redact(str(finding))[:400]}")
        print(printed[-1], flush=True)

    stored = RunRecord(place)
    if stored.header and not recipe:
        config_to_read(stored, settings, all_settings(), trust)
    with Run(place, config_for(recipe, place, settings), trusted=trust) as run:
        for name, check in Doctor(run, planned).checks():
            try:
                say("ok", name, check())
            except Exception as error:  # whatever goes wrong is a finding, and the other checks still run
                say("FAIL", name, error)
    failed = any(line.startswith("FAIL") for line in printed)
    if not is_tried:
        return 2 if failed else 0
    trial, failure = Trial(run.config, trust), None
    try:
        for name, finding in () if failed else trial.findings():
            say("ok", name, finding)
    except Exception as error:
        say("FAIL", "trial", failure := error)
    if failed or failure:
        print(f"For a bug report, attach {trial.write_report(printed, failure)}. Read it first: it may quote your data")
    return 2 if failed or failure else 0
