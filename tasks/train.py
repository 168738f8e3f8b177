"""Train: one round of updates on the round's examples. Round 0 is the warm start, if there is one."""

import json
import logging
import math
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from infra import models
from infra.behind import Offer
from infra.engines import takes_adapters
from infra.machine.progress import progress
from infra.run import Run
from infra.runs.manifest import EXAMPLES, HELD_OUT, LESSONS, Details, Manifest, stage_name
from infra.runs.writing.writer import Draft
from infra.tracking.live import LiveFeed
from infra.trainer import launch
from infra.trainer.job import ADAPTER, ADAPTER_FILE, CRITIC, MODEL_FILE, STATE, Job, Result
from infra.trainer.memory_file import folder_in_memory
from infra.trainer.planning import Start, placed, round_job, trainer_settings
from mcts_core.engine import Probe
from mcts_core.errors import UserError
from mcts_core.learning.schedule import SHRINKAGE_AFTER_HARM, next_peak
from tasks import warm_start
from tasks.checkpoints import Checkpoints

log = logging.getLogger("mcts_dpo")
LAST_SHARE = 0.25  # the part of a round's updates that its closing figures are averaged over


def train(run: Run, number: int) -> None:
    """Train the round `number` and commit its weights, unless that is done. Without examples, none change."""
    if run.record.get(number, "train"):
        return
    if number == 0:
        _warm_start(run)
        return
    start = run.plan(number).start
    pairs, previous = run.record.require(number, "pairs"), run.record.require(start, "train")
    with run.writer.draft(number, "train", [pairs, previous]) as draft:
        details: Details = {"start": start, "first_update": previous.details.get("next_update", 0)}
        if pairs.summary["pairs"] + pairs.summary["traces"]:
            job = _job(run, draft, pairs, start, details["first_update"])
            if job.reference and run.config.train.teacher_model:
                details["teacher"] = _unchanged_teacher(run, job.reference)
            _execute(run, draft, job, details, run.record.weights(start).folder)
        else:
            run.writer.commit(draft, {"updates": 0}, details | {"next_update": details["first_update"]})
            log.warning("Round %d has nothing to train on, so it keeps the weights of round %d", number, start)


def _unchanged_teacher(run: Run, folder: Path) -> str:
    """The fingerprint of the teacher's weights. Raises `UserError` if this run's earlier rounds had others."""
    name, weights = run.config.train.teacher_model, models.weights_fingerprint(folder)
    first = run.record.header["fork"]["round"] if "fork" in run.record.header else 0
    for earlier in run.record.manifests.values():
        if earlier.round >= first and earlier.details.get("teacher", weights) != weights:
            raise UserError(
                f"the weights of train.teacher {name} have changed since round {earlier.round}; restore them, or go "
                f"on with the new ones in a fork: mcts-dpo fork {run.record.address}@{earlier.round} --out NEW"
            )
    return weights


def warm_up_trainer(run: Run) -> None:
    """Let the trainer's imports begin, if this process has training ahead of it."""
    config = run.config
    first = 0 if config.warm_start.problems else 1
    if not config.flow.pools.train and not all(
        run.record.get(number, "train") for number in range(first, config.rounds + 1)
    ):
        launch.warm_up(config.trainer)


def _job(run: Run, draft: Draft, pairs: Manifest, start: int, first_update: int) -> Job:
    """The trainer's job for a round, with whatever it can take over from the stored round `start`."""
    config, weights = run.config, run.record.weights(start)
    same_loss = weights.settings.get("train.objective") == config.train.objective

    def carried(name: str) -> Path | None:
        present = weights.round and any(file == name or file.startswith(f"{name}/") for file in weights.files)
        if name != ADAPTER and not same_loss:
            return None  # a fork has changed the loss, so the optimizer and the critic start afresh
        return run.record.fetch(weights, name) if present else None

    def shared(folder: Path) -> Path:
        return run.writer.scratch.shared(folder) if config.trainer.hostfile else folder

    state = None
    if config.train.keep_optimizer and weights.round:
        if weights.details["layout"] == launch.state_layout(trainer_settings(run.placement)):
            state = carried(STATE)
        else:
            log.warning(
                "The trainer's layout was %s and has changed, so AdamW's moments start afresh",
                weights.details["layout"],
            )
    taken_over = Start(
        round=start,
        adapter=carried(ADAPTER),
        critic=carried(CRITIC),
        state=state,
        first_update=first_update,
        peak_rate=_steered_rate(run, draft.round, start),
    )
    search = run.record.require(draft.round, "search").settings if config.searches else {}
    job = round_job(
        run.placement,
        draft.round,
        taken_over,
        work=draft.scratch,
        examples=run.record.fetch(pairs, EXAMPLES),
        model_of=run.record.model,
        sampling_temperature=search.get("search.temperature"),
        shared=shared,
    )
    return replace(
        job,
        lessons=run.record.fetch(pairs, LESSONS) if LESSONS in pairs.files else None,
        held_out=run.record.fetch(pairs, HELD_OUT) if pairs.summary["held_out"] else None,
    )


def _steered_rate(run: Run, number: int, start: int) -> float | None:
    """The peak learning rate for a round that builds on the round `start`, or None if no round has set one yet.

    It follows from how far `start` moved the model, and is lower if a later round has done harm.
    """
    train, rates = run.config.train, []

    def figures(each: int) -> dict[str, Any]:
        weights = run.record.weights(each)
        return weights.summary if weights.settings.get("train.objective") == train.objective else {}

    if "movement" in (last := figures(start)):
        rates.append(next_peak(last["peak_rate"], last["movement"], train))
    if start < number - 1 and "peak_rate" in (harmful := figures(number - 1)):
        rates.append(harmful["peak_rate"] / SHRINKAGE_AFTER_HARM)
    return min(rates, default=None)


