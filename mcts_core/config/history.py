"""Settings and defaults that are newer than some stored runs, and what those runs are taken to have used."""

from collections.abc import Mapping
from typing import Any

NO_OPTIONS: dict[str, Any] = {}
# Each setting added since the first release, with the value that gives the behaviour from before it existed.
ADDED_SETTINGS: dict[str, Any] = {
    "engine.cpu_precision": "float32",
    "trainer.cpu_precision": "float32",
    "prompt.template_arguments": {},
    "search.strategy": "puct",
    "search.tokens": None,
    "search.revisit_share": 0.0,
    "search.leaves": 4,
    "search.until_right": False,
    "search.alternatives": 3,
    "search.fork": "likeliest",
    **dict.fromkeys(("search.options", "search.judge.options", "eval.judge.options", "pairs.options"), NO_OPTIONS),
    **dict.fromkeys(("train.options", "grading.options"), NO_OPTIONS),
    "tracking.upload_champion": True,  # it changes no result
    "pairs.rule": "ranked",
    "grading.threshold": 1.0,
    "grading.lowest_reward": 0.0,
    "train.contrast": "none",
    "train.contrast_weight": 0.05,
    "train.updates": None,
    "train.tokens": None,
    "warm_start.stop_accuracy": None,
    "warm_start.check_every": 25,
    "warm_start.average_updates": 1,
    "prompt.date": "2026-01-01",
    "train.movement": [0.002, 0.2],
    "train.by_reward": False,
    "train.teacher": None,
    "grading.weights": [],
    **dict.fromkeys(("grading.judge.endpoint", "grading.judge.model", "grading.judge.rubric")),
    "grading.judge.options": {"temperature": 0},
    "grading.calls": 64,
    "grading.retries": 12,
    "grading.retry_seconds": 1.0,
    "train.ratio_clip_extra": 0.0,
    "train.average_over": "answers",
    "environment.tools": [],
    "environment.factory": None,
    "environment.agent": None,
    "environment.mcp": [],
    "environment.branching": None,
    "environment.max_turns": 8,
    "environment.seconds": 30.0,
    "environment.result_chars": 4000,
    "environment.episodes": 256,
    "engine.servers": None,  # these two change no result
    "engine.keep_seconds": 3600.0,
    "data.task_columns": None,
    "prompt.call_form": "json",
    "grading.completions": None,
    "grading.cut_off": "lowest",
    "grading.processes": 1,
    "search.long_answer": None,
    "search.repair_temperature": 0.0,
    "search.restart_temperature": 0.6,
    "train.average_rounds": 1,
    "flow.save_minutes": 0.0,
    "data.guard": [],
    "tracking.model_name": None,
    "tracking.on_round": None,
}
# Settings that stored runs hold, and that nothing reads any longer.
REMOVED_SETTINGS = ("search.min_promise",)
# A run records the defaults that it began with. These are the ones that have changed since runs that did not.
FORMER_DEFAULTS: dict[str, Any] = {
    "search.strategy": "puct",
    "search.judge.kind": "self",
    "search.leaves": 4,
    "train.warmup_updates": 0,
    "pairs.forks": "path",
    "pairs.filter": "solved",
    "train.objective": "cdpo",
    "train.promotion": "latest",
    "train.batch_size": 64,
    "train.learning_rate": 1e-6,
    "train.schedule": "cosine",
    "train.kl_weight": 0.02,
    "train.group.reward_floor": 0.0,
    "grading.seconds": 5.0,
    "grading.threshold": 1.0,
    "engine.batch_mb": 2048,
    "engine.cache_mb": 2048,
    "trainer.row_tokens": 1024,
    "engine.problems_in_flight": 128,
    "engine.max_requests": 128,
    "trainer.gradient_checkpointing": False,
    "warm_start.epochs": 1,
    "flow.keep_models": None,
}


def fill_in(values: Mapping[str, Any], implied: Mapping[str, Any]) -> dict[str, Any]:
    """Nested `values`, with each dotted key of `implied` that they do not set themselves."""
    filled = dict(values)
    for key, value in implied.items():
        name, dot, rest = key.partition(".")
        if not dot:
            filled.setdefault(name, value)
        elif isinstance(filled.setdefault(name, {}), Mapping):
            filled[name] = fill_in(filled[name], {rest: value})
    return filled


def without_removed(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested or dotted `values`, less the settings that no longer exist."""
    return {
        name: without_removed(value, f"{prefix}{name}.") if isinstance(value, Mapping) else value
        for name, value in values.items()
        if prefix + name not in REMOVED_SETTINGS
    }


def as_first_released(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted settings without the added ones that change nothing, so that stored work keeps its fingerprint."""
    return {key: value for key, value in settings.items() if key not in ADDED_SETTINGS or ADDED_SETTINGS[key] != value}


def formerly_read(stage: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings after which a stage's work in progress was filed, before each setting said what it changes."""
    limits = ("seconds", "function", "options", "threshold", "lowest_reward", "sandbox.seconds", "sandbox.memory_mb")
    grading = [f"grading.{name}" for name in (*limits, "sandbox.output_kb")]
    names = {"search": ["seed", "search", "train.promotion", *grading], "train": ["seed", "train"]}.get(stage, grading)
    return {key: value for key, value in settings.items() if any(f"{key}.".startswith(f"{name}.") for name in names)}
