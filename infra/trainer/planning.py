"""What a round trains on, what it starts from, and the trainer's `Job` that follows from the two."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from infra.engines import takes_adapters
from infra.machine import processor
from infra.machine.placement import Placement
from infra.trainer import launch
from infra.trainer.job import ADAPTER, CRITIC, MODEL, STATE, Job
from mcts_core.config import Config, TrainerConfig
from mcts_core.config.train import CAN_AVERAGE
from mcts_core.engine import Probe
from mcts_core.seeds import derive_seed

log = logging.getLogger("mcts_dpo")


@dataclass(frozen=True)
class Training:
    """One round's training. With the weights that it starts from, this is enough to make its weights again."""

    round: int
    config: Config
    """The settings of this round. In a fork, earlier rounds may have had others."""
    start: int
    """The round that made the weights which it goes on from."""
    examples: Path
    """A file with one `ExampleGroup` a line."""
    first_update: int = 0
    """How many updates those weights have had."""
    peak_rate: float | None = None
    """The steered learning rate, once an earlier round has set one."""
    sampling_temperature: float | None = None
    """The temperature at which the examples were sampled."""
    teacher: Path | None = None
    """The model to distil from."""
    ptx_examples: Path | None = None
    """A file of supervised examples to mix in."""
    held_out: Path | None = None
    """A file of pairs on which a reward model is measured."""
    plugins: dict[str, list[Path]] = field(default_factory=dict)
    """Where to look for a user's objective."""
    probe: Probe | None = None
    """If the round has been trained before: how the weights that it then gave scored a test text."""
    layout: Mapping[str, Any] | None = None
    """If the round has been trained before: the `launch.state_layout` that it then had."""


@dataclass(frozen=True)
class SavedWeights:
    """A round's weights on disk."""

    find: Callable[[str], Path | None]
    """Gives the local path of a part, such as `MODEL` or `STATE`, or None if it was not saved. It may download it."""
    probe: Probe | None = None
    """What an engine must reproduce with these weights."""
    layout: Mapping[str, Any] | None = None
    """The `launch.state_layout` that wrote the optimizer's state."""
    objective: str | None = None
    """The loss that the optimizer's state and the critic belong to."""


def trainer_settings(placement: Placement) -> TrainerConfig:
    """The trainer's settings, with what they leave open filled in for this machine."""
    trainer = placement.trainer
    return trainer if trainer.hostfile else processor.with_cpu_precision(trainer, placement.model)


def round_job(placement: Placement, training: Training, base: Path, work: Path) -> Job:
    """The job for ranks that already hold the weights which the round starts from. `base` is round 0's model."""
    config, train = training.config, training.config.train
    needs_reference = train.needs_reference and not training.teacher
    is_own_reference = needs_reference and (train.reference == "moving" or training.start == 0)
    reference = base if needs_reference and not is_own_reference else training.teacher
    # Only a policy gradient must score answers as they were sampled. Greedy answers count as sampled at 1.
    temperature = training.sampling_temperature if train.definition.on_policy else None
    averages = train.average_rounds > 1 and CAN_AVERAGE.holds(config)
    job = Job(
        train=train,
        trainer=trainer_settings(placement),
        seed=derive_seed(config.seed, "train", training.round),
        work=work,
        model=base,
        examples=training.examples,
        reference=reference,
        is_own_reference=is_own_reference,
        ptx_examples=training.ptx_examples,
        held_out=training.held_out,
        first_update=training.first_update,
        peak_rate=training.peak_rate,
        own_samples=config.searches and not train.definition.makes_judge,
        round_share=1 / min(training.round, train.average_rounds) if averages else None,
        temperature=float(temperature or 1),
        plugins=training.plugins,
        saves_whole_model=train.definition.makes_judge or not takes_adapters(placement),
    )
    return placed(job, placement)


def starting_from(job: Job, saved: SavedWeights) -> Job:
    """The same job for new ranks, which load the weights that it starts from."""
    same_loss = saved.objective == job.train.objective  # a fork may change it, and then takes over the weights alone
    state = None
    if job.train.keep_optimizer and same_loss:
        if saved.layout == launch.state_layout(job.trainer):
            state = saved.find(STATE)
        else:
            log.warning("The trainer's layout was %s and has changed, so AdamW's moments start afresh", saved.layout)
    return replace(
        job,
        model=job.model if job.train.lora.rank else saved.find(MODEL) or job.model,
        adapter=saved.find(ADAPTER),
        critic=saved.find(CRITIC) if same_loss else None,
        state=state,
    )


def placed(job: Job, placement: Placement) -> Job:
    """The job with its share of the machine's GPUs and cores."""
    return replace(
        job,
        gpus=placement.trainer_gpus if placement.side_by_side else [],
        yields_gpus=placement.take_turns and not placement.trainer_must_end,
        beside_engine=placement.side_by_side,
    )
