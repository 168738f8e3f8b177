"""Rows that offer tools, or hold a conversation which calls them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mcts_core.environment import Message, result_text
from mcts_core.problems import call_sets
from mcts_core.problems.dialogues import parse_dialogue
from mcts_core.problems.files import Row, column_key
from mcts_core.problems.files.rows import make_row
from mcts_core.problems.types import SkippedRow

_DIALOGUES = ("messages", "conversations", "conversation", "prompt", "completion")
_CALLING, _TOLD = ("function_call", "tool_call"), ("tool", "function", "observation", "ipython", "tool_response")


def _loaded(value: Any) -> Any:
    """Tables, and OpenAI's form of arguments, hold JSON as text."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("[", "{"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _without_nulls(value: Any, kept: Sequence[str] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept}
    return [_without_nulls(item, kept) for item in value] if isinstance(value, list) else value


def cell(row: Row, name: str) -> Any:
    """A column as the file has it. Parquet pads each object with the others' fields, as nulls; those are left out."""
    value = next((value for key, value in row.original.items() if column_key(str(key)) == name), None)
    return _loaded(_without_nulls(value) if row.is_columnar else value)


def tools_of(row: Row) -> str:
    """The row's `tools`, as JSON in the form that templates take. Empty if it has no such list."""
    if not isinstance(listed := cell(row, "tools"), list):
        return ""
    schemas = []
    for tool in map(_loaded, listed):
        # A null means nothing else in a schema, and is padding in a file that was converted from Parquet.
        about = {"name": tool} if isinstance(tool, str) else _without_nulls(tool, kept=("default", "const"))
        about = about.get("function", about) if isinstance(about, dict) else None
        if not isinstance(about, dict) or not isinstance(about.get("name"), str):
            raise row.error("each of `tools` must be a tool's name, or its JSON schema with a name")
        described = {key: value for key, value in about.items() if key != "type"}
        if "parameters" in described:
            described["parameters"] = _parameters(row, _loaded(described["parameters"]))
        schemas.append({"type": "function", "function": described})
    return json.dumps(schemas, ensure_ascii=False, default=str)


def _parameters(row: Row, given: Any) -> Message:
    """As a JSON schema. xLAM gives only what that has under `properties`."""
    is_schema = isinstance(given, dict) and not all(isinstance(value, dict) for value in given.values())
    schema = (
        given
        if is_schema or (isinstance(given, dict) and given.keys() <= {"properties"})
        else {"type": "object", "properties": given}
    )
    properties = schema.get("properties", {})
    if not isinstance(properties, dict) or not all(isinstance(about, dict) for about in properties.values()):
        raise row.error("a tool's `parameters` must be a JSON schema")
    return dict(schema)


def _role(turn: Message) -> str:
    return str(turn.get("role") or turn.get("from") or "").lower()


def _calls_in(turn: Message) -> list[Any]:
    found = _text(turn) if _role(turn) in _CALLING else turn.get("tool_calls") or turn.get("function_call") or []
    found = _loaded(found)
    return found if isinstance(found, list) else [found]


def _text(turn: Message) -> Any:
    return turn.get("value") if turn.get("content") is None else turn["content"]


def _call(given: Any) -> Message:
    call = given.get("function", given) if isinstance(given, dict) else None
    arguments = _loaded(call.get("arguments") or call.get("parameters") or {}) if isinstance(call, dict) else None
    name = call.get("name") if isinstance(call, dict) else None
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise SkippedRow("a tool's call has no name, or arguments that are no JSON object")
    return {"type": "function", "function": {"name": name, "arguments": json.loads(json.dumps(arguments, default=str))}}


def _said(turn: Message) -> Message:
    cleaned = {key: value for key, value in turn.items() if key not in ("tool_calls", "function_call")}
    if not (
        found := parse_dialogue(make_row("", {"turns": [cleaned | {"content": _text(turn) or ""}]}).values["turns"])
    ):
        raise SkippedRow("a message has no role")
    return dict(found[0])


def plain_messages(turns: Sequence[Message]) -> list[Message]:
    """Turns that call nothing, as Transformers has them."""
    return list(map(_said, turns))


