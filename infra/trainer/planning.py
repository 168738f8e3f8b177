"""From the settings and the last round's weights to a round's `Job`. A run's stage and a session both plan it here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from infra.machine import processor
from infra.machine.placement import Placement
from infra.runs.record import teacher_for
from infra.trainer.job import Job
from mcts_core.config import TrainerConfig
from mcts_core.config.train import CAN_AVERAGE
from mcts_core.seeds import derive_seed


@dataclass(frozen=True)
class Start:
    """What a round of training takes over from the rounds before it."""

    round: int = 0
    """The round whose weights it goes on from."""
    adapter: Path | None = None
    """That round's LoRA adapter."""
    critic: Path | None = None
    """That round's value head, for PPO."""
    state: Path | None = None
    """That round's optimizer state."""
    first_update: int = 0
    """How many updates have been made."""
    peak_rate: float | None = None
    """The learning rate that the last round's movement calls for."""


def trainer_settings(placement: Placement) -> TrainerConfig:
    """The trainer's settings, with what they leave open filled in for this machine."""
    trainer = placement.trainer
    return trainer if trainer.hostfile else processor.with_cpu_precision(trainer, placement.model)


def round_job(
    placement: Placement,
    number: int,
    start: Start,
    *,
    work: Path,
    examples: Path,
    model_of: Callable[[int], Path],
    sampling_temperature: float | None,
    shared: Callable[[Path], Path] = lambda folder: folder,
) -> Job:
    """The job of the round `number`.

    `model_of` gives the folder of a round's model, and `shared` a copy of a folder that every rank can see.
    """
    config, train = placement.config, placement.config.train
    reference = None
    if train.teacher_model:
        reference = shared(teacher_for(placement.model, train.teacher_model))
    elif train.needs_reference:
        reference = shared(model_of(0 if train.reference == "fixed" else start.round))
    # Only a policy gradient must score answers as they were sampled. Greedy answers count as sampled at 1.
    temperature = sampling_temperature if train.definition.on_policy else None
    averages = train.average_rounds > 1 and CAN_AVERAGE.holds(config)
    return Job(
        train=train,
        trainer=trainer_settings(placement),
        seed=derive_seed(config.seed, "train", number),
        work=work,
        model=shared(model_of(0 if train.lora.rank else start.round)),
        examples=examples,
        reference=reference,
        adapter=start.adapter,
        critic=start.critic,
        state=start.state,
        first_update=start.first_update,
        peak_rate=start.peak_rate,
        own_samples=config.searches and not train.definition.makes_judge,
        round_share=1 / min(number, train.average_rounds) if averages else None,
        temperature=float(temperature or 1),
    )


def placed(job: Job, placement: Placement) -> Job:
    """The job with its share of the machine's GPUs and cores."""
    return replace(
        job,
        gpus=placement.trainer_gpus if placement.side_by_side else [],
        yields_gpus=placement.take_turns and not placement.trainer_must_end,
        beside_engine=placement.side_by_side,
    )
