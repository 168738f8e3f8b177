"""MLflow's model registry: each round is a version, and the alias `champion` marks the best."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infra.runs.record import RunRecord
from infra.serving.folder import WEIGHTS, write_model_folder
from infra.tracking.client import CHAMPION, Tracker


def model_name(run: RunRecord, identity: str) -> str:
    return re.sub(r"[^\w.-]", "-", f"{run.name}-{identity[:6]}")


def register_rounds(run: RunRecord, tracker: Tracker, name: str, children: Mapping[int, Any]) -> None:
    """A version reads its weights from the store, unless they have been uploaded."""
    if (best := run.best()) is None:
        return
    keys = {n: (children[n].info.run_id, run.model_address(n)) for n in run.rounds}
    versions = tracker.versions(name)
    for key, found in list(versions.items()):  # of rounds that were redone, or from before versions could be loaded
        if key not in keys.values() or "loads" not in found.tags:
            tracker.client.delete_model_version(name, versions.pop(key).version)
    for number, key in keys.items():
        if key not in versions:
            with tempfile.TemporaryDirectory() as folder:
                write_model_folder(run, number, Path(folder))
                tracker.log_folder(children[number], Path(folder), "model")
            versions[key] = tracker.register(name, children[number], key[1])
    tracker.client.set_registered_model_alias(name, CHAMPION, versions[keys[best]].version)


def upload_champion(run: RunRecord, tracker: Tracker, children: Mapping[int, Any]) -> None:
    """So that it loads on any machine. Those of a former champion are removed."""
    if (best := run.best()) is None:
        return
    if children[best].data.tags.get("weights") != "uploaded":
        tracker.log_folder(children[best], run.model(best), f"model/{WEIGHTS}")
        tracker.set_tag(children[best], "weights", "uploaded")
    for number, child in children.items():
        if number != best and child.data.tags.get("weights") == "uploaded":
            tracker.set_tag(child, "weights", "in the store")
            tracker.remove_folder(child, f"model/{WEIGHTS}")
