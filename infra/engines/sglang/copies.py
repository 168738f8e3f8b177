"""Copies of weights in `engine.weights_dir`, where servers that we did not start can read them.

The folder may also hold a user's files and other runs' copies. So each copy names the servers that it was made for.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from mcts_core.seeds import fingerprint

MARKER = ".copied-for"


class Copies:
    def __init__(self, folder: str, urls: Sequence[str]) -> None:
        self.folder, self.servers = Path(folder).absolute(), fingerprint(sorted(urls))

    def add(self, model: Path, version: str) -> Path:
        """The copy of this model. The shards of one search share it."""
        copy = self.folder / f"mcts-dpo-{self.servers}-{version}"
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / f".mcts-dpo-{self.servers}.lock"):
            if not copy.exists():
                partial = shutil.copytree(model, copy.with_name(f".{copy.name}"), dirs_exist_ok=True)
                (partial / MARKER).write_text(self.servers)
                partial.rename(copy)
        return copy

    def remove(self, served: Path) -> None:
        """Remove what a server has served until now, if it is a copy that was made for these servers."""
        marker = served / MARKER
        if served.parent == self.folder and marker.is_file() and marker.read_text() == self.servers:
            shutil.rmtree(served, ignore_errors=True)
