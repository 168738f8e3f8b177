"""A sweep's grid: from `key=a,b` words to one run for each combination."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from flows.recipes.configuring import config_for_run
from infra.runs.record import RunRecord
from mcts_core.config import Config
from mcts_core.errors import UserError
from mcts_core.seeds import fingerprint

MAX_RUNS = 1000
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)


@dataclass(frozen=True)
class Variant:
    out: str
    overrides: list[str]
    varied: list[str]
    """Those of its overrides in which the sweep's runs differ."""

    @property
    def label(self) -> str:
        """The same for runs that differ only in their seeds."""
        return " ".join(word for word in self.varied if not word.startswith(("seed=", "data.seed="))) or "all"

    def config(self, recipe: str) -> Config:
        return config_for_run(RunRecord(self.out).header, recipe, self.overrides)[0]


def _alternatives(word: str) -> list[str]:
    """Commas inside brackets or quotes belong to one value."""
    key, equals, text = word.partition("=")
    if not equals:
        raise UserError(f"`{word}` is not a setting; write key=a,b")
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [f"{key}={value.strip()}" for value in dict.fromkeys(values)]


def variants(out: str, grid: Sequence[str]) -> list[Variant]:
    axes = [_alternatives(word) for word in grid]
    if math.prod(map(len, axes)) > MAX_RUNS:
        raise UserError(f"the grid has {math.prod(map(len, axes)):,} runs, and a sweep may have {MAX_RUNS:,}")
    return [
        Variant(f"{out.rstrip('/')}/{_folder_name(varied)}", list(words), varied)
        for words in product(*axes)
        for varied in [[word for word, axis in zip(words, axes, strict=True) if len(axis) > 1]]
    ]


def _folder_name(varied: list[str]) -> str:
    plain = "_".join(word.replace("=", "-", 1) for word in sorted(varied)) or "run"
    safe = re.sub(r"[^\w.-]+", "-", plain, flags=re.ASCII)[:80]
    return safe if safe == plain else f"{safe}-{fingerprint(plain)[:6]}"
