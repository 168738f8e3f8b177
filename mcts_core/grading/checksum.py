"""Telling one version of a user's grader from another, without running it."""

import hashlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def _source_file(place: str) -> Path | None:
    if place.endswith(".py"):
        return Path(place)
    folders, origin = [*sys.path, str(Path.cwd())], None
    for name in place.split("."):
        if not (spec := PathFinder.find_spec(name, folders)):
            return None
        folders, origin = list(spec.submodule_search_locations or ()), spec.origin
    return Path(origin) if origin else None


def grader_checksum(function: str | None) -> str | None:
    """Of the file that holds `file.py:name` or `module:name`, line endings aside. None if this machine lacks it."""
    file = _source_file(function.rpartition(":")[0]) if function else None
    if not (file and file.is_file()):
        return None
    return hashlib.sha256(file.read_text("utf-8-sig", "backslashreplace").encode()).hexdigest()[:16]
