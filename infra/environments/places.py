"""How many episodes may be open at once."""

import asyncio
from pathlib import Path

from filelock import FileLock, Timeout

from infra.machine.devices import free_main_memory

MEMORY_SHARE = 0.5  # of what is free, since episodes grow, and the trainer needs some too
RESERVE_BYTES = 1 << 29
POLL_SECONDS = 0.05


class Places:
    """No more than the config allows, or than memory holds, and one alone if episodes disturb each other."""

    def __init__(self, most: int, lock_file: Path) -> None:
        """Whoever holds `lock_file` is the one process on this machine that may run such an episode."""
        self.most, self.taken = most, 0
        self._lock = FileLock(lock_file, thread_local=False)
        self._queue, self._freed = asyncio.Lock(), asyncio.Event()
        self._episode_bytes, self._is_exclusive = 0, False

    def fit(self, episode_bytes: int) -> None:
        self._episode_bytes = max(self._episode_bytes, episode_bytes, 1)
        self.most = min(self.most, max(1, int(MEMORY_SHARE * free_main_memory() / self._episode_bytes)))

    def make_exclusive(self) -> None:
        self.most, self._is_exclusive = 1, True

    async def take(self) -> None:
        async with self._queue:
            while self.taken and (self.taken >= self.most or free_main_memory() < RESERVE_BYTES + self._episode_bytes):
                self._freed.clear()
                await self._freed.wait()
            if self._is_exclusive:
                await self.lock()
            self.taken += 1

    def give_back(self) -> None:
        self.taken -= 1
        if self._is_exclusive and not self.taken:
            self.unlock()
        self._freed.set()

    async def lock(self) -> None:
        while True:
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                await asyncio.sleep(POLL_SECONDS)
            else:
                return

    def unlock(self) -> None:
        self._lock.release()
