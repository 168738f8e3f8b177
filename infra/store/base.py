"""What a store can do."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from mcts_core.errors import MctsDpoError


class ConflictError(MctsDpoError):
    """A conditional write found that someone else had written first."""


class Store(Protocol):
    """Keys are paths with slashes. Every write is atomic. A missing key raises `FileNotFoundError`."""

    address: str

    def read(self, key: str) -> bytes: ...

    def read_versioned(self, key: str) -> tuple[bytes, str]:
        """The content, and a version to pass to `swap`."""

    def write(self, key: str, content: bytes) -> None: ...

    def swap(self, key: str, content: bytes, version: str | None) -> str:
        """Write only if the key is still at `version`, or with None, absent. Returns the new version."""

    def upload(self, key: str, file: Path) -> None:
        """Store a file, which may be moved in the process."""

    def download(self, key: str, file: Path) -> None: ...

    def keys(self, prefix: str) -> Iterator[str]:
        """All keys in and below a folder, in no particular order."""

    def delete(self, prefix: str) -> None:
        """Remove a folder with all that it holds."""

    def remove(self, key: str) -> None:
        """Remove one file, if it is there."""

    def local(self, key: str) -> Path | None:
        """Where a key can be read in place, if it can."""
