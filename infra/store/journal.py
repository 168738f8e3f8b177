"""Work that is stored one item at a time, so that a stage loses nothing that it has finished."""

import logging
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from infra.store.base import Store
from infra.store.sealed import read_sealed, seal
from mcts_core.errors import DamagedFileError, MctsDpoError

log = logging.getLogger("mcts_dpo")
READ_AHEAD = 256
_RECORD = re.compile(r"/(\w+)\.json")


class Journal:
    """JSON records by name. A stage names the folder after its settings and inputs, so that no others mix in."""

    def __init__(self, store: Store, folder: str) -> None:
        self.store, self.folder = store, folder

    def _key(self, name: str) -> str:
        return f"{self.folder}/{name}.json"

    def add(self, name: str, record: bytes) -> None:
        self.store.write(self._key(name), seal(record))

    def finished(self) -> set[str]:
        """The names of the records that are whole. A damaged one is left out, and so is made again."""
        names = [
            found[1] for key in self.store.keys(self.folder) if (found := _RECORD.fullmatch(key, len(self.folder)))
        ]
        whole = {name for name, record in zip(names, self._read(names), strict=True) if record is not None}
        for name in sorted(set(names) - whole):
            log.warning("%s/%s is damaged, and will be made again", self.store.address, self._key(name))
        return whole

    def records(self, names: Iterable[str]) -> Iterator[bytes]:
        for record in self._read(names):
            if record is None:
                raise MctsDpoError(f"a record in {self.store.address}/{self.folder} is missing or damaged")
            yield record

    def _read(self, names: Iterable[str]) -> Iterator[bytes | None]:
        def read(name: str) -> bytes | None:
            try:
                return read_sealed(self.store, self._key(name))
            except (DamagedFileError, FileNotFoundError):
                return None

        remaining = iter(names)
        if self.store.local(self.folder):
            yield from map(read, remaining)
            return
        with ThreadPoolExecutor(16) as threads:
            while batch := list(islice(remaining, READ_AHEAD)):
                yield from threads.map(read, batch)
