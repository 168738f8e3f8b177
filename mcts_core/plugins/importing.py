"""Importing a plug-in's file as Python would, and anew once it or one of the user's modules has been edited."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from mcts_core.plugins import imports
from mcts_core.plugins.finding import checksum_of

plugin_files: set[str] = set()
"""The files of every plug-in that was imported, by which a traceback is told to be a user's."""
_imported: dict[Path, tuple[ModuleType, dict[Path, str]]] = {}  # with the checksums of the files that it came from
_versions: dict[Path, str] = {}
_added_folders: list[str] = []


def import_file(file: Path, name: str | None = None) -> ModuleType:
    """`name` is the module's, where the user has given it. What lies beside the file can be imported from it."""
    root, own_name = imports.place_of(file)
    if name and name != own_name:  # a package without __init__.py, or a run's copy of one file
        fits = file.with_suffix("").as_posix().removesuffix("/__init__").endswith(f"/{name.replace('.', '/')}")
        root, own_name = (file.parents[name.count(".") + (file.stem == "__init__")], name) if fits else (root, own_name)
    modules = imports.modules_of(file) | {own_name: file}
    versions = {each: checksum_of(each.read_bytes()) for each in modules.values()}
    if file not in _imported or _imported[file][1] != versions:
        plugin_files.update(map(str, versions))
        _forget(modules, versions)
        _offer(root)
        _imported[file] = _import(file, own_name), versions
    return _imported[file][0]


def _forget(modules: dict[str, Path], versions: dict[Path, str]) -> None:
    """Drop the user's modules if one has been edited, and those of the same names that came from elsewhere."""
    is_edited = any(_versions.get(file, version) != version for file, version in versions.items())
    _versions.update(versions)
    for name, file in modules.items():
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded and imports.is_users(Path(loaded)) and (is_edited or Path(loaded) != file):
            del sys.modules[name]
    importlib.invalidate_caches()


def _offer(root: Path) -> None:
    """Put the folder on the import path: before other plug-ins' folders, and after Python's and our packages."""
    others = [folder for folder in sys.path if folder not in _added_folders]
    _added_folders[:] = [f for f in dict.fromkeys([str(root), str(Path.cwd()), *_added_folders]) if f not in others]
    sys.path[:] = [*others, *_added_folders]


def _import(file: Path, name: str) -> ModuleType:
    # Python's cache of bytecode misses an edit that keeps a file's size and comes within a second.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, sys.dont_write_bytecode or imports.is_users(file)
    try:
        if _is_found_as(name, file):
            return importlib.import_module(name)
        # Another module has its name, such as our `tasks` or Python's `json`, or the name cannot be imported.
        spec = importlib.util.spec_from_file_location(f"plugin_{file.stem.replace('.', '_')}", file)
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    finally:
        sys.dont_write_bytecode = before


def _is_found_as(name: str, file: Path) -> bool:
    """Whether `import name` would find this file."""
    if "." in file.stem or (top := importlib.util.find_spec(name.partition(".")[0])) is None:
        return False
    places = top.submodule_search_locations or [top.origin or ""]
    return any(file.resolve().is_relative_to(Path(place).resolve()) for place in places)
