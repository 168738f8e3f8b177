"""What a run has found: its problems, trees, scores and models, and which round is the best."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from infra import models
from infra.runs.ledger import Ledger
from infra.runs.manifest import HEADER, HEADER_COPY, SAVE, Manifest, evaluation_stage
from infra.store.files import StoredFile
from infra.trainer.job import MODEL
from mcts_core.errors import UserError
from mcts_core.evaluation.promotion import ranking
from mcts_core.evaluation.summary import Prediction, change_between
from mcts_core.learning.scale import Scale
from mcts_core.problems.splits import GUARD, TEST, TRAIN, VALIDATION
from mcts_core.problems.types import Problem
from mcts_core.search.tree import Tree
from mcts_core.text.prompts import Prompter

PIN, PUBLISHED = "champion.json", "published.json"
_MAKE_REWARDS = ("grading.", "environment.")  # how the keys of such settings begin


class RunRecord(Ledger):
    """A stored run, for reading. It runs none of the run's code."""

    @property
    def sets(self) -> dict[str, int]:
        """The size of each frozen set of problems."""
        return dict(self.summary(0, "prepare").get("sets", {}))

    @property
    def current_sets(self) -> dict[str, int]:
        """The same, with the training set as the latest intake has left it."""
        intakes = [manifest for manifest in self.manifests.values() if manifest.stage == "intake"]
        return self.sets | (intakes[-1].summary["sets"] if intakes else {})

    @property
    def test_sets(self) -> list[str]:
        return [name for name in self.sets if name.startswith(TEST)]

    def problems(self, name: str) -> Iterator[Problem]:
        """The problems of one frozen set, such as `train`."""
        return self.read(Problem, self.require(0, "prepare"), f"data/{name}.jsonl")

    def held_out(self) -> list[Problem]:
        """All validation, test and guard problems."""
        return [problem for name in self.sets if name != TRAIN for problem in self.problems(name)]

    def trees(self, number: int) -> Iterator[Tree]:
        return self.read(Tree, self.require(number, "search"), "trees.jsonl")

    def predictions(self, number: int, stage: str) -> list[Prediction]:
        return list(self.read(Prediction, self.require(number, stage), "predictions.jsonl"))

    def evaluations(self, number: int) -> dict[str, Manifest]:
        """A round's evaluations, by the set's name for greedy decoding and else by `SET/MODE`.

        Of two that differ only in their settings, the later one is given.
        """
        found = sorted(
            (m for m in self.manifests.values() if m.round == number and m.is_evaluation), key=lambda m: m.time
        )
        return {f"{m.details['set']}/{m.details['mode']}".removesuffix("/greedy"): m for m in found}

    @property
    def rounds(self) -> list[int]:
        """The rounds that have been trained. Round 0 is the model before any search."""
        return [manifest.round for manifest in self.manifests.values() if manifest.stage == "train"]

    def validation_summaries(self) -> dict[int, dict[str, Any]]:
        found = {number: self.get(number, evaluation_stage(VALIDATION)) for number in self.rounds}
        return {number: manifest.summary for number, manifest in found.items() if manifest}

    def validation_scores(self) -> dict[int, float]:
        """The validation score of each round that has one. Rounds are ranked by these."""
        return ranking(self.validation_summaries(), self._gain)

    @functools.cached_property
    def _gains(self) -> dict[tuple[str, ...], float]:
        return {}

    def _gain(self, before: int, after: int) -> float:
        """The mean change on validation from one round to another. It is cached, since it reads all predictions."""
        stage = evaluation_stage(VALIDATION)
        if (key := tuple(self.require(number, stage).folder for number in (before, after))) not in self._gains:
            self._gains[key] = change_between(self.predictions(before, stage), self.predictions(after, stage)).mean
        return self._gains[key]

    def reward_range(self, number: int, settings: Mapping[str, Any] | None = None) -> list[float]:
        """The lowest and highest rewards that the searches up to a round have met, under that round's grader.

        Only rewards that no threshold makes right or wrong count. `settings` are those of the round's search, if it is
        not yet committed.
        """

        def grader(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in settings.items() if key.startswith(_MAKE_REWARDS)}

        own = grader(settings or self.require(number, "search").settings)
        searches = (m for m in self.manifests.values() if m.stage == "search" and m.round <= number)
        alike = (m.summary for m in searches if "highest_reward" in m.summary and grader(m.settings) == own)
        return [summary[end] for summary in alike for end in ("lowest_reward", "highest_reward")]

    def task_scales(self, number: int) -> dict[str, Scale]:
        """The range of each task's rewards in the searches up to a round. It is empty if the run has only one task."""
        rewards = defaultdict[str, list[float]](list)
        for manifest in self.manifests.values():
            if manifest.stage == "search" and manifest.round <= number:
                for task, ends in manifest.details.get("ranges", {}).items():
                    rewards[task] += ends
        return {task: Scale.of(found) for task, found in rewards.items()}

    def may_be_best(self, number: int) -> bool:
        """Whether a round has passed the guard set, if the run has one. Round 0 sets the standard."""
        if number == 0 or GUARD not in self.summary(0, "prepare").get("sets", ()):
            return True
        if self.trained_by(number).details.get("reward"):  # a reward model answers nothing
            return True
        guarded = self.get(number, evaluation_stage(GUARD))
        return guarded is not None and "worse_than" not in guarded.summary

    def _pin(self) -> dict[str, Any]:
        """The note that makes a round the champion by hand. It is empty if there is none, or the round was redone."""
        with suppress(FileNotFoundError):
            pin = json.loads(self.store.read(PIN))
            trained = self.get(pin["round"], "train")
            return dict(pin) if trained and trained.folder == pin["folder"] else {}
        return {}

    def pinned(self) -> int | None:
        """The round that a user has made the champion by hand."""
        return self._pin().get("round")

    def pinned_at(self) -> float:
        """When they did, or 0."""
        return float(self._pin().get("time", 0))

    def published(self) -> int | None:
        """The round that MLflow last had as the champion."""
        with suppress(FileNotFoundError):
            number = int(json.loads(self.store.read(PUBLISHED))["round"])
            return number if self.get(number, "train") else None
        return None

    def champion(self) -> int | None:
        """The round to deploy: the pinned one, or else the best."""
        pinned = self.pinned()
        return self.best() if pinned is None else pinned

    def best(self, up_to: int | None = None) -> int | None:
        """Of the rounds that may be, the earliest with the highest validation score. If none has one, the latest."""
        rounds = [number for number in self.rounds if (up_to is None or number <= up_to) and self.may_be_best(number)]
        scores = {number: score for number, score in self.validation_scores().items() if number in rounds}
        if any(self.require(number, "train").details.get("reward") for number in rounds):
            scores = {n: held["mean"] for n in rounds if (held := self.summary(n, "train").get("held_out"))}
        return max(scores, key=scores.__getitem__) if scores else max(rounds, default=None)

    def trained_by(self, number: int) -> Manifest:
        """The stage that made a round's weights: an earlier one, if the round had nothing to train on."""
        trained = self.require(number, "train")
        while trained.round and not trained.files:
            trained = self.require(trained.details["start"], "train")
        return trained if trained.files else self.require(0, "prepare")

    def saved_by(self, number: int) -> Manifest | None:
        """The stage whose files hold a round's weights, or None if they are not stored.

        That is a save. Round 0, and the rounds of format 1, have them in the stage that made them.
        """
        made = self.trained_by(number)
        if made.round == 0 or (made.has(MODEL) and not self.get(made.round, "retired")):
            return made
        return self.get(made.round, SAVE)

    def has_weights(self, number: int) -> bool:
        return self.saved_by(number) is not None

    @property
    def stored_rounds(self) -> list[int]:
        """The rounds that made weights which are stored."""
        return [
            number for number in self.rounds if self.trained_by(number).round == number and self.has_weights(number)
        ]

    def stored_files(self, manifest: Manifest) -> dict[str, StoredFile]:
        """A stage's files, less the weights that `flow.keep_models` has removed from a round of format 1."""
        retired = manifest.stage == "train" and self.get(manifest.round, "retired")
        return {name: file for name, file in manifest.files.items() if not (retired and "/" in name)}

    def model_address(self, number: int, part: str = MODEL) -> str | None:
        """Where a round's whole model is stored, or with `part=ADAPTER` its adapter. None if it is not."""
        manifest = self.saved_by(number)
        if manifest and part == MODEL and "model" in manifest.details:
            return manifest.details["model"]
        return f"{self.address}/{manifest.folder}/{part}" if manifest and manifest.has(part) else None

    def model(self, number: int) -> Path:
        """A local folder with a round's stored model. `resolving.model_of` can make one that is not stored."""
        manifest = self.saved_by(number)
        if not (manifest and self.model_address(number)):
            raise UserError(f"{self.address} has not stored the whole model of round {number}")
        return self.starting_model() if manifest.stage == "prepare" else self.fetch(manifest, MODEL)

    def prompter(self) -> Prompter:
        return models.load_prompter(self.starting_model(), self.config.prompt)

    def starting_model(self) -> Path:
        """A local folder with the model that the run was given, from before any warm start."""
        prepared = self.require(0, "prepare")
        if name := prepared.details.get("model"):
            folder = models.find_model(name, prepared.details.get("revision"))
            if (weights := prepared.details.get("weights")) and weights != models.weights_fingerprint(folder):
                raise UserError(f"the model in {folder} has changed since {self.address} began; restore it")
            return folder
        return self.fetch(prepared, "model")


def find_run(address: str) -> tuple[RunRecord, int | None] | None:
    """The run and round that `RUN` or `RUN@ROUND` names, or None if it names no run."""
    place, number = split_round(address)
    if place.startswith("s3://"):
        record = RunRecord(place)
        return (record.require_whole(), number) if record.header else None
    is_run = any(Path(place, name).expanduser().is_file() for name in (HEADER, HEADER_COPY))
    return (RunRecord(place).require_whole(), number) if is_run else None


def split_round(address: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(.*)@([0-9]{1,9})", address)
    return (found[1], int(found[2])) if found else (address, None)


def open_round(address: str) -> tuple[RunRecord, int]:
    """A run's given round, or its best."""
    if not (found := find_run(address)):
        raise UserError(f"there is no run in {address}")
    record, number = found
    number = record.best() if number is None else number
    if number is None or number not in record.rounds:
        raise UserError(f"{record.address} has no round {number or 0}; it has {record.rounds or 'none yet'}")
    return record, number
