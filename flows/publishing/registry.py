"""MLflow's model registry: each round that is saved is a version, and the alias `champion` marks the one to deploy."""

import json
import logging
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infra.runs.record import PUBLISHED, RunRecord
from infra.runs.resolving import model_of
from infra.runs.views.compare import lead_on_validation
from infra.serving.folder import WEIGHTS, write_model_folder
from infra.tracking.client import CHAMPION, Tracker
from infra.trainer.job import ADAPTER
from mcts_core.errors import MctsDpoError

log = logging.getLogger("mcts_dpo")


def model_name(run: RunRecord, identity: str) -> str:
    return run.config.tracking.model_name or re.sub(r"[^\w.-]", "-", f"{run.name}-{identity[:6]}")


def stored_address(run: RunRecord, number: int) -> str | None:
    """Where a round's model or adapter is stored, or None if neither is."""
    return run.model_address(number) or run.model_address(number, ADAPTER)


class Registry:
    """One run's versions of a registered model. Other runs may have versions under the same name."""

    def __init__(self, run: RunRecord, tracker: Tracker, name: str, children: Mapping[int, Any]) -> None:
        """`children` are the MLflow runs of the trained rounds."""
        self.run, self.tracker, self.name, self.children = run, tracker, name, children

    def update(self) -> None:
        """Make each stored round a version, and move the alias to the run's champion if that should have it."""
        champion = self.run.champion()
        if champion is None:
            return
        versions = self._register_rounds()
        if champion in versions and self._should_lead(champion):
            self.tracker.client.set_registered_model_alias(self.name, CHAMPION, versions[champion].version)
            if self.run.published() != champion:
                self.run.store.write(PUBLISHED, json.dumps({"round": champion}).encode())

    def _register_rounds(self) -> dict[int, Any]:
        """The version of each stored round. It reads its weights from the store, unless they have been uploaded."""
        run, tracker = self.run, self.tracker
        addresses = {number: stored_address(run, number) for number in run.rounds}
        keys = {number: (self.children[number].info.run_id, at) for number, at in addresses.items() if at}
        removed = {self.children[number].info.run_id for number in addresses.keys() - keys.keys()}
        versions = tracker.versions(self.name)
        for key, found in list(versions.items()):  # of rounds that were redone, or from before versions could be loaded
            is_stale = not (key in keys.values() or key[0] in removed) or "loads" not in found.tags
            if is_stale and self._is_ours(found):
                tracker.client.delete_model_version(self.name, versions.pop(key).version)
        for number, key in keys.items():
            if key not in versions:
                with tempfile.TemporaryDirectory() as folder:
                    write_model_folder(run, number, Path(folder))
                    tracker.log_folder(self.children[number], Path(folder), "model")
                tags = {"address": key[1], "run": run.address, "round": str(number)}
                versions[key] = tracker.register(self.name, self.children[number], tags)
        return {number: versions[key] for number, key in keys.items()}

    def _is_ours(self, version: Any) -> bool:
        """Whether this run registered a version. Under a name of its own, it registered them all."""
        return not self.run.config.tracking.model_name or version.tags.get("run") == self.run.address

    def _should_lead(self, number: int) -> bool:
        """Whether a round takes the alias. From another run, it does so if it is pinned later or does better."""
        holder = self.tracker.champion(self.name)
        if holder is None or self._is_ours(holder):
            return True
        try:
            other = RunRecord.existing(holder.tags["run"])
            if self.run.pinned_at() or other.pinned_at():
                return self.run.pinned_at() > other.pinned_at()
            return lead_on_validation((other, int(holder.tags["round"])), (self.run, number)) > 0
        except (MctsDpoError, KeyError) as error:
            if not self.run.pinned_at():
                log.warning(
                    "%s@%s stays with version %s, which cannot be compared with this run (%s). To move it: "
                    "mcts-dpo champion %s@%d",
                    *(self.name, CHAMPION, holder.version, error, self.run.address, number),
                )
            return bool(self.run.pinned_at())

    def upload_champion(self) -> None:
        """Copy the champion's weights to MLflow, so that they load on any machine, and remove a former champion's."""
        run, tracker, champion = self.run, self.tracker, self.run.champion()
        if champion is None or not run.has_weights(champion):
            return
        if self.children[champion].data.tags.get("weights") != "uploaded":
            tracker.log_folder(self.children[champion], model_of(run, champion, trust=True), f"model/{WEIGHTS}")
            tracker.set_tag(self.children[champion], "weights", "uploaded")
        for number, child in self.children.items():
            if number != champion and child.data.tags.get("weights") == "uploaded":
                tracker.set_tag(child, "weights", "in the store")
                tracker.remove_folder(child, f"model/{WEIGHTS}")
