"""`run`, and the commands for single stages."""

import logging
from argparse import Namespace

from flows.configuring import load_config
from flows.local import prefect_server, require_api
from flows.summary import print_status
from infra.tracking import local_uri, tracking_uri
from mcts_core.config import Config
from mcts_core.errors import UserError
from tasks.preflight import preflight
from tasks.record import RunRecord
from tasks.run import Run
from tasks.status import status

log = logging.getLogger("mcts_dpo")


def config_for(arguments: Namespace) -> Config:
    stored = None if arguments.recipe else RunRecord(arguments.out).header.get("config")
    if not (arguments.recipe or stored or arguments.overrides):
        raise UserError(f"there is no run in {arguments.out} yet; name a recipe, such as demo, or a YAML file")
    return load_config(arguments.recipe, arguments.overrides, stored)


def _checked(arguments: Namespace) -> Config:
    """Find mistakes now, before Prefect takes its time to start."""
    with Run(arguments.out, config_for(arguments)) as trial:
        preflight(trial)
        if any(trial.config.flow.pools.model_dump().values()):
            require_api()
        return trial.config


def run(arguments: Namespace) -> None:
    config = _checked(arguments)
    with prefect_server():
        from flows.loop import improve

        improve(arguments.recipe or "", arguments.out, overrides=arguments.overrides)
    print_status(status(RunRecord(arguments.out)))
    if config.tracking.enabled and tracking_uri(config.tracking) == local_uri():
        log.info("To see it in MLflow, run `mcts-dpo up`; for one page, `mcts-dpo report %s`", arguments.out)


def stage(arguments: Namespace) -> None:
    _checked(arguments)
    with prefect_server():
        from flows.loop import up_to_stage

        up_to_stage(arguments.recipe or "", arguments.out, arguments.command, arguments.round, arguments.overrides)
    print_status(status(RunRecord(arguments.out)))
