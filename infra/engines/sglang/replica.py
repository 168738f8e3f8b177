"""One copy of the model in SGLang, and how much work it can take."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

USUAL_TOKENS = 1024  # of a running sequence. If ours are longer, the server keeps the surplus waiting.
LEAST_CAPACITY, MOST_CAPACITY = 16, 1024
# Below this share of its capacity, a step's time goes mostly to reading the weights, so more sequences cost little.
LIGHT_LOAD = 1 / 3


class Replica:
    """A cache of its own: one server, or one data-parallel rank of a server."""

    def __init__(self, url: str, rank: int | None, info: Mapping[str, Any], max_requests: int | None) -> None:
        """`info` is the server's `/server_info`."""
        self.url, self.rank = url, rank
        self.is_on_cpu = info.get("device") == "cpu"
        self.repeats = bool(info.get("enable_deterministic_inference")) or self.is_on_cpu
        """Whether a seed fixes its sample. Elsewhere one would only put the whole batch on a slower sampler."""
        fitting = max(info.get("max_total_num_tokens", 0) // USUAL_TOKENS, LEAST_CAPACITY)
        self.capacity: int = max_requests or min(fitting, info.get("max_running_requests") or MOST_CAPACITY)
        """How many sequences it runs at once."""
        # Twice that, so that the server has the next request at hand when one ends.
        self._slots = asyncio.Semaphore(max_requests or 2 * self.capacity)
        self._load = 0
        self._is_light = asyncio.Event()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """A context for one request."""
        async with self._counted(), self._slots:
            yield

    @asynccontextmanager
    async def spare_slot(self) -> AsyncIterator[None]:
        """A context for a request that may not be needed. It waits for a light load, and counts beside its `slot`."""
        while self._load >= LIGHT_LOAD * self.capacity:
            self._is_light.clear()
            await self._is_light.wait()
        async with self._counted():
            yield

    @asynccontextmanager
    async def _counted(self) -> AsyncIterator[None]:
        self._load += 1
        try:
            yield
        finally:
            self._load -= 1
            if self._load < LIGHT_LOAD * self.capacity:
                self._is_light.set()
