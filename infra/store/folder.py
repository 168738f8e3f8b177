"""A store in a folder, which may be on a shared file system."""

import errno
import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from infra.store.base import ConflictError
from mcts_core.errors import UserError


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class FolderStore:
    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise UserError(f"{root} is a file, and a run needs a folder")
        self.root, self.address = root, str(root)

    def read(self, key: str) -> bytes:
        return (self.root / key).read_bytes()

    def read_versioned(self, key: str) -> tuple[bytes, str]:
        content = self.read(key)
        return content, hashlib.sha256(content).hexdigest()

    @contextmanager
    def _replacing(self, key: str) -> Iterator[Path]:
        """A hidden file that takes the key's place once it is whole and on disk."""
        target = self.root / key
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
        try:
            yield partial
            _flush(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def write(self, key: str, content: bytes) -> None:
        with self._replacing(key) as partial:
            partial.write_bytes(content)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No other process can `swap` meanwhile, and so none can take a lease or commit a stage."""
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def swap(self, key: str, content: bytes, version: str | None) -> str:
        with self.locked():
            if version != (self.read_versioned(key)[1] if (self.root / key).exists() else None):
                raise ConflictError(f"{self.address}/{key} was changed by another process")
            self.write(key, content)
            _flush((self.root / key).parent)
        return hashlib.sha256(content).hexdigest()

    def upload(self, key: str, file: Path) -> None:
        with self._replacing(key) as partial:
            try:
                file.rename(partial)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                shutil.copyfile(file, partial)
        _flush((self.root / key).parent)

    def download(self, key: str, file: Path) -> None:
        shutil.copyfile(self.root / key, file)

    def keys(self, prefix: str) -> Iterator[str]:
        for folder, _, names in os.walk(self.root / prefix):
            place = Path(folder).relative_to(self.root).as_posix()
            yield from (f"{place}/{name}".removeprefix("./") for name in names if not name.startswith("."))

    def delete(self, prefix: str) -> None:
        shutil.rmtree(self.root / prefix, ignore_errors=True)

    def remove(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def local(self, key: str) -> Path:
        return self.root / key
