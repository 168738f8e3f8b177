"""`run`, and the commands for single stages."""

import logging
from collections.abc import Callable
from typing import Annotated

from cyclopts import Parameter

from flows import api
from flows.cli.arguments import Out, Recipe, Settings
from flows.publishing.summary import print_status
from infra.runs.record import RunRecord
from infra.runs.views.status import status
from infra.tracking.client import CHAMPION, local_uri, tracking_uri

log = logging.getLogger("mcts_dpo")
RoundNumber = Annotated[int | None, Parameter(name="--round", help="By default, the first that lacks this stage.")]


def run(recipe: Recipe = None, /, *, out: Out, settings: Settings) -> None:
    tracking = api.run(recipe, out=out, overrides=settings).config.tracking
    from flows.publishing import mirror  # only now, since it imports Prefect

    record = RunRecord(out)
    print_status(status(record))
    if not (model := mirror.registered.get(record.address)):
        return
    print(f"In MLflow: models:/{model}@{CHAMPION}")
    if tracking_uri(tracking) == local_uri():
        log.info("To see it in MLflow, run `mcts-dpo up`; for one page, `mcts-dpo report %s`", out)


def _up_to(stage: str) -> Callable[..., None]:
    def command(recipe: Recipe = None, /, *, out: Out, number: RoundNumber = None, settings: Settings) -> None:
        with api.started(recipe, out, settings, trains=stage == "train"):
            from flows.loop import up_to_stage

            up_to_stage(recipe or "", out, stage, number, settings)
        print_status(status(RunRecord(out)))

    return command


search, pairs, train = _up_to("search"), _up_to("pairs"), _up_to("train")
