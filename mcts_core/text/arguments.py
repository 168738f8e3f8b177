"""Checking a call's arguments against its tool's schema, so that a value of the wrong type never reaches the tool."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from mcts_core.environment import Call, Message
from mcts_core.text.tools import properties_of

SHOWN_CHARS = 300
_REFERENCE = re.compile(r'"\$(?:ref|dynamicRef)"')
_JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "array", "object", "null"})


def fault_in(call: Call, schemas: Sequence[Message]) -> str | None:
    """What to tell the model, if an argument does not fit. A missing or an unknown one is for Python to refuse."""
    tool = next(schema["function"] for schema in schemas if schema["function"]["name"] == call.name)
    wanted = properties_of(tool)
    for name in (name for name in call.arguments if name in wanted):
        schema = json.dumps(wanted[name])
        if _REFERENCE.search(schema):  # only an MCP server has these, and it checks them itself
            continue
        for error in _validator(schema).iter_errors(call.arguments[name]):
            return f"The argument `{name}` does not fit: {error.message:.{SHOWN_CHARS}}"
    return None


@functools.lru_cache(1024)
def _validator(schema: str) -> Any:
    from jsonschema import Draft202012Validator, validators

    # JSON Schema takes 5.0 for an integer, and Python's `range` does not.
    types = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    strict = validators.extend(Draft202012Validator, type_checker=types)
    return strict(json.loads(schema, object_hook=_as_json_schema))


def _as_json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Transformers marks an optional value as `nullable`, and has type names, such as `any`, that JSON Schema lacks."""
    kinds = schema.get("type", [])
    is_a_property = not isinstance(kinds, str | list)  # that has the name `type`
    if not is_a_property and not _JSON_TYPES.issuperset([kinds] if isinstance(kinds, str) else kinds):
        schema = {key: value for key, value in schema.items() if key != "type"}
    return {"if": {"type": "null"}, "else": schema} if schema.get("nullable") is True else schema
