"""The user's own modules that a plug-in imports, found from its source without running it."""

import ast
import functools
import sys
import sysconfig
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from mcts_core.plugins.finding import checksum_of, find_module, is_ours, source_file

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def place_of(file: Path) -> tuple[Path, str]:
    """The folder from which Python would import a file, and its name there, which includes its packages."""
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents))
    name = ".".join([*(folder.name for folder in reversed(packages)), file.stem]).removesuffix(".__init__")
    return (packages or [file])[-1].parent, name


def is_users(file: Path) -> bool:
    """Whether it is neither ours, nor Python's, nor an installed package's."""
    is_installed = {"site-packages", "dist-packages"} & {*file.parts} or file.is_relative_to(_STANDARD_LIBRARY)
    return file.suffix == ".py" and not (is_installed or is_ours(file))


@functools.lru_cache(1024)
def _imported_by(file: Path, source: bytes, root: Path) -> dict[str, Path]:
    """The user's modules that this source names, with the packages that they are in."""
    package = place_of(file)[1].split(".")[: None if file.stem == "__init__" else -1]
    names = {".".join(parts[:end]) for parts in (package, *_named(source, package)) for end in range(1, len(parts) + 1)}
    found = {name: find_module(name, [str(root), str(Path.cwd()), *sys.path]) for name in sorted(names)}
    return {name: each for name, each in found.items() if each and is_users(each)}


def _named(source: bytes, package: list[str]) -> Iterator[list[str]]:
    """Each dotted name that may be a module, in parts. An import inside a function counts too."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # importing it will say so
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name.split(".") for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                above = package[: len(package) + 1 - level] if level else []
                yield from ([*above, *(module.split(".") if module else ()), alias.name] for alias in names)
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[ast.Constant(str(name)), *_]):
                if called in ("import_module", "__import__"):
                    yield name.split(".")


def modules_of(file: Path) -> dict[str, Path]:
    """By name, the user's modules that a file imports, directly or through one another."""
    root, found, waiting = place_of(file)[0], dict[str, Path](), [file] if is_users(file) else []
    while waiting:
        importer = waiting.pop()
        for name, imported in _imported_by(importer, importer.read_bytes(), root).items():
            if name not in found and imported != file and imported.is_file():
                found[name] = imported
                waiting.append(imported)
    return found


def checksums(address: str) -> dict[str, str]:
    """Of those modules, for the plug-in at this address."""
    file = source_file(address)
    return {name: checksum_of(each.read_bytes()) for name, each in sorted(modules_of(file).items())} if file else {}
