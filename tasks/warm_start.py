"""The warm start's job: fine-tuning on worked solutions before round 0, and when that stops."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

from infra.machine.footprint import Shape
from infra.run import Run
from infra.runs.manifest import EXAMPLES
from infra.trainer.batches import ExampleFile
from infra.trainer.job import Goal, Job
from infra.trainer.planning import trainer_settings
from mcts_core import records
from mcts_core.config import TrainConfig
from mcts_core.errors import UserError
from mcts_core.problems.splits import TRAIN, VALIDATION
from mcts_core.seeds import derive_seed

log = logging.getLogger("mcts_dpo")
MOST_PASSES = 10  # where validation decides
UNCHECKED_PASSES = 4  # where it cannot; on word problems, four did as well as it
LARGEST_CHECKED = 2e9  # parameters. A check puts a whole second copy of the model beside the first rank's.
FOLDS_A_PASS = 8  # each copies the whole model to main memory


def plan(run: Run, work: Path) -> tuple[Job, list[int]]:
    """The job, with its examples written into `work`, and the places of the problems that it takes."""
    config, warm = run.config, run.config.warm_start
    taken = _write_solutions(run, work / EXAMPLES)
    if not taken:
        needed = "rows with `replies`" if config.environment.agent else "reference solutions"
        raise UserError(f"the warm start needs {needed}, and none fits or exists; set warm_start.problems=0")
    if len(taken) < min(warm.problems, run.record.sets[TRAIN]):
        log.warning("Only %d training problems have a solution that fits, so the warm start takes those", len(taken))

    model, seed = run.record.starting_model(), derive_seed(config.seed, "warm")
    can_check = _can_validate(run) and not (config.environment.is_set or run.own_tasks)
    seeks_best = warm.seeks_best and can_check and Shape.of(model).parameters <= LARGEST_CHECKED
    passes = MOST_PASSES if seeks_best else warm.epochs or UNCHECKED_PASSES
    updates_a_pass = len(ExampleFile(work / EXAMPLES).batches(warm.batch_size, seed))
    settings = TrainConfig(
        objective="sft",
        epochs=passes,
        warmup_updates=round(updates_a_pass * passes * warm.warmup_share),
        schedule="constant" if seeks_best else "cosine",
        schedule_updates=updates_a_pass * passes,
        keep_optimizer=False,
        **warm.model_dump(include={"batch_size", "learning_rate"}),
        **config.train.model_dump(include={"adam_betas", "weight_decay", "max_grad_norm"}),
    )
    if config.trainer.hostfile:
        model = run.writer.scratch.shared(model)
    job = Job(settings, trainer_settings(run.placement), seed, work, model, work / EXAMPLES)
    job = replace(job, **warm.model_dump(include={"stop_loss", "stop_window", "average_updates"}))
    if seeks_best:
        return _until_its_best(run, job, updates_a_pass), taken
    if warm.stop_accuracy is not None:
        if not _can_validate(run):
            raise UserError("warm_start.stop_accuracy needs validation problems that have answers")
        job = replace(job, goal=_goal(run, warm.stop_accuracy, warm.check_every))
    return job, taken


def _until_its_best(run: Run, job: Job, updates_a_pass: int) -> Job:
    """Check after each pass. The rate cannot fall towards an end that is unknown, so an average does that work."""
    span = job.average_updates if job.average_updates > 1 else max(2, updates_a_pass)
    every = max(1, min(span, updates_a_pass) // FOLDS_A_PASS)
    return replace(job, goal=_goal(run, None, updates_a_pass), average_updates=span, average_every=every)


def _can_validate(run: Run) -> bool:
    return VALIDATION in run.record.sets and "open" not in run.record.summary(0, "prepare")["kinds"][VALIDATION]


def _goal(run: Run, accuracy: float | None, check_every: int) -> Goal:
    problems = run.record.fetch(run.record.require(0, "prepare"), f"data/{VALIDATION}.jsonl")
    return Goal(accuracy, check_every, problems, run.config.prompt, run.config.grading, run.config.engine)


def _write_solutions(run: Run, file: Path) -> list[int]:
    """Write the examples: the first problems that have a worked solution. Returns their places."""
    taken: list[int] = []
    with file.open("wb") as lines:
        for place, problem in enumerate(run.record.problems(TRAIN) if TRAIN in run.record.sets else ()):
            group = run.task(problem.origin).solution(problem, Counter())
            if group.size:
                lines.write(records.dump(group) + b"\n")
                taken.append(place)
            if len(taken) == run.config.warm_start.problems:
                break
    return taken
