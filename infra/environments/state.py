"""An episode's hidden state, as digests that two episodes can be compared by."""

import hashlib
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcts_core.plugins import importing, views

SMALL = 1000  # entries; a larger variable of a module is taken for data, and not for state
MOST_DEPTH = 4  # of objects within objects that cannot be pickled whole


def _is_users(kind: type) -> bool:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) in importing.plugin_files


def users_variables() -> dict[str, Any]:
    """The variables of the user's modules and of the classes in them, by dotted name."""
    modules = [each for each in list(sys.modules.values()) if vars(each).get("__file__") in importing.plugin_files]
    holders: dict[str, Any] = {module.__name__: module for module in modules}
    for module in modules:
        classes = (value for value in vars(module).values() if isinstance(value, type) and _is_users(value))
        holders |= {f"{module.__name__}.{kind.__name__}": kind for kind in classes}
    return {
        f"{holder_name}.{name}": value
        for holder_name, holder in holders.items()
        for name, value in vars(holder).items()
        if not name.startswith("__")
    }


def _may_be_state(value: object) -> bool:
    if isinstance(value, list | dict | set | tuple):
        return len(value) < SMALL
    return isinstance(value, int | float | str)


def _members(value: object) -> dict[Any, Any]:
    """What a container or an object of the user's holds. A library's object, such as a client, is not looked into."""
    if isinstance(value, dict | list | tuple) and len(value) < SMALL:
        return value if isinstance(value, dict) else dict(enumerate(value))
    return views.attributes_of(value) if _is_users(type(value)) else {}


def _digests(values: dict[Any, Any], folder: Path, prefix: str = "", depth: int = 0) -> dict[str, str]:
    """One digest a value. Where one cannot be pickled, or names the episode's folder, its members have their own."""
    digests = {}
    for name, value in values.items():
        pickled = None
        with suppress(Exception):  # pickle raises whatever an object's own methods do
            pickled = pickle.dumps(value)
        if pickled and folder.name.encode() not in pickled:
            digests[f"{prefix}{name}"] = hashlib.sha256(pickled).hexdigest()
        elif depth < MOST_DEPTH:
            digests |= _digests(_members(value), folder, f"{prefix}{name}.", depth + 1)
    return digests


def state_of(environment: object, folder: Path) -> dict[str, str]:
    """Of the environment's attributes, the user's variables, and the files in the episode's own `folder`."""
    variables = users_variables()
    for name, value in list(variables.items()):
        if _is_users(type(value)):
            variables |= {f"{name}.{member}": held for member, held in views.attributes_of(value).items()}
    variables = {name: value for name, value in variables.items() if _may_be_state(value)}
    # Temporary files have random names, so only their contents count.
    contents = (file.read_bytes() for file in folder.rglob("*") if file.is_file())
    files = sorted(hashlib.sha256(each).digest() for each in contents if folder.name.encode() not in each)
    return _digests(views.attributes_of(environment) | variables | {"a temporary file": files}, folder)
