"""Showing a user's environment, which lives in one process, to their reward function in another."""

import base64
import json
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcts_core.plugins import finding, loading


def packed(value: object) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def unpacked(text: str) -> Any:
    """Only for what a process of this run has just packed. None of it is ever stored."""
    return pickle.loads(base64.b64decode(text))


def view_of(environment: object, address: str) -> str:
    """Its class, and those of its attributes that can leave the process. A connection cannot."""
    attributes = {}
    for name, value in getattr(environment, "__dict__", {}).items():
        with suppress(Exception):  # pickle raises whatever an object's own methods do
            attributes[name] = packed(value)
    return json.dumps([address, str(finding.source_file(address) or ""), packed(type(environment)), attributes])


def viewed(view: str) -> Any:
    address, file, kind, attributes = json.loads(view)
    finding.look_also_at(address, [Path(file)] if file else [])
    loading.load(address, "environment.factory")  # so that pickle finds its module
    environment = object.__new__(unpacked(kind))
    vars(environment).update({name: unpacked(value) for name, value in attributes.items()})
    return environment
