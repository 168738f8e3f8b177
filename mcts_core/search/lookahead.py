"""Sampling a search's next tries before it asks for them, on an engine that would else be nearly idle.

A round ends with its hardest problems, which try one answer after another. A *rehearsal* makes the same requests side
by side. The search itself goes on in its own order, and finds its samples ready. So its tree does not depend on whether
or when a rehearsal ran, and what it never asks for is dropped.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from mcts_core.engine import Engine, Sample, Sampling, Tokens

SpareSlot = Callable[[str], AbstractAsyncContextManager[Any]]


def can_look_ahead(engine: Engine) -> bool:
    """Whether an engine offers `spare_slot(affinity)`, a context that is entered when it has little else to do."""
    return bool(getattr(engine, "looks_ahead", False))


class Lookahead:
    """One tree's view of an engine, which samples each distinct request once."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._requests: dict[tuple[Any, ...], asyncio.Task[list[Sample]]] = {}
        self._rehearsals: list[asyncio.Future[Any]] = []

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        return await self._once(prefix, draws, affinity, nullcontext)

    async def _once(self, prefix: Tokens, draws: Sequence[Sampling], affinity: str, slot: SpareSlot) -> list[Sample]:
        key = (tuple(prefix), *draws)
        async with (nullcontext if key in self._requests else slot)(affinity):
            if key not in self._requests:
                self._requests[key] = asyncio.ensure_future(self._engine.sample(prefix, draws, affinity=affinity))
            return await asyncio.shield(self._requests[key])

    def rehearse(self, rehearsal: Callable[[Any], Awaitable[None]]) -> None:
        """Start a rehearsal in the background. The engine that it is given waits for a spare slot for each request."""
        self._rehearsals.append(asyncio.ensure_future(rehearsal(_InSpareTime(self))))

    async def aclose(self) -> None:
        """Drop what is still running. A request that failed has failed the search too, if that asked for it."""
        tasks = [*self._rehearsals, *self._requests.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class _InSpareTime:
    def __init__(self, shared: Lookahead) -> None:
        self._shared = shared

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        return await self._shared._once(prefix, draws, affinity, self._shared.spare_slot)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)
