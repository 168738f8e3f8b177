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
    return changes(manifest.settings) or changes({key: assumed[key] for key in sorted(unrecorded)})


def differences(record: RunRecord, manifest: Manifest, config: Config) -> dict[str, str]:
    """Why this config would not give that stage's result: settings, and plug-ins that have been edited."""
    return edited(manifest.settings) | _replaced_teacher(manifest) | changed_settings(record, manifest, config)


def _replaced_teacher(manifest: Manifest) -> dict[str, str]:
    """Say so if a stage's teacher now has other weights. Only one on this machine's disk is checked here."""
    teacher, before = manifest.settings.get("train.teacher"), manifest.details.get("teacher")
    if not (teacher and before and Path(split_round(teacher)[0]).expanduser().is_dir()):
        return {}
    is_same = models.weights_fingerprint(resolve_model(teacher)) == before
    return {} if is_same else {"train.teacher": f"train.teacher (the weights of {teacher} have changed)"}


def refuse_changes(record: RunRecord, config: Config, matters: Callable[[Manifest], bool] = lambda _: True) -> None:
    """Raise `UserError` if continuing under `config` would not give the results that are stored."""
    changed: dict[str, str] = {}
    origin, rounds = record.header.get("fork"), []
    for manifest in filter(matters, record.manifests.values()):
        found = {} if manifest.stands_aside else differences(record, manifest, config)
        # A fork's earlier rounds keep their settings. Their scores do not, since they compete with the later ones.
        is_score = manifest.is_evaluation and "circumstances" in manifest.details
        if origin and manifest.round < origin["round"] and not is_score:
            found = {key: text for key, text in found.items() if is_for_good(key)}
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
            f"mcts-dpo fork {record.address}@{rounds[0]} --out NEW key=value"
        )
