"""Which settings each stage's result depends on, and refusing to mix results of different settings."""

from typing import Any

from infra.runs.plugins import edited
from infra.runs.record import Manifest, RunRecord
from infra.store.sealed import REMEDY
from mcts_core.config import TINY_MODEL, Config, flatten
from mcts_core.config.history import ADDED_SETTINGS
from mcts_core.errors import UserError

# A fork keeps its earlier rounds, so what only those read, or what their weights are tied to, cannot change.
FIXED_IN_A_FORK = ("model", "data.", "prompt.", "tiny.", "warm_start.", "train.lora.")
_GRADING = [
    *(f"grading.{name}" for name in ("seconds", "function", "options", "threshold", "lowest_reward")),
    *(f"grading.sandbox.{n}" for n in ("seconds", "memory_mb", "output_kb")),
]


def _dependencies(config: Config, number: int, stage: str) -> list[str]:
    if stage == "prepare":
        return ["model", "data", "prompt", *(["tiny", "seed"] if config.model == TINY_MODEL else [])]
    if stage == "search":
        return ["seed", "search", "train.promotion", *_GRADING]
    if stage == "pairs":
        drawn = ["search.problems", "search.balance_origins"] if not config.train.data else []
        view = (
            ["pairs", "train.held_out"]
            if config.train.definition.on_pairs
            else ["train.group", "train.sft_source", "train.contrast"]
        )
        return ["seed", "train.objective", "train.data", "train.ptx_data", "train.tokens", *drawn, *view]
    if stage == "train" and number:
        return ["seed", "train"]
    if stage == "train":
        optimizer = ["train.adam_betas", "train.weight_decay", "train.max_grad_norm"]
        graded = _GRADING if config.warm_start.stop_accuracy is not None else []
        return ["seed", "warm_start", *optimizer, *graded] if config.warm_start.problems else ["warm_start.problems"]
    if stage.endswith("-greedy"):
        return _GRADING
    return []


def select(config: Config, prefixes: list[str]) -> dict[str, Any]:
    flat = flatten(config.model_dump(mode="json"))
    return {key: value for key, value in flat.items() if any(f"{key}.".startswith(f"{name}.") for name in prefixes)}


def stage_settings(config: Config, number: int, stage: str) -> dict[str, Any]:
    return select(config, _dependencies(config, number, stage))


def evaluation_settings(config: Config, mode: str, judged: bool) -> dict[str, Any]:
    sampling = {"greedy": [], "search": ["seed", "search"]}.get(mode, ["seed", "eval.samples", "eval.temperature"])
    return select(config, [*_GRADING, *sampling, *(["eval.judge"] if judged else [])])


def changed_settings(manifest: Manifest, config: Config) -> dict[str, str]:
    """Other evaluation modes than greedy are stored under their settings, side by side, and so never conflict."""
    prefixes = _dependencies(config, manifest.round, manifest.stage)
    if not prefixes:
        return {}
    judged = ["eval.judge"] if "eval.judge.kind" in manifest.settings else []
    unrecorded = {key: ADDED_SETTINGS[key] for key in select(config, prefixes + judged) if key in ADDED_SETTINGS}
    before, now = unrecorded | manifest.settings, flatten(config.model_dump(mode="json"))
    differing = (key for key, value in before.items() if now.get(key, value) != value)
    return {key: f"{key} (was {before[key]}, now {now[key]})" for key in differing}


def differences(manifest: Manifest, config: Config) -> dict[str, str]:
    """Why this config would not give that stage's result: settings, and plug-ins that have been edited."""
    matters = _dependencies(config, manifest.round, manifest.stage)
    return edited(manifest.settings) | changed_settings(manifest, config) if matters else {}


def refuse_changes(record: RunRecord, config: Config) -> None:
    """Raise `UserError` if continuing under `config` would not give the results that are stored."""
    changed: dict[str, str] = {}
    origin, first = record.header.get("fork"), None
    for manifest in record.manifests.values():
        found = differences(manifest, config)
        if origin and manifest.round < origin["round"]:
            found = {key: text for key, text in found.items() if key.startswith(FIXED_IN_A_FORK)}
        changed, first = changed | found, manifest.round if found and first is None else first
        for name, expected in manifest.inputs.items():
            if name not in record.manifests or record.manifests[name].fingerprint != expected:
                raise UserError(
                    f"{manifest.name} in {record.address} was made from {name}, which is gone or has changed. {REMEDY}"
                )
    if changed:
        raise UserError(
            f"{record.address} holds finished results that depend on {', '.join(changed.values())}. Restore the old "
            f"value, or go on with the new one in a fork: mcts-dpo fork {record.address}@{first} --out NEW key=value"
        )