def _warm_start(run: Run) -> None:
    """Fine-tune on worked solutions if the config asks for that, and commit the result as round 0."""
    with run.writer.draft(0, "train", [run.record.require(0, "prepare")]) as draft:
        if not run.config.warm_start.problems:
            run.writer.commit(draft, {"updates": 0})
            return
        job, taken = warm_start.plan(run, draft.scratch)
        is_first_problems = taken[-1] < len(taken)
        _execute(run, draft, job, {} if is_first_problems else {"taken": taken})


def _execute(run: Run, draft: Draft, job: Job, details: Details, follows: str | None = None) -> None:
    """Learn, offer the weights to whatever runs meanwhile, save and commit."""
    placement, bench, name = run.placement, run.bench, stage_name(draft.round, "train")
    job = placed(job, placement)
    with ExitStack() as stack:
        if bench.behind.is_running(name) and hands_over(run):
            file = ADAPTER_FILE if takes_adapters(placement) else MODEL_FILE
            folder = stack.enter_context(folder_in_memory(run.writer.scratch.folder("handover"), file))
            job = replace(job, handover=folder)
        probe = _learn(run, draft, job, follows)
        if job.handover:
            # Unless the engine is busy, it gets the cores and the memory bus first.
            offer = Offer(draft.folder, job.handover, probe)
            stack.enter_context(bench.behind.offering(name, offer, wait_for_taker=not run.config.overlaps))
        _commit(run, draft, job, bench.learner.save(), details)
        bench.learner.holds = draft.folder
    if placement.trainer_must_end:
        bench.learner.close()


def hands_over(run: Run) -> bool:
    """Whether the trainer and the engine are on this machine, so that new weights can pass through its memory."""
    config, pools = run.config, run.config.flow.pools
    elsewhere = pools.train or config.trainer.hostfile or config.engine.urls or (pools.search and pools.evaluate)
    return not (elsewhere or config.train.definition.makes_judge or run.placement.trainer_must_end)


def _label(number: int) -> str:
    return f"Round {number}" if number else "Warm start"


def _learn(run: Run, draft: Draft, job: Job, follows: str | None) -> Probe | None:
    """Have the trainer make the job's updates, from the last checkpoint if there is one, and show its progress."""
    checkpoints, label = Checkpoints(run, draft, launch.state_layout(job.trainer)), _label(draft.round)
    job = replace(job, checkpoint=checkpoints.latest(), plugins=run.writer.plugins.restore())
    if job.checkpoint:
        log.info("%s: resuming from a checkpoint", label)
    if not (draft.round and run.config.overlaps):
        run.bench.release()
    with LiveFeed(run.record, run.config.tracking, draft.round, "train") as live, progress(f"{label}: train") as bar:

        def follow(event: dict[str, Any]) -> None:
            bar.move(event["done"], event["total"])
            if "figures" in event:
                live.add(job.first_update + event["done"], event["done"], event["total"], event["figures"])
            if "checkpoint" in event:
                checkpoints.add(Path(event["checkpoint"]))

        return run.bench.learner.learn(job, follow, checkpoints.latest, follows)


def _commit(run: Run, draft: Draft, job: Job, result: Result, details: Details) -> None:
    """Store the trainer's files and figures as the finished stage, and log them."""
    layout, label = launch.state_layout(job.trainer), _label(draft.round)
    if result.obstacle and draft.round <= 1:
        log.info("The trainer took the slow path, with one row an example: %s", result.obstacle)
    (draft.output / "curve.json").write_text(json.dumps(result.curve))
    tail = result.curve[-math.ceil(len(result.curve) * LAST_SHARE) :]
    summary = {
        "updates": len(result.curve),
        "positions": result.positions,
        "update_seconds": result.seconds,
        "last": {name: sum(figures.get(name, 0) for figures in tail) / len(tail) for name in tail[-1]},
    } | ({"held_out": result.held_out} if result.held_out else {})
    if result.movement is not None:
        summary |= {"movement": result.movement, "peak_rate": result.peak_rate}
    if result.best_update is not None:
        summary["best_update"] = result.best_update
    if result.entropy is not None:
        summary["entropy"] = result.entropy
    details = details | {"layout": layout, "packed": result.packed, "reward": job.train.definition.makes_judge}
    details["busy"] = [[result.began, result.ended, result.seconds]]
    details["probe"] = asdict(result.probe) if result.probe else None
    details["next_update"] = job.first_update + len(result.curve) if draft.round else 0
    run.writer.commit(draft, summary, details)
    log.info("%s: trained for %d updates, to a loss of %.3f", label, len(result.curve), summary["last"]["loss"])  # type: ignore[index]
    if result.best_update is not None:
        log.info("%s: kept the weights after %d updates, which did best on validation", label, result.best_update)
    if result.movement is not None:
        log.info("%s: a rate of %.2g moved the model by %.3f nats a token", label, result.peak_rate, result.movement)
    if held := result.held_out:
        log.info(
            "%s: held-out pair accuracy %.1f%% (%.1f to %.1f)", label, *(100 * held[k] for k in ("mean", "low", "high"))
        )
