"""What an episode does out of the model's sight: its hidden state, and the files and connections that it uses."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import psutil

from infra.environments.state import state_of

_READ_ONLY = re.compile(r"[?&](?:mode=ro|immutable=1)")


def _stamps(database: Path) -> list[tuple[int, int]]:
    files = (file for file in (database, Path(f"{database}-wal")) if file.is_file())
    return [(stat.st_mtime_ns, stat.st_size) for stat in map(Path.stat, files) if stat.st_size]


class Watch:
    """Python's audit events tell it of each file and connection. It lasts as long as its process."""

    def __init__(self, folder: Path) -> None:
        """`folder` is the episode's own."""
        self._folder, self._connects = folder, False
        self._written, self._removed, self._writable_databases = set[Path](), set[Path](), set[Path]()
        self._databases: dict[Path, list[tuple[int, int]]] = {}
        sys.addaudithook(self._note)

    def _note(self, event: str, details: tuple[Any, ...]) -> None:
        match event, details:
            case "socket.connect", _:
                self._connects = True
            # A file that is only appended to is a log.
            case "open", (str() | bytes() | os.PathLike() as name, _, int(flags)):
                if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
                    self._written.add(Path(os.fsdecode(name)).absolute())
            case "os.rename", (_, name, _, -1 | None):
                self._written.add(Path(os.fsdecode(name)).absolute())
            case "os.remove" | "shutil.rmtree", (name, -1 | None):
                self._removed.add(Path(os.fsdecode(name)).absolute())
            case "sqlite3.connect", (name,):
                name = os.fsdecode(name)
                file = Path(unquote(urlsplit(name).path) if name.startswith("file:") else name).absolute()
                self._databases.setdefault(file, _stamps(file))
                if not _READ_ONLY.search(name):
                    self._writable_databases.add(file)

    def _shared(self, files: set[Path]) -> list[str]:
        return sorted(str(file) for file in files if not file.is_relative_to(self._folder) and file.suffix != ".lock")

    def report(self, environment: object) -> dict[str, Any]:
        changed = {file for file, before in self._databases.items() if _stamps(file) != before}
        changed |= {file for file in self._written if file.is_file()} | self._removed
        process = psutil.Process()
        children, memory = process.children(recursive=True), 0
        for each in (process, *children):
            with suppress(psutil.Error):
                memory += each.memory_full_info().uss
        return {
            "state": state_of(environment, self._folder),
            "files": self._shared(changed),
            "writable": self._shared({file for file in self._writable_databases if file.is_file()}),
            "outside": "connects to a server" if self._connects else "starts a process" * bool(children),
            "memory": memory,
        }
