"""Train: one round of updates on the round's examples. Round 0 is the warm start, if there is one."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from infra import models
from infra.machine.progress import progress
from infra.run import Run
from infra.runs.manifest import Details
from infra.runs.writing.checkpoints import Checkpoints
from infra.runs.writing.writer import Draft
from infra.tracking.live import LiveFeed
from infra.trainer import launch
from infra.trainer.job import Job, Result
from infra.trainer.learner import Event
from infra.trainer.planning import placed, trainer_settings
from mcts_core.errors import UserError
from tasks import warm_start

log = logging.getLogger("mcts_dpo")
LAST_SHARE = 0.25  # the part of a round's updates that its closing figures are averaged over


def train(run: Run, number: int) -> None:
    """Train the round `number` and commit its figures, unless that is done. Its weights are left to `save`."""
    if run.record.get(number, "train"):
        return
    with run.writer.draft(number, "train", run.plan(number).training_inputs()) as draft:
        if number == 0:
            _warm_start(run, draft)
        else:
            _train_round(run, draft)


def _train_round(run: Run, draft: Draft) -> None:
    number = draft.round
    start = run.plan(number).start
    first_update = run.record.require(start, "train").details.get("next_update", 0)
    details = Details(start=start, first_update=first_update, next_update=first_update)
    examples = run.record.summary(number, "pairs")
    if not examples["pairs"] + examples["traces"]:
        run.writer.commit(draft, {"updates": 0}, details)
        log.warning("Round %d has nothing to train on, so it keeps the weights of round %d", number, start)
        return
    training = run.log.planned(number, start, run.config)
    if training.teacher:
        details["teacher"] = _unchanged_teacher(run, training.teacher)
    with _following(run, number, first_update) as on_event:
        result = run.weights.train(training, on_event)
    details["next_update"] = first_update + len(result.curve)
    details["reward"] = run.config.train.definition.makes_judge
    _commit(run, draft, result, details)


def _warm_start(run: Run, draft: Draft) -> None:
    """Fine-tune on worked solutions if the config asks for that, and commit the model as round 0."""
    if not run.config.warm_start.problems:
        run.writer.commit(draft, {"updates": 0})
        return
    job, taken = warm_start.plan(run, draft.scratch)
    job = placed(replace(job, plugins=run.writer.plugins.restore()), run.placement)

    def with_checkpoint() -> Job:
        return replace(job, checkpoint=run.log.checkpoint(job, 0))

    run.bench.release()
    with _following(run, 0, first_update=0) as on_event:
        run.bench.learner.learn(job, on_event, for_new_ranks=with_checkpoint)
    result = run.bench.learner.save()
    is_first_problems = taken[-1] < len(taken)
    _commit(run, draft, result, {} if is_first_problems else {"taken": taken})


def _unchanged_teacher(run: Run, folder: Path) -> str:
    """The fingerprint of the teacher's weights. Raises `UserError` if this run's earlier rounds had others."""
    name, weights = run.config.train.teacher_model, models.weights_fingerprint(folder)
    first = run.record.header["fork"]["round"] if "fork" in run.record.header else 0
    for earlier in run.record.manifests.values():
        is_same_name = earlier.settings.get("train.teacher") == name
        if is_same_name and earlier.round >= first and earlier.details.get("teacher", weights) != weights:
            raise UserError(
                f"the weights of train.teacher {name} have changed since round {earlier.round}; restore them, or go "
                f"on with the new ones in a fork: mcts-dpo fork {run.record.address}@{earlier.round} --out NEW"
            )
    return weights


def _label(number: int) -> str:
    return f"Round {number}" if number else "Warm start"


def _layout(run: Run) -> dict[str, Any]:
    return launch.state_layout(trainer_settings(run.placement))


@contextmanager
def _following(run: Run, number: int, first_update: int) -> Iterator[Callable[[Event], None]]:
    """Gives a handler for the trainer's events, which shows their progress and stores their checkpoints."""
    with (
        LiveFeed(run.record, run.config.tracking, number, "train") as live,
        progress(f"Round {number} of {run.config.rounds}: train" if number else "Warm start: train") as bar,
    ):

        def on_event(event: Event) -> None:
            done, total = event["done"], event["total"]
            bar.move(done, total)
            if "figures" in event:
                live.add(first_update + done, done, total, event["figures"])
            if "checkpoint" in event:
                Checkpoints(run.writer, number, _layout(run)).add(Path(event["checkpoint"]))

        yield on_event


def _commit(run: Run, draft: Draft, result: Result, details: Details) -> None:
    """Store the trainer's figures as the finished stage, and log them."""
    (draft.output / "curve.json").write_text(json.dumps(result.curve))
    details = details | Details(
        layout=_layout(run),
        packed=result.packed,
        busy=[[result.began, result.ended, result.seconds]],
        probe=asdict(result.probe) if result.probe else None,
    )
    summary = _summary(result)
    run.writer.commit(draft, summary, details)

    label = _label(draft.round)
    if result.obstacle and draft.round <= 1:
        log.info("The trainer took the slow path, with one row an example: %s", result.obstacle)
    log.info("%s: trained for %d updates, to a loss of %.3f", label, len(result.curve), summary["last"]["loss"])
    if result.best_update is not None:
        log.info("%s: kept the weights after %d updates, which did best on validation", label, result.best_update)
    if result.movement is not None:
        log.info("%s: a rate of %.2g moved the model by %.3f nats a token", label, result.peak_rate, result.movement)
    if result.held_out:
        percentages = (100 * result.held_out[key] for key in ("mean", "low", "high"))
        log.info("%s: held-out pair accuracy %.1f%% (%.1f to %.1f)", label, *percentages)


def _summary(result: Result) -> dict[str, Any]:
    """The figures that `status` and MLflow show of a training."""
    tail = result.curve[-math.ceil(len(result.curve) * LAST_SHARE) :]
    summary = {
        "updates": len(result.curve),
        "positions": result.positions,
        "update_seconds": result.seconds,
        "last": {name: fmean(update.get(name, 0) for update in tail) for name in tail[-1]},
        "held_out": result.held_out or None,
        "movement": result.movement,
        "peak_rate": None if result.movement is None else result.peak_rate,
        "best_update": result.best_update,
        "entropy": result.entropy,
    }
    return {name: figure for name, figure in summary.items() if figure is not None}
