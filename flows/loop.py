"""The flows: prepare -> [warm start] -> evaluate -> (search -> pairs -> train -> evaluate) x rounds."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any

from prefect import flow, get_client, runtime
from prefect.states import Completed, Failed

from flows.checks.preflight import preflight, warm_up_trainer, warn_of_edited_held_out_files, warn_of_unread
from flows.publishing.mirror import mirror
from flows.publishing.summary import announce_changes
from flows.recipes.configuring import config_for_run
from flows.scheduling.logs import attach_logging
from flows.scheduling.pools import GAVE_UP, REFUSED, STAGE_FLOW
from flows.scheduling.rounds import TOO_FEW, advance, reason_to_stop
from flows.scheduling.stages import as_task, run_stage
from flows.scheduling.table import PLACES, STAGES, Stage, perform, stages_of
from infra.processes.children import redact
from infra.processes.keeper import pool_worker
from infra.run import Run
from infra.runs.manifest import SAVE
from infra.runs.record import RunRecord
from infra.runs.views.history import Ending, note_ending
from mcts_core.errors import FinalError, LeaseError, MctsDpoError, UserError, may_pass

log = logging.getLogger("mcts_dpo")
FLOW = "mcts-dpo"
SCHEDULED = "next-round-"  # how the name of one run's own deployment begins


def _run_name() -> str:
    return str(runtime.flow_run.parameters["out"]).rstrip("/").rpartition("/")[2] + f" ({runtime.flow_run.id[:6]})"


def check_out(out: str) -> None:
    """Raise `UserError` if a deployment was given a relative path for its run."""
    if runtime.deployment.id and not out.startswith(("/", "~", "s3://")):
        raise UserError(f"a worker runs in a temporary folder, so `out` must be absolute or s3://, not {out}")


@contextmanager
def _opened(
    recipe: str, out: str, rounds: int | None, overrides: list[str] | None, in_sweep: bool = False
) -> Iterator[Run]:
    """Open a run, check its config, and hold its lease. MLflow learns how it ended, however it ends."""
    attach_logging()
    check_out(out)
    changes = [*(overrides or []), *([] if rounds is None else [f"rounds={rounds}"])]
    config, recipes = config_for_run(RunRecord(out).header, recipe, changes)
    with ExitStack() as stack:

        def open_run() -> Run:
            """Check the config against the stored run, and take the lease. `stack` gives both up again."""
            run = stack.enter_context(Run(out, config))
            preflight(run)
            warn_of_unread(run, recipes)
            warn_of_edited_held_out_files(run)
            announce_changes(run.record, config)
            stack.enter_context(
                run.writer.advancing(recipes, run.record.address.rpartition("/")[0] if in_sweep else None)
            )
            warm_up_trainer(run)
            return run

        run = as_task(open_run, "open", "open the run", config.flow)
        cause = ""
        ending: Ending = "KILLED"  # unless the block ends, or raises an ordinary exception
        try:
            yield run
            ending = "FINISHED"
        except Exception as error:
            ending, cause = "FAILED", str(error) or type(error).__name__
            raise
        finally:
            with suppress(MctsDpoError, OSError):
                run.writer.leases.confirm()
                note_ending(run.record, ending, cause)
                run.record.refresh()  # for what a stage on a pool has committed
            mirror(run.record, ending)


@flow(name=FLOW, flow_run_name=_run_name, persist_result=False)
def improve(recipe: str, out: str, rounds: int | None = None, overrides: list[str] | None = None) -> None:
    """Run all the rounds, or resume or extend a run.

    Args:
        recipe: A packaged recipe, such as demo, or the absolute path of a YAML file.
        out: Where the run lives: an absolute path that every worker sees, or s3://BUCKET/PREFIX.
        rounds: How many rounds in all. By default, the recipe's.
        overrides: Settings to change, each as key=value, such as train.learning_rate=2e-6.
    """
    with _opened(recipe, out, rounds, overrides) as run:
        advance(run)


@flow(name=FLOW, flow_run_name=_run_name, persist_result=False)
def improve_beside(recipe: str, out: str, overrides: list[str], siblings: list[str]) -> None:
    """`improve`, for a member of a sweep. It takes a stage from a sibling only when it would else make that stage."""
    with _opened(recipe, out, None, overrides, in_sweep=True) as run:
        run.siblings = [RunRecord(sibling) for sibling in siblings]
        advance(run)


@flow(name=FLOW, flow_run_name=_run_name, persist_result=False)
def next_round(recipe: str, out: str, rounds: int | None = None, overrides: list[str] | None = None) -> Any:
    """Advance a run by one round, on problems that it has not seen. Made for schedules.

    Args:
        recipe: A packaged recipe, such as demo, or the absolute path of a YAML file.
        out: Where the run lives: an absolute path that every worker sees, or s3://BUCKET/PREFIX.
        rounds: The round after which ticks do nothing. By default, the recipe's.
        overrides: Settings to change, each as key=value, such as flow.patience=3.
    """
    with ExitStack() as stack:
        try:
            run = stack.enter_context(_opened(recipe, out, rounds, overrides))
        except LeaseError as busy:
            return Completed(name="Skipped", message=str(busy))
        if advance(run, one_round=True):
            return None
        upcoming = run.record.rounds[-1] + 1
        if upcoming <= run.config.rounds and reason_to_stop(run, upcoming, one_round=True) == TOO_FEW:
            return Completed(name="Skipped", message="Too few problems are new. The next tick looks again.")
    if (runtime.deployment.name or "").startswith(SCHEDULED):
        with get_client(sync_client=True) as client:
            client.pause_deployment(runtime.deployment.id)
        log.info("The schedule is paused. To go on, deploy it again with more rounds")
    return Completed(name="Finished", message="No round is left to run.")


@flow(name=FLOW, flow_run_name=_run_name, persist_result=False)
def up_to_stage(recipe: str, out: str, stage: str, round: int | None, overrides: list[str] | None = None) -> None:
    """One stage of a round, and first whatever it needs. By default, the first round that lacks that stage."""
    with _opened(recipe, out, None, overrides) as run:
        if stage == "search" and not run.config.searches:
            raise UserError("this config trains on given data, so it has no search stage")
        lacking = (number for number in count(1) if not run.record.get(number, stage))
        last = next(lacking) if round is None else round
        upcoming = max(1, len(run.record.rounds))
        if not 1 <= last <= upcoming:
            raise UserError(f"the next round of {run.record.address} is {upcoming}, so round {last} cannot run")
        run_stage(run, Stage("prepare"))
        run_stage(run, Stage("train"))
        stages = stages_of(run, last)
        wanted = max(place for place, each in enumerate(stages) if each.kind.place == stage)
        for each in stages[: wanted + 1]:
            if each.name == SAVE or each.kind.is_due(run, last):  # the trainer ends with this command
                run_stage(run, each)


@flow(name=STAGE_FLOW, persist_result=False)
def stage_on_pool(
    out: str, stage: str, round: int = 0, test: bool = False, shard: int | None = None, shards: int = 1
) -> Any:
    """One stage of a run that a parent flow is advancing. It reads its settings from the store.

    Args:
        out: Where the run lives.
        stage: The stage. With train, the weights are saved too.
        round: The round.
        test: Whether an evaluation covers the test sets too.
        shard: The part of a search to do, from 0. By default, all of it.
        shards: How many parts the search has.
    """
    attach_logging()
    try:
        with Run(out, RunRecord.existing(out).config) as run:
            run.bench.worker = pool_worker()
            if stage not in PLACES:
                raise UserError(f"there is no stage {stage}; there are {', '.join(PLACES)}")
            together = [name for name, kind in STAGES.items() if kind.place == stage]
            perform(run, *(Stage(name, round, test, shard, shards) for name in together))
    except LeaseError:
        raise  # for the parent this may pass: it waits for whoever holds the stage now
    except FinalError as error:
        return Failed(name=REFUSED if isinstance(error, UserError) else GAVE_UP, message=redact(str(error)))
    except Exception as error:
        if may_pass(error):
            raise
        return Failed(name=GAVE_UP, message=redact(traceback.format_exc()))
    return None
