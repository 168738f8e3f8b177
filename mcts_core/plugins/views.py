"""Showing a user's objects, which live in an episode's process, to their reward function in another."""

import base64
import json
import pickle
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from mcts_core.plugins import finding, loading


def packed(value: object) -> str:
    return base64.b64encode(cloudpickle.dumps(value)).decode()


def unpacked(text: str) -> Any:
    """Only for what a process of this run has just packed. None of it is ever stored."""
    return pickle.loads(base64.b64decode(text))


def attributes_of(environment: object) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    state: Any = object.__getstate__(environment)
    return {
        name: value for part in (state if isinstance(state, tuple) else [state]) for name, value in (part or {}).items()
    }


def view_of(environment: object, address: str) -> str:
    """Its class and its attributes. One that cannot leave the process, such as a connection, is only named."""
    attributes: dict[str, str | None] = {}
    for name, value in attributes_of(environment).items():
        try:
            attributes[name] = packed(value)
        except Exception:  # pickle raises whatever an object's own methods do
            attributes[name] = None
    return json.dumps([address, str(finding.source_file(address) or ""), packed(type(environment)), attributes])


def _left_behind(name: str) -> property:
    def refuse(environment: object) -> NoReturn:
        # No `AttributeError`, which `getattr(environment, name, default)` would hide.
        raise RuntimeError(f"`{name}` cannot be pickled, so it stayed in the episode's process; read it in get_reward")

    return property(refuse)


def viewed(view: str) -> Any:
    """A copy of the environment. It has no finalizer, since what the original held is not the copy's to release."""
    address, file, packed_class, attributes = json.loads(view)
    finding.look_also_at(address, [Path(file)] if file else [])
    loading.load(address, "environment.factory")  # so that pickle finds its module
    kind = unpacked(packed_class)
    changes: dict[str, Any] = {name: _left_behind(name) for name, value in attributes.items() if value is None}
    changes |= {"__del__": lambda _: None} if hasattr(kind, "__del__") else {}
    environment: object = object.__new__(type(kind.__name__, (kind,), changes) if changes else kind)
    for name, value in attributes.items():
        if value is not None:
            object.__setattr__(environment, name, unpacked(value))
    return environment
