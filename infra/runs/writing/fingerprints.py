"""Whether finished work is what a config would do, and refusing to mix the results of different settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from infra import models
from infra.runs.manifest import STAGES, Manifest
from infra.runs.plugins import edited
from infra.runs.record import RunRecord, split_round
from infra.runs.resolving import resolve_model
from infra.store.sealed import REMEDY
from mcts_core.config import Config, flatten
from mcts_core.config.effects import Work
from mcts_core.config.history import ADDED_SETTINGS
from mcts_core.config.readers import is_for_good, read_by, values_of
from mcts_core.errors import UserError
from mcts_core.seeds import fingerprint

_MODES: dict[str, list[Work]] = {"greedy": [], "search": ["tree"], "sample": ["sample"], "best_of_n": ["sample"]}


def work_of(number: int, stage: str) -> list[Work]:
    """The kinds of work that a stage does, and whose settings it so depends on."""
    if (number, stage) == (0, "train"):
        return ["warm_start"]
    return ["evaluate"] if stage.startswith("eval-") else STAGES.get(stage, [])


def evaluation_settings(config: Config, mode: str, judged: bool) -> dict[str, Any]:
    """The settings that an evaluation depends on, by its mode of decoding and whether a judge takes part."""
    return read_by(config, ["evaluate", *_MODES[mode]]) | (read_by(config, ["judge"]) if judged else {})


def circumstances(config: Config, number: int, stage: str) -> dict[str, Any]:
    """The settings that shape a stage's result and yet may change in the course of a run, such as precision."""
    if stage == "prepare":
        return {"rows are kept for grading.function": bool(config.grading.function)}
    return read_by(config, work_of(number, stage), "rounding")


def same_circumstances(record: RunRecord, manifest: Manifest, config: Config) -> bool:
    """Whether `config` has the circumstances that a finished stage had.

    A stage from before they were recorded is taken to have had those that its run last ran with.
    """
    stored = circumstances(record.config, manifest.round, manifest.stage)
    return manifest.details.get("circumstances", stored) == circumstances(config, manifest.round, manifest.stage)


def changed_settings(record: RunRecord, manifest: Manifest, config: Config) -> dict[str, str]:
    """The settings that a finished stage depends on and that `config` changes, each with a text for the user."""
    now = values_of(config)

    def changes(before: dict[str, Any]) -> dict[str, str]:
        differing = (key for key, value in before.items() if now.get(key, value) != value)
        return {key: f"{key} (was {before[key]}, now {now[key]})" for key in differing}

    # A setting that the stage has not recorded is newer than it, or was not known to matter.
    unrecorded = read_by(config, work_of(manifest.round, manifest.stage)).keys() - manifest.settings.keys()
    assumed = now | flatten(record.header["config"])
    if "practice" not in manifest.summary:  # a practice set records none of these, however new it is
        assumed |= ADDED_SETTINGS
    return changes(manifest.settings) | changes({key: assumed[key] for key in sorted(unrecorded)})


def differences(record: RunRecord, manifest: Manifest, config: Config) -> dict[str, str]:
    """Why this config would not give that stage's result: settings, and plug-ins that have been edited."""
    return _replaced_teacher(manifest) | changed_settings(record, manifest, config) | edited(manifest.settings)


def _replaced_teacher(manifest: Manifest) -> dict[str, str]:
    """Say so if a stage's teacher now has other weights. Only one on this machine's disk is checked here."""
    teacher, before = manifest.settings.get("train.teacher"), manifest.details.get("teacher")
    if not (teacher and before and Path(split_round(teacher)[0]).expanduser().is_dir()):
        return {}
    is_same = models.weights_fingerprint(resolve_model(teacher)) == before
    return {} if is_same else {"train.teacher": f"train.teacher (the weights of {teacher} have changed)"}


def edited_sources(manifest: Manifest) -> dict[str, str]:
    """The edited plug-ins among a stage's sources and their own graders. No later round can take those in."""
    return {key: text for key, text in edited(manifest.settings).items() if key.startswith("data.")}


def refuse_changes(record: RunRecord, config: Config, matters: Callable[[Manifest], bool] = lambda _: True) -> None:
    """Raise `UserError` if the run cannot go on under `config`, or if a stage has lost one that it was made from."""
    changed: dict[str, str] = {}
    rounds, judge = [], _ChangeJudge(record, config)
    for manifest in filter(matters, record.manifests.values()):
        found = {} if manifest.stands_aside else judge.refused(manifest)
        if found:
            changed |= found
            rounds.append(manifest.round)
        for name, expected in manifest.inputs.items():
            if name not in record.manifests or record.manifests[name].fingerprint != expected:
                raise UserError(
                    f"{manifest.name} in {record.address} was made from {name}, which is gone or has changed. {REMEDY}"
                )
    if changed:
        raise UserError(
            f"{record.address} holds finished results that depend on {', '.join(changed.values())}. Restore the old "
            "value, or go on with the new one in a fork: "
            f"mcts-dpo fork {record.address}@{rounds[0]} --out NEW key=value{judge.advice}"
        )


class _ChangeJudge:
    """Decides which of a config's differences from a run's finished stages the run can go on with.

    A trained round keeps its settings, and later rounds may have others. Round 0 and the scores bind every round.
    """

    def __init__(self, record: RunRecord, config: Config) -> None:
        self._record, self._config = record, config
        self._values, self._last_values = values_of(config), flatten(record.header["config"])
        self._has_rounds_left = config.rounds > max(record.rounds, default=0)
        self._differences: dict[str, dict[str, str]] = {}  # most rounds have the same settings
        self.advice = ""
        """What else would let a refused change through."""

    def refused(self, manifest: Manifest) -> dict[str, str]:
        """The differences from this stage that stand in the way, each with a text for the user."""
        alike = fingerprint(bool(manifest.round), manifest.stage, manifest.settings, manifest.details.get("teacher"))
        if alike not in self._differences:
            self._differences[alike] = differences(self._record, manifest, self._config)
        return {key: text for key, text in self._differences[alike].items() if not self._allows(manifest, key)}

    def _allows(self, manifest: Manifest, key: str) -> bool:
        if is_for_good(key) or key in edited_sources(manifest):
            return False
        origin, record = self._record.header.get("fork"), self._record
        # A fork's earlier rounds keep their settings. Their scores do not, since they compete with the later ones.
        is_score = manifest.is_evaluation and "circumstances" in manifest.details
        if origin and manifest.round < origin["round"] and not is_score:
            return True
        if key in manifest.settings and manifest.settings[key] == self._values.get(key):
            return False  # the setting is the same, so its file has been edited
        if key == "data.train":
            # Before the first round, other sources are a correction, and their held-out sets should be drawn anew.
            is_kept = all(source in self._values[key] for source in manifest.settings[key])
            may_change = not self._config.data.frozen and (is_kept or max(record.rounds, default=0) > 0)
        else:
            may_change = manifest.round > 0 and not manifest.is_evaluation
            if may_change and not record.get(manifest.round, "train"):
                self.advice = f". Round {manifest.round} has begun; once it is finished, later ones can have others"
                return False
        if may_change and not self._has_rounds_left and self._last_values.get(key) != self._values.get(key):
            self.advice = ". With more `rounds`, it would hold from the next round on"
            return False
        return may_change
