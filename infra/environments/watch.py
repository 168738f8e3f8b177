"""What an episode does out of the model's sight: its hidden state, and the files and connections that it uses."""

import hashlib
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import psutil

from mcts_core.plugins import importing, views

SMALL = 1000  # entries; a larger variable of a module is taken for data, and not for state


def _stamps(database: Path) -> list[tuple[int, int]]:
    files = (file for file in (database, Path(f"{database}-wal")) if file.is_file())
    return [(stat.st_mtime_ns, stat.st_size) for stat in map(Path.stat, files) if stat.st_size]


def _variables() -> dict[str, Any]:
    """The plain and small ones of the user's modules."""
    modules = (each for each in list(sys.modules.values()) if vars(each).get("__file__") in importing.plugin_files)
    return {
        f"{module.__name__}.{name}": value
        for module in modules
        for name, value in vars(module).items()
        if not name.startswith("__")
        and (
            isinstance(value, int | float | str)
            or (isinstance(value, list | dict | set | tuple) and len(value) < SMALL)
        )
    }


class Watch:
    """Python's audit events tell it of each file and connection. It lasts as long as its process."""

    def __init__(self, folder: Path) -> None:
        """`folder` is the episode's own."""
        self._folder, self._connects = folder, False
        self._written, self._removed = set[Path](), set[Path]()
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

    def report(self, environment: object) -> dict[str, Any]:
        changed = {file for file, before in self._databases.items() if _stamps(file) != before}
        changed |= {file for file in self._written if file.is_file() and file.stat().st_size} | self._removed
        process = psutil.Process()
        children, memory = process.children(recursive=True), 0
        for each in (process, *children):
            with suppress(psutil.Error):
                memory += each.memory_full_info().uss
        return {
            "state": self._digests(views.attributes_of(environment) | _variables()),
            "files": sorted(
                str(file) for file in changed if not file.is_relative_to(self._folder) and file.suffix != ".lock"
            ),
            "outside": "connects to a server" if self._connects else "starts a process" * bool(children),
            "memory": memory,
        }

    def _digests(self, values: dict[str, Any]) -> dict[str, str]:
        """Of those that can be pickled. A path into the episode's folder differs, and says nothing of its task."""
        digests = {}
        for name, value in values.items():
            with suppress(Exception):  # pickle raises whatever an object's own methods do
                if self._folder.name.encode() not in (pickled := pickle.dumps(value)):
                    digests[name] = hashlib.sha256(pickled).hexdigest()
        return digests
