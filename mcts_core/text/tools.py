"""How calls and results are written: in the model's own template, or in a simple form for a model that has none."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any, Protocol

from jinja2 import TemplateError

from mcts_core.environment import Call, Message
from mcts_core.text.thinking import after_thinking

Render = Callable[..., str]  # from messages, and the template's options, to text
CALL, RESULT = "CALL", "RESULT"
_MARK = "zq7mark"  # stands where no template would write it
_SAMPLE = Call("zq7tool", {"zq7key": _MARK})
_SAMPLE_SCHEMA = {
    "type": "function",
    "function": {
        "name": _SAMPLE.name,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {"zq7key": {"type": "string", "description": "A text."}}},
    },
}


def calling(calls: Sequence[Call], content: str = "") -> Message:
    """The assistant's message, as Transformers and TRL have it."""
    made = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": content} | ({"tool_calls": made} if made else {})


def answering(calls: Sequence[Call]) -> list[Message]:
    return [{"role": "tool", "name": call.name, "content": call.result} for call in calls]


def offered_of(listed: Sequence[Message], known: Sequence[Message]) -> list[Message]:
    """A row's own tools if it lists any, and else all that are known. One that it only names has the known schema."""
    by_name = {schema["function"]["name"]: schema for schema in known}
    return [by_name.get(s["function"]["name"], s) if len(s["function"]) == 1 else s for s in listed or known]


def error(cause: str) -> str:
    """In the form that TRL gives it, so that a model meets the same in both."""
    return str({"error": cause})


def _malformed(cause: str) -> Call:
    return Call("", {}, error(f"The call cannot be read: {cause}"), "malformed")


def _call_of(name: Any, arguments: Any) -> Call:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return _malformed("it needs a name, and its arguments as a JSON object")
    try:
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    except ValueError:  # such as half of a surrogate pair, which could not be stored
        return _malformed("its arguments are not valid JSON")
    return Call(name, arguments)


def _json_at(text: str) -> Any:
    """The value that the text begins with, or None."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text.lstrip())[0]
    return None


class ToolFormat(Protocol):
    def offering(self, messages: Sequence[Message], tools: Sequence[Message]) -> tuple[list[Message], dict[str, Any]]:
        """A conversation in the form that the template takes, and the options that offer it the tools."""

    def parse(self, text: str, tools: Sequence[Message]) -> tuple[str, list[Call]]:
        """What one turn says, and its calls. The text shows special tokens, and lacks the one that ends it."""


class SimpleFormat:
    """A call is a line `CALL name {"key": value}`, and each result a line `RESULT ...` of the next user's turn."""

    def __init__(self, listed_by: str = "system") -> None:
        self.listed_by = listed_by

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

    def parse(self, text: str, tools: Sequence[Message]) -> tuple[str, list[Call]]:
        said, *calls = re.split(rf"(?m)^[ \t]*{CALL} ", text)
        named = (re.split(r"\s+|(?=\{)", call.strip(), maxsplit=1) for call in calls)
        return said.strip(), [_call_of(name, _json_at(rest[0]) if rest else {}) for name, *rest in named]


def _line(schema: Message) -> str:
    def parameter(name: str, about: Message) -> str:
        kind = json.dumps(about["enum"], ensure_ascii=False) if "enum" in about else about.get("type", "any")
        return f"{name}: {kind}" + (f", {about['description']}" if about.get("description") else "")

    tool = schema["function"]
    parameters = "; ".join(parameter(*each) for each in tool.get("parameters", {}).get("properties", {}).items())
    return f"{tool['name']}({parameters}) {tool.get('description', '')}".strip()


class OwnFormat:
    """The model's template writes the calls. Transformers parses them, or else they are JSON after a `marker`."""

    def __init__(self, tokenizer: Any, generation_prompt: str, marker: str) -> None:
        self.tokenizer, self.generation_prompt, self.marker = tokenizer, generation_prompt, marker

    def offering(self, messages: Sequence[Message], tools: Sequence[Message]) -> tuple[list[Message], dict[str, Any]]:
        return list(messages), {"tools": list(tools)} if tools else {}

    def parse(self, text: str, tools: Sequence[Message]) -> tuple[str, list[Call]]:
        if getattr(self.tokenizer, "response_template", None):
            return self._by_transformers(text, tools)
        if self.marker:
            said, *rest = text.split(self.marker)
        elif re.match(r'\s*\[?\s*\{\s*"name"\s*:', text):
            said, rest = "", [text]
        else:
            return text.strip(), []
        listed = (found if isinstance(found, list) and found else [found] for found in map(_json_at, rest))
        return said.strip(), [self._read(each) for found in listed for each in found]

    def _read(self, found: Any) -> Call:
        if not isinstance(found, dict):
            return _malformed("it is no JSON object")
        return _call_of(found.get("name"), found.get("arguments", found.get("parameters", {})))

    def _by_transformers(self, text: str, tools: Sequence[Message]) -> tuple[str, list[Call]]:
        try:
            message = self.tokenizer.parse_response(text, prefix=self.generation_prompt, tools=list(tools))
        except (ValueError, TypeError, KeyError, RecursionError):
            return text, [_malformed("it is not in the form of a call")]
        calls = [self._read(call.get("function")) for call in message.get("tool_calls") or ()]
        return str(message.get("content") or "").strip(), calls


def tool_format(tokenizer: Any, render: Render | None, end_texts: Sequence[str]) -> ToolFormat:
    """The template's own, if it shows tools and results, and a call that it writes is read back as the same call."""
    asked = [{"role": "user", "content": "a"}]
    if render is None:
        return SimpleFormat()
    with suppress(TemplateError, TypeError, ValueError, KeyError):
        opening = render(asked, add_generation_prompt=True, tools=[_SAMPLE_SCHEMA])
        answered = Call(_SAMPLE.name, _SAMPLE.arguments, "zq7result")
        whole = render([*asked, calling([_SAMPLE]), *answering([answered])], tools=[_SAMPLE_SCHEMA])
        turn = re.split("|".join(map(re.escape, end_texts)), whole[shared_text(opening, whole) :], maxsplit=1)[0]
        starts = (place for place, sign in enumerate(turn) if sign in "[{" and _MARK in str(_json_at(turn[place:])))
        marker = (after_thinking(turn[: next(starts, 0)]) or "").strip()
        own = OwnFormat(tokenizer, opening, marker)
        shown = _SAMPLE.name in opening and answered.result in whole and answered.result not in turn
        if shown and own.parse(turn, [_SAMPLE_SCHEMA])[1] == [_SAMPLE]:
            return own
    with suppress(TemplateError):
        if _MARK in render([{"role": "system", "content": _MARK}, *asked], add_generation_prompt=True):
            return SimpleFormat()
    return SimpleFormat(listed_by="user")


def shared_text(opening: str, whole: str) -> int:
    """Where the assistant's turn begins, in a conversation that begins as `opening` does."""
    shared = commonprefix([opening, whole])  # noqa: RUF071
    if shared != opening:  # they may part inside two tags that begin alike, as <think> and <tool_call> do
        shared = re.sub(r"[<\[][^\s<>\[\]]*\Z", "", shared)
    return len(shared)
