"""A grid of settings and seeds as one flow. Its runs are ordinary ones, which share the stages that are alike."""

import contextvars
import json
import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prefect import artifacts, flow

from flows.loop import FLOW, check_out, improve_beside
from flows.publishing.summary import markdown_table, sweep_table
from flows.recipes.grid import variants
from flows.scheduling.logs import attach_logging
from flows.scheduling.pools import runs_at_once
from infra.processes.stopping import interrupt_all
from infra.runs.record import RunRecord
from infra.runs.views.compare import over_seeds, sweep_verdict
from infra.store import open_store
from mcts_core.errors import FinalError, LeaseError, UserError
from tasks.report import render_report, render_sweep

log = logging.getLogger("mcts_dpo")
TABLE, PAGE = "sweep.json", "sweep.html"


def _side_by_side(attempt: Callable[[int], str | None], count: int, at_once: int) -> list[str | None]:
    if at_once == 1:  # on this thread, so that signals reach a stage that runs here
        return list(map(attempt, range(count)))
    threads = ThreadPoolExecutor(at_once, "sweep")
    try:
        futures = [threads.submit(contextvars.copy_context().run, attempt, place) for place in range(count)]
        return [future.result() for future in futures]
    except BaseException as error:
        threads.shutdown(wait=False, cancel_futures=True)
        if not isinstance(error, Exception):
            interrupt_all(error)
        raise
    finally:
        threads.shutdown()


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
    planned = variants(out, overrides or [])
    configs = [variant.config(recipe) for variant in planned]  # a mistake in the last should not wait for the first

    finished: list[str] = []  # one that still runs may delete a model while it is being copied

    def attempt(place: int) -> str | None:
        variant = planned[place]
        log.info("Run %d of %d: %s", place + 1, len(planned), " ".join(variant.varied))
        try:
            improve_beside(recipe, variant.out, variant.overrides, [*finished])
            finished.append(variant.out)
        except (UserError, LeaseError):
            raise
        except FinalError as error:  # such as a rate at which the loss diverges, which is a finding
            log.warning("%s: %s", variant.out, error)
            return f"{variant.out}: {error}"
        finally:
            attach_logging()
        return None

    outcomes = _side_by_side(attempt, len(planned), min(map(runs_at_once, configs)))
    done = [variant for variant, failure in zip(planned, outcomes, strict=True) if not failure]
    failures = list(filter(None, outcomes))
    groups = defaultdict(list)
    for variant in done:
        groups[variant.label].append(RunRecord(variant.out))
    rows, store = [{"settings": label} | over_seeds(runs) for label, runs in groups.items()], open_store(out)
    for row, runs in zip(rows, groups.values(), strict=True):
        row["pages"] = [f"{run.name}.html" for run in runs]
        for page, run in zip(row["pages"], runs, strict=True):
            store.write(page, render_report(run).encode())
    table, verdict = sweep_table(rows), sweep_verdict(groups)
    store.write(TABLE, json.dumps(rows, indent=1).encode())
    store.write(PAGE, render_sweep(store.address.rpartition("/")[2], rows, table, verdict).encode())
    artifacts.create_markdown_artifact(f"{markdown_table(table)}\n\n{verdict}", description=store.address)
    if failures:
        raise FinalError(
            f"{len(failures)} of {len(planned)} runs failed, and {store.address}/{PAGE} lacks them. {failures[0]}"
        )
    return rows
