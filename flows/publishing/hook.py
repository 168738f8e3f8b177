"""Passing each round's figures to a user's function, `tracking.on_round`."""

import logging
from collections.abc import Callable
from typing import Any

from flows.publishing.metrics import metrics_of
from infra.run import Run
from mcts_core.config import Config
from mcts_core.plugins import loading

log = logging.getLogger("mcts_dpo")


def on_round(config: Config) -> Callable[..., Any] | None:
    """The function that the config names. Raises `UserError` if it cannot be imported, or called as it will be."""
    address, key = config.tracking.on_round, "tracking.on_round"
    return loading.with_options(loading.load(address, key), {}, key, "run, number, figures") if address else None


def call_on_round(run: Run, number: int) -> None:
    """Call it with a round's figures, under the names that MLflow has. Its failure is no reason to stop training."""
    function = on_round(run.config)
    if not function:
        return
    stages = (manifest for manifest in run.record.manifests.values() if manifest.round == number)
    figures = {name: figure for stage in stages for name, figure in metrics_of(run.record, stage).items()}
    try:
        with loading.blaming():
            function(run.record.address, number, figures)
    except Exception as error:
        log.warning("tracking.on_round missed round %d: %s", number, error)
