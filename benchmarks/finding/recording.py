"""An engine that keeps every continuation on disk, and gives it back when the same one is asked for again."""

import asyncio
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from mcts_core import records
from mcts_core.engine import Engine, Sample, Sampling, Tokens, together
from mcts_core.seeds import fingerprint

KEPT_ALTERNATIVES = 4  # at each position, so that a method which wants them can use another's samples


class RecordingEngine:
    def __init__(self, engine: Engine, file: Path) -> None:
        """`file` must be that of this one model."""
        file.parent.mkdir(parents=True, exist_ok=True)
        self._engine = engine
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)  # methods side by side ask for the same
        self._kept = sqlite3.connect(file, timeout=60, isolation_level=None, check_same_thread=False)
        self._kept.execute("create table if not exists samples (request text primary key, sample blob)")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        return await together(self._sample_once(prefix, draw, affinity) for draw in draws)

    async def _sample_once(self, prefix: Tokens, draw: Sampling, affinity: str) -> Sample:
        seed = draw.seed if draw.temperature else 0  # a greedy continuation does not depend on it
        asked = replace(draw, seed=seed, alternatives=max(draw.alternatives, KEPT_ALTERNATIVES))
        request = fingerprint(prefix, astuple(asked))
        async with self._turns[request]:
            if row := self._kept.execute("select sample from samples where request = ?", [request]).fetchone():
                sample = records.load(Sample, row[0])
            else:
                [sample] = await self._engine.sample(prefix, [asked], affinity=affinity)
                self._kept.execute("insert or ignore into samples values (?, ?)", [request, records.dump(sample)])
        wanted = [each[: draw.alternatives] for each in sample.alternatives] if draw.alternatives else []
        return replace(sample, alternatives=wanted)
