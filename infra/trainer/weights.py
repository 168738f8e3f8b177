"""A model's weights from round to round: training them, passing them to the engine, and saving them.

The examples are the log, and saved weights are a checkpoint of it. New weights stay in the trainer's memory. If they
are lost there, the rounds since the last save are trained again from their examples.
"""

import logging
import shutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from infra.engines import takes_adapters
from infra.machine.placement import Placement
from infra.store.disk import link_or_copy
from infra.trainer import launch
from infra.trainer.job import ADAPTER, ADAPTER_FILE, MODEL, MODEL_FILE, Job, Result
from infra.trainer.learner import Event, Learner
from infra.trainer.memory_file import folder_in_memory
from infra.trainer.merging import merge_adapter
from infra.trainer.planning import SavedWeights, Training, round_job, starting_from
from mcts_core.engine import Probe

log = logging.getLogger("mcts_dpo")


class TrainingLog(Protocol):
    """What the rounds so far have trained on. A run has it in its store, and a session in memory."""

    def base(self) -> Path:
        """The model of round 0."""

    def training(self, number: int) -> Training:
        """How a finished round was trained."""

    def saved(self, number: int) -> SavedWeights | None:
        """A finished round's weights, if they are stored."""

    def checkpoint(self, job: Job, number: int) -> Path | None:
        """The latest checkpoint from within a round, if this job can go on from it."""

    def shared(self, model: Path) -> Path:
        """The model, or a copy of it, where other machines can read it."""

    def note_difference(self, message: str) -> None:
        """Hear that a round cannot be trained again quite as it was. This may raise."""


@dataclass(frozen=True)
class ForEngine:
    """A round's weights as `Engine.load_weights` takes them."""

    model: Path
    probe: Probe | None = None
    adapter: Path | None = None


@dataclass(frozen=True)
class _Handover:
    """New weights in a file in memory, which `memory` frees."""

    weights: ForEngine
    memory: ExitStack


def _drop_checkpoints(event: Event) -> None:
    if "checkpoint" in event:
        shutil.rmtree(event["checkpoint"])


