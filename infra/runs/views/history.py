"""Where a run stands, and what has changed in its course: its settings, and its training problems."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from infra.processes.children import redact
from infra.runs.ledger import Ledger
from infra.runs.record import RunRecord
from infra.store.lease import Lease
from mcts_core.config.readers import all_settings
from mcts_core.config.secrets import without_secrets

ENDING = "ending.json"
CAUSE_CHARS = 1000
Ending = Literal["FINISHED", "FAILED", "KILLED"]  # how a command ended, in MLflow's words


def is_running(run: Ledger) -> bool:
    return Lease(run.store, "leases/run.json", 0).is_held()


def note_ending(record: Ledger, ending: Ending, cause: str = "") -> None:
    """Record how the command that has been advancing the run ended."""
    note = {"taken_at": record.header.get("taken_at"), "ending": ending, "cause": redact(cause)[-CAUSE_CHARS:]}
    record.store.write(ENDING, json.dumps(note).encode())


def state_of(record: RunRecord) -> dict[str, Any]:
    """The run's `state`, with the rounds that are `trained` and `planned`, and the `cause` of a failure.

    The state is running, failed, interrupted, finished, or idle if its last command ended well with rounds to go.
    """
    note: dict[str, Any] = {}
    with suppress(FileNotFoundError, ValueError):
        note = json.loads(record.store.read(ENDING))
    ending = note.get("ending") if note.get("taken_at") == record.header.get("taken_at") else None
    trained, planned = max(record.rounds, default=0), record.header["config"]["rounds"]
    if ending == "FAILED":
        state = "failed"
    elif not ending and is_running(record):
        state = "running"
    elif ending != "KILLED" and record.rounds and trained >= planned:
        state = "finished"
    else:
        state = "idle" if ending == "FINISHED" else "interrupted"
    return {"state": state, "trained": trained, "planned": planned, "cause": note["cause"] if ending else ""}


@dataclass(frozen=True)
class Change:
    """A setting that has had another value since some round."""

    round: int
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key} is {json.dumps(self.after)} (was {json.dumps(self.before)})"


def setting_changes(record: Ledger) -> list[Change]:
    """Each change to a setting that finished stages depend on, in the order of the rounds."""
    latest: dict[str, Any] = {}
    changes = []
    for manifest in sorted(record.manifests.values(), key=lambda each: each.place):
        if manifest.is_evaluation or (manifest.round, manifest.stage) == (0, "train"):
            continue
        for key, value in manifest.settings.items():
            if key in all_settings() and latest.get(key, value) != value:
                changes.append(Change(manifest.round, key, *(without_secrets(v, key) for v in (latest[key], value))))
            latest[key] = value
    return changes


def notes_by_round(record: Ledger) -> dict[int, list[str]]:
    """What changed with each round in which anything did, in words."""
    notes: dict[int, list[str]] = {}
    for change in setting_changes(record):
        notes.setdefault(change.round, []).append(str(change))
    for manifest in record.manifests.values():
        if manifest.stage == "intake" and (manifest.summary["added"] or manifest.summary["removed"]):
            text = "{added} problems joined the training set and {removed} left it".format(**manifest.summary)
            notes.setdefault(manifest.round, []).append(text)
    return dict(sorted(notes.items()))