def _result(turn: Message, waiting: dict[int, tuple[Any, str]]) -> tuple[int, Message]:
    """A result, and the place of its call, which it takes from those `waiting`: by id, by name, or else in turn."""
    told, name, call_id = _text(turn), turn.get("name"), turn.get("tool_call_id")
    if call_id and any(each for each, _ in waiting.values()):
        fitting = [place for place, (each, _) in waiting.items() if each == call_id]
    else:
        fitting = [place for place, (_, called) in waiting.items() if name in (None, "", called)]
    if not fitting:
        raise SkippedRow("a tool's result answers no call")
    try:
        content = result_text(told, lambda value: json.dumps(value, ensure_ascii=False, default=str))
    except ValueError as cause:
        raise SkippedRow(str(cause)) from None
    return fitting[0], {"role": "tool", "name": waiting.pop(fitting[0])[1], "content": content}


def as_messages(turns: Sequence[Any], has_tools: bool) -> list[Message] | None:
    """These turns as Transformers has them, if any of them calls a tool. Results follow in the order of their calls."""
    if not all(isinstance(turn, dict) for turn in turns):
        return None
    if has_tools or any(_role(turn) in _TOLD for turn in turns):
        turns = [each for turn in turns for each in call_sets.without_tags(turn, _role(turn), _text(turn), _TOLD)]
    if not any(map(_calls_in, turns)):
        return None
    messages, waiting, results = list[Message](), dict[int, tuple[Any, str]](), dict[int, Message]()
    for turn in [*turns, None]:
        if turn and _role(turn) in _TOLD:
            results.update([_result(turn, waiting)])
            continue
        if results and waiting:
            raise SkippedRow("a call has no result, though another of its turn has")
        messages += [results.pop(place) for place in sorted(results)]
        if turn is None:
            break
        if not (given := _calls_in(turn)):
            messages.append(_said(turn))
            waiting = {}
            continue
        calls = list(map(_call, given))
        said: Message = {"role": "assistant", "content": ""} if _role(turn) in _CALLING else _said(turn)
        for each, call in zip(given, calls, strict=True):
            waiting[len(waiting)] = each.get("id"), call["function"]["name"]
        if messages and messages[-1]["role"] == "assistant":  # ShareGPT gives each part of a turn an entry
            before = messages.pop()
            said["content"] = "\n".join(filter(None, [before["content"], said["content"]]))
            calls, said = [*before.get("tool_calls", ()), *calls], before | said
        messages.append(said | {"role": "assistant", "tool_calls": calls})
    return messages


def conversation_with_calls(row: Row) -> list[Message] | None:
    """The row's messages, if any of them calls a tool or its set keeps them in a form of its own."""
    if turns := call_sets.turns_of(row.values, lambda name: cell(row, name)):
        return as_messages(turns, True) or plain_messages(turns)
    if not any(name in row.values for name in _DIALOGUES):
        return None
    parts = [cell(row, name) for name in _DIALOGUES]
    if isinstance(parts[-2], str) and isinstance(parts[-1], list):
        parts[-2] = [{"role": "user", "content": parts[-2]}]
    whole = next((part for part in parts[:-2] if isinstance(part, list)), None)
    turns = whole or [turn for part in parts[-2:] if isinstance(part, list) for turn in part]
    return as_messages(turns, bool(row.values.get("tools")))


def without_calls(row: Row, messages: list[Message]) -> tuple[Row, list[Message]]:
    """The row with only its question and its last reply, and the messages from its first call on."""
    last = max((place for place, turn in enumerate(messages) if turn["role"] == "user"), default=-1)
    if last < 0 or any("tool_calls" in turn for turn in messages[:last]):
        raise SkippedRow("a tool is called before the last question")
    worked = messages[last + 1 :]
    reply = [turn for turn in worked[-1:] if turn["role"] == "assistant" and "tool_calls" not in turn]
    others = {key: value for key, value in row.values.items() if key not in (*_DIALOGUES, "query")}
    return replace(row, values=others | {"messages": messages[: last + 1] + reply}), worked
