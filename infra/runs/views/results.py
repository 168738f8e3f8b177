"""A run as a program sees it: rounds with their figures, trees and models."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infra.runs.record import RunRecord
from infra.runs.resolving import model_of
from infra.runs.views.export import export_pairs
from infra.runs.views.status import round_status
from mcts_core.config import Config
from mcts_core.search.tree import Tree


@dataclass(frozen=True)
class Round:
    """One trained round of a stored run."""

    number: int
    accuracy: dict[str, float]
    """By set, such as `validation` and `test`, where the round was evaluated on it."""
    sampled_tokens: int
    figures: dict[str, Any] = field(repr=False)
    """All that `mcts-dpo status --json` shows of the round."""
    _record: RunRecord = field(repr=False, compare=False)
    _trust: bool = field(default=False, repr=False, compare=False)

    @property
    def model(self) -> Path:
        """A local folder that `from_pretrained` loads. If the round is not stored, it is first trained again."""
        return model_of(self._record, self.number, self._trust)

    def trees(self) -> list[Tree]:
        return list(self._record.trees(self.number)) if self._record.get(self.number, "search") else []

    def pairs(self, *, steps: bool = False, trust: bool = False) -> list[dict[str, Any]]:
        """Rows with `prompt`, `chosen` and `rejected`: whole answers, or with `steps`, as they are trained on."""
        return list(export_pairs(self._record, self.number, steps=steps, trust=trust)) if self.number else []


@dataclass(frozen=True)
class RunResult:
    address: str
    config: Config = field(repr=False)
    rounds: list[Round]
    """`rounds[0]` is the model before any search."""
    best: Round | None
    """By validation. None until round 0 is done."""


def open_run(address: str | Path, *, trust: bool = False) -> RunResult:
    """A stored run, finished or not. With `trust`, its own objective may run, to make a model that is not stored."""
    record, rounds = RunRecord.existing(str(address)), []
    for number in record.rounds:
        figures = round_status(record, number)
        accuracy = {name: found["accuracy"] for name, found in figures["eval"].items() if "accuracy" in found}
        rounds.append(Round(number, accuracy, figures["search"].get("sampled_tokens", 0), figures, record, trust))
    best = next((entry for entry in rounds if entry.number == record.best()), None)
    return RunResult(record.address, record.config, rounds, best)
