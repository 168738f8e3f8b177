"""Calls and results as messages, and the simple form in which a model that has none of its own writes them."""

import json
import re
from collections.abc import Sequence
from typing import Any, Protocol

from mcts_core.environment import Call, Message
from mcts_core.text.thinking import after_thinking, thought_in

CALL, RESULT = "CALL", "RESULT"
_BETWEEN_VALUES = re.compile(r"[\s;,]*")


def calling(calls: Sequence[Call], content: str = "") -> Message:
    """The assistant's message, as Transformers and TRL have it."""
    made = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": content} | ({"tool_calls": made} if made else {})


def answering(calls: Sequence[Call]) -> list[Message]:
    return [{"role": "tool", "name": call.name, "content": call.result} for call in calls]


def with_thinking(message: Message, turn: str) -> Message:
    """The message with the turn's thinking beside its content, where TRL has it."""
    return message | ({"reasoning_content": thought} if (thought := thought_in(turn)) else {})


def offered_of(listed: str, known: Sequence[Message]) -> list[Message]:
    """A row's own tools, given as JSON, or all that are known if it has no list. A mere name is looked up."""
    by_name = {schema["function"]["name"]: schema for schema in known}
    schemas = json.loads(listed) if listed else known
    return [by_name.get(s["function"]["name"], s) if len(s["function"]) == 1 else s for s in schemas]


def error(cause: str) -> str:
    """In the form that TRL gives it, so that a model meets the same in both."""
    return str({"error": cause})


def malformed(cause: str) -> Call:
    return Call("", {}, error(f"The call cannot be read: {cause}"), "malformed")


def call_of(name: Any, arguments: Any) -> Call:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return malformed("it needs a name, and its arguments as a JSON object")
    try:
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    except ValueError:  # such as half of a surrogate pair, which could not be stored
        return malformed("its arguments are not valid JSON")
    return Call(name, arguments)


def json_values(text: str, start: int = 0) -> tuple[list[Any], int]:
    """The objects and lists that stand side by side from `start` on, and where they end. A broken one is None."""
    values, end = list[Any](), start
    while text.startswith(("{", "["), place := _BETWEEN_VALUES.match(text, end).end()):  # type: ignore[union-attr]
        if values and re.match(r"\[[A-Z/]", text[place : place + 2]):  # a tag, such as [TOOL_CALLS]
            break
        try:
            value, end = json.JSONDecoder().raw_decode(text, place)
        except (ValueError, RecursionError):
            return [*values, None], place + 1
        values.append(value)
    return values or [None], end


class ToolFormat(Protocol):
    def offering(self, messages: Sequence[Message], tools: Sequence[Message]) -> tuple[list[Message], dict[str, Any]]:
        """A conversation in the form that the template takes, and the options that offer it the tools."""

    def parse(self, text: str, end: str, tools_offered: Sequence[Message]) -> tuple[Message, list[Call]]:
        """One turn as a message, and its calls. `text` shows special tokens, and `end` is the one that ended it."""


class SimpleFormat:
    """A call is a line `CALL name {"key": value}`, and each result a line `RESULT ...` of the next user's turn."""

    def __init__(self, listed_by: str = "system", opening: str = "") -> None:
        """`listed_by` is the role whose message lists the tools. With `opening` the prompt has begun the thinking."""
        self.listed_by, self._opening = listed_by, opening

    def offering(self, messages: Sequence[Message], tools: Sequence[Message]) -> tuple[list[Message], dict[str, Any]]:
        turns: list[Message] = []
        for message, before in zip(messages, [{"role": ""}, *messages], strict=False):
            if message["role"] == "tool" == before["role"]:
                turns[-1]["content"] += f"\n{RESULT} {message['content']}"
            elif message["role"] == "tool":
                turns.append({"role": "user", "content": f"{RESULT} {message['content']}"})
            else:
                calls = (call["function"] for call in message.get("tool_calls", ()))
                lines = (f"{CALL} {c['name']} {json.dumps(c['arguments'], ensure_ascii=False)}" for c in calls)
                turns.append(
                    {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *lines]))}
                )
        if tools:
            opening = [turns.pop(0)["content"]] if turns[0]["role"] == self.listed_by else []
            listing = [f'To call a tool, write {CALL} name {{"key": value}} and stop. The tools:', *map(_line, tools)]
            turns.insert(0, {"role": self.listed_by, "content": "\n".join([*opening, *listing])})
        return turns, {}

    def parse(self, text: str, end: str, tools_offered: Sequence[Message]) -> tuple[Message, list[Call]]:
        said, *lines = re.split(rf"(?m)^[ \t]*{CALL} ", after_thinking(self._opening + text) or "")
        named = (re.split(r"\s+|(?=\{)", line.strip(), maxsplit=1) for line in lines)
        calls = [call_of(name, each) for name, *rest in named for each in (json_values(rest[0])[0] if rest else [{}])]
        return with_thinking(calling(calls, said.strip()), self._opening + text), calls


def properties_of(tool: Message) -> dict[str, Message]:
    """The schema of each of a tool's arguments. JSON Schema may give one as `true`, which says nothing."""
    given = (tool.get("parameters") or {}).get("properties") or {}
    return {name: about if isinstance(about, dict) else {} for name, about in given.items()}


def _line(schema: Message) -> str:
    tool = schema["function"]
    parameters = tool.get("parameters") or {}
    line = f"{tool['name']}({_fields(tool)}) {tool.get('description', '')}".strip()
    # The types that an MCP server's arguments refer to.
    return f"{line} {json.dumps({'$defs': parameters['$defs']}, ensure_ascii=False)}" if "$defs" in parameters else line


def _fields(tool: Message) -> str:
    return "; ".join(
        f"{name}: {_kind(about)}" + (f", {about['description']}" if about.get("description") else "")
        for name, about in properties_of(tool).items()
    )


def _kind(about: Message) -> str:
    """A value's type in words. What has no words stays a JSON schema, so that nothing of it is hidden."""
    rest = {key: value for key, value in about.items() if key not in ("type", "description", "title")}
    if rest.keys() == {"enum"}:
        return json.dumps(rest["enum"], ensure_ascii=False)
    return str(about.get("type", "any")) + (f" {json.dumps(rest, ensure_ascii=False)}" if rest else "")
