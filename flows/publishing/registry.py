"""MLflow's model registry: each round that is saved is a version, and the alias `champion` marks the best."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infra.runs.record import RunRecord
from infra.runs.resolving import model_of
from infra.serving.folder import WEIGHTS, write_model_folder
from infra.tracking.client import CHAMPION, Tracker
from infra.trainer.job import ADAPTER


def model_name(run: RunRecord, identity: str) -> str:
    return re.sub(r"[^\w.-]", "-", f"{run.name}-{identity[:6]}")


def stored_address(run: RunRecord, number: int) -> str | None:
    """Where a round's model or adapter is stored, or None if neither is."""
    return run.model_address(number) or run.model_address(number, ADAPTER)


def register_rounds(run: RunRecord, tracker: Tracker, name: str, children: Mapping[int, Any]) -> None:
    """Make each stored round a version, and the best one the champion. `children` are the rounds' MLflow runs.

    A version reads its weights from the store, unless they have been uploaded.
    """
    best = run.best()
    if best is None:
        return
    addresses = {number: stored_address(run, number) for number in run.rounds}
    keys = {number: (children[number].info.run_id, address) for number, address in addresses.items() if address}
    removed = {children[number].info.run_id for number in addresses.keys() - keys.keys()}
    versions = tracker.versions(name)
    for key, found in list(versions.items()):  # of rounds that were redone, or from before versions could be loaded
        if not (key in keys.values() or key[0] in removed) or "loads" not in found.tags:
            tracker.client.delete_model_version(name, versions.pop(key).version)
    for number, key in keys.items():
        if key not in versions:
            with tempfile.TemporaryDirectory() as folder:
                write_model_folder(run, number, Path(folder))
                tracker.log_folder(children[number], Path(folder), "model")
            versions[key] = tracker.register(name, children[number], key[1])
    if best in keys:
        tracker.client.set_registered_model_alias(name, CHAMPION, versions[keys[best]].version)


def upload_champion(run: RunRecord, tracker: Tracker, children: Mapping[int, Any]) -> None:
    """Copy the best round's weights to MLflow, so that they load on any machine, and remove a former champion's."""
    best = run.best()
    if best is None or not run.has_weights(best):
        return
    if children[best].data.tags.get("weights") != "uploaded":
        tracker.log_folder(children[best], model_of(run, best, trust=True), f"model/{WEIGHTS}")
        tracker.set_tag(children[best], "weights", "uploaded")
    for number, child in children.items():
        if number != best and child.data.tags.get("weights") == "uploaded":
            tracker.set_tag(child, "weights", "in the store")
            tracker.remove_folder(child, f"model/{WEIGHTS}")
