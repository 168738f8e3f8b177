"""The state of a run, as one JSON-like document."""

import json
import re
from contextlib import suppress
from typing import Any

from infra.runs.manifest import evaluation_stage
from infra.runs.record import RunRecord
from infra.runs.views.history import notes_by_round, state_of
from infra.runs.views.pace import pace
from infra.store.lease import Lease
from infra.trainer.job import ADAPTER
from mcts_core.evaluation import health
from mcts_core.problems.splits import GUARD, VALIDATION

LIVE, INTERVAL_SECONDS = "live", 2  # where a running stage keeps its latest figures, and how often it writes them


def live_figures(run: RunRecord) -> list[dict[str, Any]]:
    """The latest figures of each stage or shard that is running. Those of a killed one are passed over."""
    found = []
    for key in sorted(key for key in run.store.keys(LIVE) if re.fullmatch(rf"{LIVE}/[\w-]+\.json", key)):
        leases = {key, re.sub(r"-search\.json", "-search-0.json", key)}
        with suppress(FileNotFoundError, ValueError):
            if any(Lease(run.store, name.replace(LIVE, "leases", 1), 0).is_held() for name in leases):
                found.append(json.loads(run.store.read(key)))
    return found


def round_status(record: RunRecord, number: int) -> dict[str, Any]:
    """The figures of one round, as `status --json` shows them."""
    search, pairs, train = (record.summary(number, stage) for stage in ("search", "pairs", "train"))
    validation = record.summary(number, evaluation_stage(VALIDATION))
    trained = record.get(number, "train")
    return {
        "round": number,
        "model": record.model_address(number) if trained else None,
        "adapter": record.model_address(number, ADAPTER) if trained else None,
        "start": trained.details.get("start") if trained else None,
        "trees": search.get("trees", 0),
        "pairs": pairs.get("pairs", 0),
        "traces": pairs.get("traces", 0),
        "eval": {name: manifest.summary for name, manifest in record.evaluations(number).items()},
        "intake": record.summary(number, "intake"),
        "search": search,
        "examples": pairs,
        "train": train,
        "seconds": {m.stage: round(m.seconds, 2) for m in record.manifests.values() if m.round == number},
        "pace": pace(record, number),
        "warnings": health.warnings(search, pairs, train, validation, record.summary(number, evaluation_stage(GUARD))),
    }


def status(record: RunRecord) -> dict[str, Any]:
    """The state of a whole run. `rounds` has the trained rounds, and `unfinished` one that has only begun."""
    begun = {manifest.round for manifest in record.manifests.values() if manifest.stage != "intake"} - {*record.rounds}
    return {
        "format": record.header["format"],
        "run": record.address,
        "state": state_of(record),
        "best": record.best(),
        "champion": record.champion(),
        "changes": {str(number): notes for number, notes in notes_by_round(record).items()},
        "data": record.summary(0, "prepare"),
        "rounds": [round_status(record, number) for number in record.rounds],
        "fork": record.header.get("fork"),
        "live": live_figures(record),
        "unfinished": round_status(record, min(begun)) if begun else None,
    }
