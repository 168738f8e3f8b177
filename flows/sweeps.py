"""A grid of settings and seeds as one flow. Its runs are ordinary ones, which share the stages that are alike."""

import json
import logging
from collections import defaultdict
from typing import Any

from prefect import artifacts, flow

from flows.loop import FLOW, check_out, improve_beside
from flows.publishing.summary import markdown_table, sweep_table
from flows.recipes.grid import Variant, variants
from flows.scheduling.logs import attach_logging
from infra.runs.compare import over_seeds
from infra.runs.record import RunRecord
from infra.store import open_store
from mcts_core.errors import FinalError, LeaseError, UserError
from tasks.report import render_sweep

log = logging.getLogger("mcts_dpo")
TABLE, PAGE = "sweep.json", "sweep.html"


@flow(name=FLOW, flow_run_name="sweep", persist_result=False)
def sweep(recipe: str, out: str, overrides: list[str] | None = None) -> list[dict[str, Any]]:
    """Run every combination of settings, or resume, and tabulate the means over seeds.

    Args:
        recipe: A packaged recipe, such as demo, or the absolute path of a YAML file.
        out: The folder for the runs, the table and the plot: an absolute path, or s3://BUCKET/PREFIX.
        overrides: Settings, each as key=value or with several values, such as seed=0,1,2.
    """
    attach_logging()
    check_out(out)
    planned, done, failures = variants(out, overrides or []), list[Variant](), []
    for variant in planned:
        variant.config(recipe)  # a mistake in the last should not wait for the first to end
    for place, variant in enumerate(planned, 1):
        log.info("Run %d of %d: %s", place, len(planned), " ".join(variant.varied))
        try:
            improve_beside(recipe, variant.out, variant.overrides, [sibling.out for sibling in done])
            done.append(variant)
        except (UserError, LeaseError):
            raise
        except FinalError as error:  # such as a rate at which the loss diverges, which is a finding
            failures.append(f"{variant.out}: {error}")
            log.warning("%s", failures[-1])
        attach_logging()
    groups = defaultdict(list)
    for variant in done:
        groups[variant.label].append(RunRecord(variant.out))
    rows, store = [{"settings": label} | over_seeds(runs) for label, runs in groups.items()], open_store(out)
    store.write(TABLE, json.dumps(rows, indent=1).encode())
    store.write(PAGE, render_sweep(store.address.rpartition("/")[2], rows, sweep_table(rows)).encode())
    artifacts.create_markdown_artifact(markdown_table(sweep_table(rows)), description=store.address)
    if failures:
        raise FinalError(
            f"{len(failures)} of {len(planned)} runs failed, and {store.address}/{PAGE} lacks them. {failures[0]}"
        )
    return rows
