"""`up`, `deploy` and `doctor`."""

import logging
import os
import signal
import socket
import time
from argparse import Namespace
from contextlib import ExitStack, suppress
from pathlib import Path

from flows.commands.learn import config_for
from flows.configuring import config_for_run
from flows.doctor import Doctor
from flows.local import prefect_server, require_api
from infra import services
from infra.processes import redact
from infra.store import open_store
from mcts_core.errors import MctsDpoError, UserError
from tasks.record import RunRecord
from tasks.run import Run

log = logging.getLogger("mcts_dpo")


def up(arguments: Namespace) -> None:
    pools = arguments.pool or ["cpu", "gpu"]
    for flag, port in (("--prefect-port", arguments.prefect_port), ("--mlflow-port", arguments.mlflow_port)):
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
        prefect, api = services.start_prefect(arguments.prefect_port, ui=True)
        children = {"Prefect": stack.enter_context(prefect)}
        mlflow, tracking = services.start_mlflow(arguments.mlflow_port)
        children["MLflow"] = stack.enter_context(mlflow)
        os.environ["PREFECT_API_URL"] = api
        from flows import deployments

        deployments.deploy(pools, {})
        for pool in pools:
            worker = services.start_worker(pool, api, {"MLFLOW_TRACKING_URI": tracking})
            children[f"The worker of {pool}"] = stack.enter_context(worker)
        print(f"Prefect  {api.removesuffix('/api')}\nMLflow   {tracking}\nPools    {', '.join(pools)}\n")
        print(f"In another terminal:\n  export PREFECT_API_URL={api} MLFLOW_TRACKING_URI={tracking}")
        print("  prefect deployment run mcts-dpo/run -p recipe=smoke -p out=$PWD/runs/smoke --watch\n")
        print("Ctrl-C stops everything.", flush=True)
        while True:
            for name, child in children.items():
                if child.exit_code is not None:
                    raise MctsDpoError(f"{name} stopped. The end of {child.log}:\n{child.tail()}")
            time.sleep(1)


def deploy(arguments: Namespace) -> None:
    require_api()
    recipe, pools = arguments.recipe, arguments.pool or ["cpu"]
    scheduled = arguments.cron is not None or arguments.interval is not None
    if scheduled != bool(arguments.out) or (not recipe and (scheduled or arguments.overrides)):
        raise UserError("a schedule needs a recipe, --out, and --cron or --interval; settings need a recipe")
    parameters = {}
    if recipe:
        header = RunRecord(arguments.out).header if arguments.out else {}
        config, shipped = config_for_run(header, recipe, arguments.overrides)
        pools.extend(filter(None, config.flow.pools.model_dump().values()))
        parameters = {
            "recipe": recipe if recipe in shipped else str(Path(recipe).absolute()),
            "overrides": arguments.overrides,
        }
    if arguments.out:
        parameters["out"] = open_store(arguments.out).address
    with prefect_server():
        from flows import deployments

        schedule = deployments.make_schedule(arguments.cron, arguments.interval)
        print("\n".join(deployments.deploy(list(dict.fromkeys(pools)), parameters, schedule)))


def doctor(arguments: Namespace) -> int:
    failed = False
    with Run(arguments.out, config_for(arguments)) as run:
        for name, check in Doctor(run).checks():
            try:
                print(f"ok    {name:<9} {check()}", flush=True)
            except Exception as error:  # whatever goes wrong is a finding, and the other checks still run
                print(f"FAIL  {name:<9} {redact(str(error))[:400]}", flush=True)
                failed = True
    return 2 if failed else 0
