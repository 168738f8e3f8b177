"""This machine's copies of folders in a remote store."""

import fcntl
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from infra.machine.home import home
from mcts_core.seeds import fingerprint

DISK_SHARE = 0.25  # of the space that is free or cached


class Cache:
    """Keeps a folder until every thread that has asked for it lets go. Of the others, the oldest go first."""

    def __init__(self) -> None:
        self._of_thread = threading.local()

    @property
    def _held(self) -> dict[Path, IO[str]]:
        """The folders that this thread holds, each with its lock."""
        return cast(dict[Path, IO[str]], vars(self._of_thread).setdefault("held", {}))

    def folder(self, address: str) -> Path:
        folder = home() / "cache" / fingerprint(address)
        if folder not in self._held:
            folder.parent.mkdir(exist_ok=True)
            self._held[folder] = folder.with_suffix(".lock").open("a")
            fcntl.flock(self._held[folder], fcntl.LOCK_SH)
            folder.mkdir(exist_ok=True)
            os.utime(folder)
            with suppress(FileNotFoundError):  # another process is tidying too
                _evict(folder.parent)
        return folder

    def let_go(self, address: str | None = None) -> None:
        """Allow a folder that this thread holds to be evicted, or all of them."""
        for folder in [folder for folder in self._held if address is None or folder.name == fingerprint(address)]:
            self._held.pop(folder).close()


def _evict(cache: Path) -> None:
    folders = sorted((entry for entry in cache.iterdir() if entry.is_dir()), key=lambda entry: entry.stat().st_mtime)
    sizes = [sum(file.stat().st_size for file in folder.rglob("*")) for folder in folders]
    excess = sum(sizes) - DISK_SHARE * (sum(sizes) + shutil.disk_usage(cache).free)
    for folder, size in zip(folders, sizes, strict=True):
        if excess > 0:
            with folder.with_suffix(".lock").open("a") as lock, suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
                excess -= size
