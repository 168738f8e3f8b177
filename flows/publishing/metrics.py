"""A stage's figures as plain numbers, under the names that they are published with."""

from collections.abc import Mapping
from typing import Any

from infra.runs.manifest import Manifest
from infra.runs.record import RunRecord
from infra.runs.views.pace import pace
from infra.tracking.client import metric_name


def flattened(summary: Mapping[str, Any], *path: str) -> dict[str, float]:
    """The numbers in nested figures, each under its path with slashes."""
    figures: dict[str, float] = {}
    for name, value in summary.items():
        if isinstance(value, dict):
            figures |= flattened(value, *path, name)
        elif isinstance(value, int | float):
            figures[metric_name(*path, name)] = value
    return figures


def prefix_of(manifest: Manifest) -> str:
    """How the names of a stage's figures begin: with its own name, or for an evaluation, that of its set."""
    if not manifest.is_evaluation:
        return manifest.stage
    return f"{manifest.details['set']}/{manifest.details['mode']}".removesuffix("/greedy")


def metrics_of(record: RunRecord, manifest: Manifest) -> dict[str, float]:
    prefix = prefix_of(manifest)
    figures = flattened(manifest.summary, *prefix.split("/")) | {f"seconds/{prefix}": manifest.seconds}
    return figures | (flattened(pace(record, manifest.round), "round") if manifest.stage == "train" else {})
