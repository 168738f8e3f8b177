"""Rows that offer tools, or hold a conversation which calls them."""

import json
from dataclasses import replace
from typing import Any

from mcts_core.environment import Message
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


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the fields of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _cell(row: Row, name: str) -> Any:
    return _loaded(next((value for key, value in row.original.items() if column_key(str(key)) == name), None))


def tools_of(row: Row) -> str:
    """The row's `tools`, as JSON in the form that templates take. Empty if it lists none."""
    listed, schemas = _cell(row, "tools"), []
    for tool in map(_loaded, listed) if isinstance(listed, list) else ():
        about = {"name": tool} if isinstance(tool, str) else _without_nulls(tool)
        about = about.get("function", about) if isinstance(about, dict) else None
        if not isinstance(about, dict) or not isinstance(about.get("name"), str):
            raise row.error("each of `tools` must be a tool's name, or its JSON schema with a name")
        described = {
            key: _loaded(value) if key == "parameters" else value for key, value in about.items() if key != "type"
        }
        schemas.append({"type": "function", "function": described})
    return json.dumps(schemas, ensure_ascii=False, default=str) if schemas else ""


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
    arguments = _loaded(call.get("arguments") or {}) if isinstance(call, dict) else None
    name = call.get("name") if isinstance(call, dict) else None
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise SkippedRow("a tool's call has no name, or arguments that are no JSON object")
    plain = json.loads(json.dumps(_without_nulls(arguments), default=str))
    return {"type": "function", "function": {"name": name, "arguments": plain}}


def _said(turn: Message) -> Message:
    cleaned = {key: value for key, value in turn.items() if key not in ("tool_calls", "function_call")}
    if not (
        found := parse_dialogue(make_row("", {"turns": [cleaned | {"content": _text(turn) or ""}]}).values["turns"])
    ):
        raise SkippedRow("a message has no role")
    return dict(found[0])


def conversation_with_calls(row: Row) -> list[Message] | None:
    """The row's messages, as Transformers has them, if any of them calls a tool."""
    if not any(name in row.values for name in _DIALOGUES):
        return None
    parts = [_cell(row, name) for name in _DIALOGUES]
    if isinstance(parts[-2], str) and isinstance(parts[-1], list):
        parts[-2] = [{"role": "user", "content": parts[-2]}]
    whole = next((part for part in parts[:-2] if isinstance(part, list)), None)
    turns = whole or [turn for part in parts[-2:] if isinstance(part, list) for turn in part]
    if not all(isinstance(turn, dict) for turn in turns) or not any(map(_calls_in, turns)):
        return None
    messages, names = list[Message](), list[str]()
    for turn in turns:
        if _role(turn) in _TOLD:
            told, called = _text(turn), names.pop(0) if names else ""
            content = told if isinstance(told, str) else json.dumps(told, ensure_ascii=False, default=str)
            messages.append({"role": "tool", "name": turn.get("name") or called, "content": content})
        elif calls := list(map(_call, _calls_in(turn))):
            said: Message = {"role": "assistant", "content": ""} if _role(turn) in _CALLING else _said(turn)
            if messages and messages[-1]["role"] == "assistant":  # ShareGPT gives each part of a turn an entry
                before = messages.pop()
                said["content"] = "\n".join(filter(None, [before["content"], said["content"]]))
                calls, said = [*before.get("tool_calls", ()), *calls], before | said
            names = [call["function"]["name"] for call in calls]
            messages.append(said | {"role": "assistant", "tool_calls": calls})
        else:
            messages.append(_said(turn))
    return messages


def without_calls(row: Row, messages: list[Message]) -> tuple[Row, list[Message]]:
    """The row with only its question and its last reply, and the messages from its first call on."""
    last = max((place for place, turn in enumerate(messages) if turn["role"] == "user"), default=-1)
    if last < 0 or any("tool_calls" in turn for turn in messages[:last]):
        raise SkippedRow("a tool is called before the last question")
    worked = messages[last + 1 :]
    reply = [turn for turn in worked[-1:] if turn["role"] == "assistant" and "tool_calls" not in turn]
    others = {key: value for key, value in row.values.items() if key not in _DIALOGUES}
    return replace(row, values=others | {"messages": messages[: last + 1] + reply}), worked