class Weights:
    """Gives any round's weights, from wherever they are: in memory, on disk, or still to be trained again.

    A round is named by its number, and must be one that has made weights: 0, or one that had examples.
    """

    def __init__(
        self, rounds: TrainingLog, placement: Placement, learner: Learner, folder: Path, make_room: Callable[[], None]
    ) -> None:
        """`folder` is for this object's own files. `make_room` takes the engine's memory away before any training."""
        self._rounds, self._placement, self._learner = rounds, placement, learner
        self._folder, self._make_room = folder, make_room
        self._handovers: dict[int, _Handover] = {}
        self._written: dict[int, SavedWeights] = {}  # the weights that are in `folder`
        self._unsaved: SavedWeights | None = None  # describes the learner's last job, until that is saved
        self._learner_lock = threading.RLock()  # under overlap, the engine's thread may need the learner too
        self._most_kept = 2 if placement.side_by_side else 1  # under overlap, the engine is a round behind

    def train(self, training: Training, on_event: Callable[[Event], None] = _drop_checkpoints) -> Result:
        """Train a new round. Nothing is saved, but its weights are left in memory for the engine."""
        number = training.round
        with self._learner_lock:
            self._forget(number)
            for earlier in [each for each in self._written if each <= number - self._most_kept]:
                if self._rounds.saved(earlier):
                    self._remove_written(earlier)
            if not self._placement.hands_over:
                return self._learn(training, on_event)
            self._free_handovers(keep=self._most_kept - 1)
            as_adapter = takes_adapters(self._placement)
            with ExitStack() as memory:
                file = ADAPTER_FILE if as_adapter else MODEL_FILE
                folder = memory.enter_context(folder_in_memory(self._folder / f"handover-{number}", file))
                result = self._learn(training, on_event, folder)
                weights = ForEngine(folder, result.probe)
                if as_adapter:
                    weights = ForEngine(self._rounds.base(), result.probe, folder)
                self._handovers[number] = _Handover(weights, memory.pop_all())
            return result

    def for_engine(self, number: int) -> ForEngine:
        """A round's weights for the engine: from memory if they are still there, and else from disk."""
        if handover := self._handovers.get(number):
            return handover.weights
        saved = self.on_disk(number)
        if number and takes_adapters(self._placement):
            return ForEngine(self._rounds.base(), saved.probe, saved.find(ADAPTER))
        model, engine = self.model(number), self._placement.config.engine
        return ForEngine(self._rounds.shared(model) if engine.urls and not engine.weights_dir else model, saved.probe)

    def model(self, number: int) -> Path:
        """A folder that Transformers loads. An adapter is merged into its base model only here."""
        saved = self.on_disk(number)
        if model := saved.find(MODEL):
            return model
        adapter = saved.find(ADAPTER)
        assert adapter and saved.layout
        merged = self._folder / "merged" / str(number)
        if not merged.exists():
            shutil.rmtree(merged.parent, ignore_errors=True)
            merge_adapter(self._rounds.base(), adapter, saved.layout["precision"], merged)
        return merged

    def on_disk(self, number: int) -> SavedWeights:
        """A round's weights as files. If they are in none yet, they are written to this object's folder."""
        if saved := self._find(number):
            return saved
        with self._learner_lock:
            return self._find(number) or self._write(number)

    def copy_to(self, number: int, folder: Path) -> SavedWeights:
        """Put the files of weights that are not stored yet into a folder. Returns what is known about them.

        They are linked and not moved, since an engine may be reading them, and storing them may have to be tried again.
        """
        with self._learner_lock:
            saved = self.on_disk(number)
            shutil.copytree(self._folder / f"saved-{number}", folder, copy_function=link_or_copy, dirs_exist_ok=True)
        return saved

    def close(self) -> None:
        self._learner.close()
        self._free_handovers(keep=0)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _find(self, number: int) -> SavedWeights | None:
        return self._rounds.saved(number) or self._written.get(number)

    def _learn(self, training: Training, on_event: Callable[[Event], None], handover: Path | None = None) -> Result:
        """Have the learner make a round's updates, after which it holds that round's weights."""
        placement = self._placement.with_config(training.config)
        work = self._folder / f"round-{training.round}"
        job = replace(round_job(placement, training, self._rounds.base(), work), handover=handover)
        layout = launch.state_layout(job.trainer)
        if training.layout and training.layout != layout:
            self._rounds.note_difference(f"round {training.round} was trained with {training.layout}, not {layout}")

        def for_new_ranks() -> Job:
            loading = starting_from(job, self.on_disk(training.start))
            if job.trainer.hostfile:
                reference = loading.reference and self._rounds.shared(loading.reference)
                loading = replace(loading, model=self._rounds.shared(loading.model), reference=reference)
            return replace(loading, checkpoint=self._rounds.checkpoint(job, training.round))

        if not self._placement.side_by_side:
            self._make_room()
        self._learner.learn(job, on_event, follows=training.start, for_new_ranks=for_new_ranks)
        result = self._learner.measure()
        self._learner.holds = training.round
        self._unsaved = SavedWeights(lambda _: None, result.probe, layout, job.train.objective)
        for earlier in set(self._folder.glob("round-*")) - {work}:
            shutil.rmtree(earlier)
        return result

    def _bring_learner_to(self, number: int) -> None:
        """Make the learner hold a round's weights, by training again whatever rounds have been lost."""
        lost: list[Training] = []
        while not (self._learner.is_holding(number) or self._find(number)):
            lost.insert(0, self._rounds.training(number))
            number = lost[0].start
        for training in lost:
            log.info("Round %d is not saved, and is trained again from its examples", training.round)
            probe = self._learn(training, _drop_checkpoints).probe
            if training is lost[-1] and training.probe and probe and not training.probe.agrees_with(probe):
                self._rounds.note_difference(f"round {training.round} has given other weights than it first did")

    def _write(self, number: int) -> SavedWeights:
        """Save a round's weights and optimizer state in this object's folder."""
        if not self._unsaved:  # the ranks can save a job only once, so a failed save takes new ones
            self._learner.close()
        self._bring_learner_to(number)
        unsaved, self._unsaved = self._unsaved, None
        self._learner.save()
        if self._placement.trainer_must_end:
            self._learner.close()
        for old in list(self._written)[: len(self._written) + 1 - self._most_kept]:
            self._remove_written(old)
        folder = (self._folder / f"round-{number}" / "output").rename(self._folder / f"saved-{number}")

        def find(part: str) -> Path | None:
            return folder / part if (folder / part).exists() else None

        assert unsaved
        self._written[number] = replace(unsaved, find=find)
        return self._written[number]

    def _forget(self, number: int) -> None:
        """Drop what an earlier attempt at a round has left. On a GPU, the next may give other weights."""
        self._remove_written(number)
        if handover := self._handovers.pop(number, None):
            handover.memory.close()

    def _remove_written(self, number: int) -> None:
        if self._written.pop(number, None):
            shutil.rmtree(self._folder / f"saved-{number}")

    def _free_handovers(self, keep: int) -> None:
        """Free the memory of all but the latest `keep`."""
        while len(self._handovers) > keep:
            self._handovers.pop(min(self._handovers)).memory.close()
