"""Where a plug-in's source is, and telling one version of it from another, without running it."""

import codecs
import hashlib
import re
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

OUR_ROOT = Path(__file__).parents[2]
OUR_PACKAGES = [OUR_ROOT / name for name in ("mcts_core", "infra", "tasks", "flows")]
_ADDRESS = re.compile(r"(?!hf:)(?:.+\.py|[^\W\d]\w*(?:\.\w+)*):[^\W\d]\w*")
_elsewhere: dict[str, Sequence[Path]] = {}


def is_address(text: object) -> bool:
    return isinstance(text, str) and bool(_ADDRESS.fullmatch(text))


def is_ours(file: Path) -> bool:
    return any(file.is_relative_to(package) for package in OUR_PACKAGES)


def look_also_at(address: str, files: Sequence[Path]) -> None:
    """Where to find a plug-in that this process cannot see by its address, as on a worker."""
    _elsewhere[address] = files


def source_file(address: str) -> Path | None:
    """None if this machine lacks it."""
    place = address.rpartition(":")[0]
    own = Path(place).expanduser() if place.endswith(".py") else find_module(place, [*sys.path, str(Path.cwd())])
    return next((file.absolute() for file in (own, *_elsewhere.get(address, ())) if file and file.is_file()), None)


def find_module(module: str, path: Sequence[str]) -> Path | None:
    """A module's file, in the first folder of `path` that has it. `tasks` is the user's, though we have one too."""
    names = module.split(".")
    for folder in [str(OUR_ROOT)] if names[0] == "mcts_core" else path:
        folders, origin = [folder or str(Path.cwd())], None
        for name in names:
            spec = PathFinder.find_spec(name, folders)
            folders, origin = (list(spec.submodule_search_locations or ()), spec.origin) if spec else ([], None)
        if origin and (names[0] == "mcts_core" or not is_ours(Path(origin))):
            return Path(origin).absolute()
    return None


def checksum_of(source: bytes) -> str:
    """The same however the file was saved: with a byte-order mark, or with other line endings."""
    return hashlib.sha256(b"\n".join(source.removeprefix(codecs.BOM_UTF8).splitlines())).hexdigest()[:16]


def checksum(address: str) -> str | None:
    """Of the one file that holds a user's plug-in. None if this machine lacks it."""
    file = source_file(address)
    return checksum_of(file.read_bytes()) if file and not is_ours(file) else None
