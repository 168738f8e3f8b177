"""`fork` and `sweep`."""

import functools
import logging
from typing import Annotated

from cyclopts import Parameter

from flows import api
from flows.checks.preflight import check_plugins
from flows.cli.arguments import Out, Settings
from flows.cli.learn import run
from flows.publishing.summary import print_table, sweep_table
from flows.recipes.configuring import config_for_run
from flows.recipes.grid import variants
from infra.run import Run
from infra.runs.plugins import KeptPlugins
from infra.runs.record import RunRecord, split_round
from infra.runs.views.compare import sweep_verdict
from infra.runs.writing import fork as forking
from tasks.evaluate import regrade

log = logging.getLogger("mcts_dpo")


def fork(
    origin: Annotated[str, Parameter(help="RUN@ROUND, or a run for its last round.")],
    /,
    *,
    out: Out,
    settings: Settings,
) -> None:
    place, number = split_round(origin)
    made = RunRecord(out).header.get("fork")
    if not (made and made["copied"] and not RunRecord(place).header):  # else its parent is gone, and is not needed
        parent = RunRecord.existing(place)
        KeptPlugins(parent).restore()
        if number is None:
            number = made["round"] if made else max(parent.rounds, default=0)
        with Run(out, config_for_run(parent.header, None, settings)[0]) as forked:
            check_plugins(forked.config)
            forking.fork(parent, number, forked.writer, functools.partial(regrade, forked, parent))
            kept = [manifest.stage for manifest in forked.record.manifests.values() if manifest.round == number]
        log.info("Round %d has: %s", number, ", ".join(kept) or "nothing that still holds")
    run(out=out, settings=settings)


def sweep(recipe: str, /, *, out: str, settings: Settings) -> None:
    """
    Args:
        recipe: A shipped recipe or a YAML file.
        out: The folder for the runs, the table and the plot.
    """
    first, *others = variants(out, settings)
    for variant in others:
        check_plugins(variant.config(recipe))
    with api.started(recipe, first.out, first.overrides):
        from flows import sweeps

        rows = sweeps.sweep(recipe, out, settings)
    print_table(sweep_table(rows))
    print(sweep_verdict({row["settings"]: list(map(RunRecord, row["runs"])) for row in rows}))
    print(f"The plot: {out}/{sweeps.PAGE}")
