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

from flows.api import config_for
from flows.cli.arguments import Recipe, Settings
from flows.configuring import config_for_run
from flows.doctor import Doctor
from flows.local import prefect_server, require_api
from infra import services
from infra.processes import redact
from infra.runs.record import RunRecord
from infra.runs.run import Run
from infra.store import open_store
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
        os.environ["PREFECT_API_URL"] = api
        from flows import deployments

        deployments.deploy(pools, {})
        for served in pools:
            worker = services.start_worker(served, api, {"MLFLOW_TRACKING_URI": tracking})
            children[f"The worker of {served}"] = stack.enter_context(worker)
        print(f"Prefect  {api.removesuffix('/api')}\nMLflow   {tracking}\nPools    {', '.join(pools)}\n")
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
        recipe: The deployments' default recipe. The pools that it names get the stages.
        pool: Work pools for the stages. The first also runs the parent flows.
        out: The run that a schedule advances.
        cron: Advance it by one round on this schedule, as in '0 2 * * *' (UTC).
        interval: Or after this many seconds.
    """
    require_api()
    pools = list(pool)
    scheduled = cron is not None or interval is not None
    if scheduled != bool(out) or (not recipe and (scheduled or settings)):
        raise UserError("a schedule needs a recipe, --out, and --cron or --interval; settings need a recipe")
    parameters = {}
    if recipe:
        header = RunRecord(out).header if out else {}
        config, shipped = config_for_run(header, recipe, settings)
        pools.extend(filter(None, config.flow.pools.model_dump().values()))
        parameters = {
            "recipe": recipe if recipe in shipped else str(Path(recipe).absolute()),
            "overrides": settings,
        }
    if out:
        parameters["out"] = open_store(out).address
    with prefect_server():
        from flows import deployments

        schedule = deployments.make_schedule(cron, interval)
        print("\n".join(deployments.deploy(list(dict.fromkeys(pools)), parameters, schedule)))


def doctor(recipe: Recipe = None, /, *, out: str | None = None, settings: Settings) -> int:
    """
    Args:
        out: Where the run lives or will live. By default, a new folder in this one. Nothing is left there.
    """
    failed, place = False, out or f"run-{secrets.token_hex(4)}"
    with Run(place, config_for(recipe, place, settings)) as run:
        for name, check in Doctor(run).checks():
            try:
                print(f"ok    {name:<9} {check()}", flush=True)
            except Exception as error:  # whatever goes wrong is a finding, and the other checks still run
                print(f"FAIL  {name:<9} {redact(str(error))[:400]}", flush=True)
                failed = True
    return 2 if failed else 0
