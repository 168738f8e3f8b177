"""A stored run as a `TrainingLog`: how each of its rounds was trained, and which weights it has saved."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from infra import models
from infra.machine.devices import gpu_count
from infra.runs.manifest import EXAMPLES, HELD_OUT, PTX_EXAMPLES, Manifest
from infra.runs.plugins import KeptPlugins, edited
from infra.runs.record import RunRecord
from infra.trainer.job import MODEL, Job
from infra.trainer.planning import SavedWeights, Training
from mcts_core.config import Config, TrainConfig
from mcts_core.config.history import ADDED_SETTINGS
from mcts_core.config.readers import all_settings, read_by, with_values
from mcts_core.engine import Probe
from mcts_core.errors import UserError
from mcts_core.learning.schedule import SHRINKAGE_AFTER_HARM, next_peak
from mcts_core.plugins.finding import is_address

log = logging.getLogger("mcts_dpo")


class StoredLog:
    """The log of a run that is only being read. It refuses to give weights other than those that a round had."""

    def __init__(
        self, record: RunRecord, config: Config, find_teacher: Callable[[Path, str], Path], trusted: bool
    ) -> None:
        """`find_teacher` takes the student and the teacher's name. A user's objective runs only if `trusted`."""
        self.record, self.config = record, config
        self._find_teacher, self._trusted = find_teacher, trusted

    def base(self) -> Path:
        return self.record.model(0)

    def saved(self, number: int) -> SavedWeights | None:
        """A round's stored weights, or None. A part is fetched only when it is asked for."""
        record = self.record
        if number == 0:
            stored = record.trained_by(0).details.get("probe")
            return SavedWeights(lambda part: self.base() if part == MODEL else None, _probe(stored))
        if not (manifest := record.saved_by(number)):
            return None

        def find(part: str) -> Path | None:
            return record.fetch(manifest, part) if manifest.has(part) else None

        objective = record.require(number, "train").settings.get("train.objective")
        return SavedWeights(find, _probe(manifest.details.get("probe")), manifest.details["layout"], objective)

    def planned(self, number: int, start: int, config: Config) -> Training:
        """The training of a round whose examples are stored, on top of the round `start` and under these settings."""
        record, train = self.record, config.train
        pairs = record.require(number, "pairs")
        search = record.require(number, "search").settings if config.searches else {}
        return Training(
            round=number,
            config=config,
            start=record.trained_by(start).round,
            examples=record.fetch(pairs, EXAMPLES),
            first_update=record.require(start, "train").details.get("next_update", 0),
            peak_rate=self._steered_rate(number, start, train),
            sampling_temperature=search.get("search.temperature"),
            teacher=self._find_teacher(record.starting_model(), train.teacher_model) if train.teacher_model else None,
            ptx_examples=record.fetch(pairs, PTX_EXAMPLES) if pairs.has(PTX_EXAMPLES) else None,
            held_out=record.fetch(pairs, HELD_OUT) if pairs.summary["held_out"] else None,
            plugins=KeptPlugins(record).restore() if self._trusted else {},
        )

    def training(self, number: int) -> Training:
        """How a finished round was trained. Raises `UserError` if its objective or teacher cannot be had as it was."""
        trained = self.record.require(number, "train")
        self._check_objective(trained)
        training = self.planned(number, trained.details["start"], self._config_of(trained))
        if training.teacher and models.weights_fingerprint(training.teacher) != trained.details.get("teacher"):
            raise self._cannot_train_again(number, "the weights of train.teacher have changed since")
        return replace(training, probe=_probe(trained.details.get("probe")), layout=trained.details["layout"])

    def checkpoint(self, job: Job, number: int) -> Path | None:
        return None

    def shared(self, model: Path) -> Path:
        return model

    def note_difference(self, message: str) -> None:
        raise UserError(
            f"the weights are not stored in {self.record.address}, and cannot be made again here: {message}. Use a "
            f"machine and a version like the run's, or one of the stored rounds: {self.record.stored_rounds}"
        )

    def _check_objective(self, trained: Manifest) -> None:
        """Raise `UserError` unless the loss that trained a round may run, and is still the same."""
        objective = trained.settings["train.objective"]
        if not is_address(objective):
            return
        if not self._trusted:
            raise self._cannot_train_again(
                trained.round,
                f"that would run {objective}. If you trust the run, add --trust (in Python, trust=True)",
            )
        KeptPlugins(self.record).restore()
        if change := edited(trained.settings).get("train.objective"):
            raise self._cannot_train_again(trained.round, f"it depends on {change}")

    def _cannot_train_again(self, number: int, cause: str) -> UserError:
        return UserError(
            f"{self.record.address} has stored the weights of rounds {self.record.stored_rounds}. Round {number} "
            f"would have to be trained again from its examples, but {cause}"
        )

    def _config_of(self, trained: Manifest) -> Config:
        """The config with the settings that a finished round had, and its layout as far as this machine allows."""
        pairs, layout = self.record.require(trained.round, "pairs"), trained.details["layout"]
        recorded = pairs.settings | trained.settings | trained.details.get("circumstances", {})
        values = {key: value for key, value in recorded.items() if key in all_settings()}
        values |= {
            "trainer.precision": layout["precision"],
            "trainer.zero": layout["zero"],
            "trainer.offload_optimizer": layout["offload"],
        }
        if layout["ranks"] <= (gpu_count() or os.cpu_count() or 1):
            values["trainer.ranks"] = layout["ranks"]
        config = with_values(self.config, values)
        unrecorded = read_by(config, ["train"]).keys() - recorded.keys()  # settings that are newer than the round
        return with_values(config, {key: ADDED_SETTINGS[key] for key in unrecorded & ADDED_SETTINGS.keys()})

    def _steered_rate(self, number: int, start: int, train: TrainConfig) -> float | None:
        """The peak learning rate for a round that builds on the round `start`, or None if no round has set one yet.

        It follows from how far `start` moved the model, and is lower if a later round has done harm.
        """

        def figures(each: int) -> dict[str, Any]:
            trained = self.record.trained_by(each)
            return trained.summary if trained.settings.get("train.objective") == train.objective else {}

        rates = []
        last, previous = figures(start), figures(number - 1)
        if "movement" in last:
            rates.append(next_peak(last["peak_rate"], last["movement"], train))
        if start < number - 1 and "peak_rate" in previous:
            rates.append(previous["peak_rate"] / SHRINKAGE_AFTER_HARM)
        return min(rates, default=None)


def _probe(stored: dict[str, Any] | None) -> Probe | None:
    return Probe(**stored) if stored else None
