"""Checksummed files: putting a folder into a store, and getting it back."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from infra.home import home
from infra.store.base import Store
from mcts_core.errors import DamagedFileError
from mcts_core.seeds import fingerprint

CACHED_FOLDERS = 12  # a stage needs at most a few at once: data, trees, policy, reference, optimizer state


@dataclass(frozen=True, slots=True)
class StoredFile:
    sha256: str
    size: int


def describe(file: Path) -> StoredFile:
    with file.open("rb") as stream:
        return StoredFile(hashlib.file_digest(stream, "sha256").hexdigest(), file.stat().st_size)


class Files:
    """Reads in place where the store allows it, else through a cache on this machine."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._verified: set[tuple[Path, int, int]] = set()

    def put(self, folder: Path, prefix: str) -> dict[str, StoredFile]:
        def put_one(file: Path) -> tuple[str, StoredFile]:
            name, stored = file.relative_to(folder).as_posix(), describe(file)
            self.store.upload(f"{prefix}/{name}", file)
            if kept := self.store.local(f"{prefix}/{name}"):
                self._verified.add(_identity(kept))
            return name, stored

        with ThreadPoolExecutor(4) as threads:
            return dict(threads.map(put_one, sorted(file for file in folder.rglob("*") if file.is_file())))

    def get(self, prefix: str, files: Mapping[str, StoredFile]) -> Path:
        """A local folder that holds these files, each checked against its checksum."""
        in_place = self.store.local(prefix)
        folder = in_place or self._cache_folder(prefix)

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
                raise DamagedFileError(
                    f"{address} is damaged: it {cause}. Restore it from a copy, or delete the folders of that round "
                    "and later ones under commits/ to make them again. Earlier rounds are not affected"
                )

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(get_one, files))
        return folder

    def _is_whole(self, file: Path, expected: StoredFile) -> bool:
        if file.exists() and _identity(file) not in self._verified and describe(file) == expected:
            self._verified.add(_identity(file))
        return file.exists() and _identity(file) in self._verified

    def _cache_folder(self, prefix: str) -> Path:
        cache = home() / "cache"
        folder = cache / fingerprint(self.store.address, prefix)
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        with suppress(FileNotFoundError):  # another process may be tidying too
            for old in sorted(cache.iterdir(), key=lambda entry: -entry.stat().st_mtime)[CACHED_FOLDERS:]:
                shutil.rmtree(old, ignore_errors=True)
        return folder


def _identity(file: Path) -> tuple[Path, int, int]:
    status = file.stat()
    return file, status.st_size, status.st_mtime_ns
