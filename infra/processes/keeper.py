"""Leaving children to a later process. A note says where they are, and a keeper holds them alive meanwhile.

A child ends when nobody holds the pipe to its supervisor. The keeper lets go when the owner has ended, when the note is
too old, or when its last taker has not put it back, for then nobody knows what state the children are in.
"""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import psutil

from infra.processes.children import Child, python_module

POLL_SECONDS = 1


def pool_worker() -> int | None:
    """The process of the Prefect worker that has started this one. A pod or a container has none."""
    for parent in psutil.Process().parents():
        with suppress(psutil.Error):
            if "worker start" in " ".join(parent.cmdline()):
                return parent.pid
    return None


@dataclass
class Note:
    file: IO[str]
    text: str
    """What the last process left."""
    owner: int
    seconds: float

    @classmethod
    def take(cls, path: Path, owner: int, seconds: float) -> Self | None:
        """None while another process has it."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        file = path.open("r+")
        for _ in range(3):  # a keeper holds it for an instant now and then
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                text = file.read()
                file.seek(0)
                file.truncate()
                return cls(file, text, owner, seconds)
            time.sleep(0.05)
        file.close()
        return None

    def leave(self, text: str, children: Sequence[Child]) -> None:
        """`children` are those that have no keeper yet."""
        if pipes := [child.process.stdin for child in children if child.process.stdin]:
            words = [*python_module(__name__), self.file.name, str(self.owner), str(self.seconds)]
            quiet = subprocess.DEVNULL
            held = [pipe.fileno() for pipe in pipes]
            subprocess.Popen(words, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=held, start_new_session=True)
        for pipe in pipes:
            pipe.close()
        with self.file:
            self.file.write(text)


def _keep(path: Path, owner: psutil.Process, seconds: float) -> None:
    while True:
        with path.open("r+") as file, suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(file.fileno())
            has_owner = owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE
            if not (has_owner and status.st_size) or time.time() - status.st_mtime > seconds:
                file.truncate()
                return
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    _keep(Path(sys.argv[1]), psutil.Process(int(sys.argv[2])), float(sys.argv[3]))
