"""Checksummed files: putting a folder into a store, and getting it back."""

import hashlib
import logging
import secrets
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import tenacity

from infra.machine.home import home
from infra.store.base import Store
from infra.store.cache import Cache
from infra.store.sealed import REMEDY
from mcts_core.errors import DamagedFileError, StoreError

log = logging.getLogger("mcts_dpo")
PATIENCE_SECONDS = 300
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class StoredFile:
    sha256: str
    size: int


def describe(file: Path) -> StoredFile:
    with file.open("rb") as stream:
        return StoredFile(hashlib.file_digest(stream, "sha256").hexdigest(), file.stat().st_size)


def patiently(attempt: Callable[[], Result]) -> Result:
    """Wait out an outage of some minutes. Retrying the whole stage instead would throw its result away."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(StoreError),
        wait=tenacity.wait_exponential(max=60),
        stop=tenacity.stop_after_delay(PATIENCE_SECONDS),
        before_sleep=lambda state: log.warning(
            "Storing failed, and will be tried again: %s", state.outcome and state.outcome.exception()
        ),
        reraise=True,
    )(attempt)


class Files:
    """Reads in place where the store allows it, else through a cache on this machine."""

    def __init__(self, store: Store, verified: set[tuple[Path, int, int]] | None = None) -> None:
        self.store = store
        self.cache = Cache()
        self.verified = set() if verified is None else verified

    def _folder(self, prefix: str) -> Path:
        return self.store.local(prefix) or self.cache.folder(f"{self.store.address}/{prefix}")

    def put(self, folder: Path, prefix: str) -> dict[str, StoredFile]:
        """Move a folder's files into the store. What is uploaded stays in the cache, since it is soon read again."""
        cached = self._folder(prefix)

        def put_one(file: Path) -> tuple[str, StoredFile]:
            name, stored = file.relative_to(folder).as_posix(), describe(file)
            patiently(lambda: self.store.upload(f"{prefix}/{name}", file))
            with suppress(OSError):  # the cache may be on another disk
                if file.exists():
                    (cached / name).parent.mkdir(parents=True, exist_ok=True)
                    file.rename(cached / name)
                self.verified.add(_identity(cached / name))
            return name, stored

        with ThreadPoolExecutor(4) as threads:
            return dict(threads.map(put_one, sorted(file for file in folder.rglob("*") if file.is_file())))

    def get(self, prefix: str, files: Mapping[str, StoredFile]) -> Path:
        """A local folder that holds these files, each checked against its checksum."""
        in_place, folder = self.store.local(prefix), self._folder(prefix)

        def get_one(name: str) -> None:
            file, address = folder / name, f"{self.store.address}/{prefix}/{name}"
            if self._is_whole(file, files[name]):
                return
            if not in_place:
                file.parent.mkdir(parents=True, exist_ok=True)
                partial = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
                with suppress(FileNotFoundError):
                    self.store.download(f"{prefix}/{name}", partial)
                    partial.replace(file)
            if in_place or not self._is_whole(file, files[name]):
                cause = "does not match its checksum" if file.exists() else "is missing"
                raise DamagedFileError(f"{address} is damaged: it {cause}. {REMEDY}")

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(get_one, files))
        return folder

    def fault(self, key: str, expected: StoredFile) -> str | None:
        """What is wrong with the store's own copy of a file, whatever this machine has cached."""
        try:
            if in_place := self.store.local(key):
                found = describe(in_place)
            else:
                with tempfile.TemporaryDirectory(dir=home()) as scratch:
                    self.store.download(key, Path(scratch, "file"))
                    found = describe(Path(scratch, "file"))
        except FileNotFoundError:
            return "is missing"
        return None if found == expected else "does not match its checksum"

    def _is_whole(self, file: Path, expected: StoredFile) -> bool:
        if file.exists() and _identity(file) not in self.verified and describe(file) == expected:
            self.verified.add(_identity(file))
        return file.exists() and _identity(file) in self.verified


def _identity(file: Path) -> tuple[Path, int, int]:
    status = file.stat()
    return file, status.st_size, status.st_mtime_ns
