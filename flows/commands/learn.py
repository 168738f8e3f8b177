"""`run`, and the commands for single stages."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from flows.configuring import config_for_run
from flows.local import prefect_server, require_api
from flows.summary import print_status
from infra.engines import uses_sglang
from infra.tracking import local_uri, tracking_uri
from mcts_core.config import Config
from mcts_core.errors import UserError
from tasks.preflight import preflight
from tasks.record import RunRecord
from tasks.run import Run
from tasks.status import status
from tasks.train import warm_up_trainer

log = logging.getLogger("mcts_dpo")


def config_for(arguments: Namespace) -> Config:
    header = RunRecord(arguments.out).header
    if not (arguments.recipe or header or arguments.overrides):
        raise UserError(f"there is no run in {arguments.out} yet; name a recipe, such as demo, or a YAML file")
    return config_for_run(header, arguments.recipe, arguments.overrides)[0]


@contextmanager
def _started(arguments: Namespace) -> Iterator[Config]:
    """Find mistakes first. Then start Prefect, the trainer and this process's own imports, side by side."""
    with Run(arguments.out, config_for(arguments)) as trial:
        preflight(trial)
        if any(trial.config.flow.pools.model_dump().values()):
            require_api()
        if arguments.command in ("run", "train"):
            warm_up_trainer(trial)
    config = trial.config
    embedded = not (uses_sglang(config.engine) or config.flow.pools.evaluate)
    with prefect_server(["flows.loop", *["infra.engines.embedded"] * embedded]):
        yield config


def run(arguments: Namespace) -> None:
    with _started(arguments) as config:
        from flows.loop import improve

        improve(arguments.recipe or "", arguments.out, overrides=arguments.overrides)
    print_status(status(RunRecord(arguments.out)))
    if config.tracking.enabled and tracking_uri(config.tracking) == local_uri():
        log.info("To see it in MLflow, run `mcts-dpo up`; for one page, `mcts-dpo report %s`", arguments.out)


def stage(arguments: Namespace) -> None:
    with _started(arguments):
        from flows.loop import up_to_stage

        up_to_stage(arguments.recipe or "", arguments.out, arguments.command, arguments.round, arguments.overrides)
    print_status(status(RunRecord(arguments.out)))
