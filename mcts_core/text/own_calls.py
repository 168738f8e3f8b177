"""A model's own form of call. Its template writes it, and a reader is used only if it reads that back unchanged."""

import ast
import copy
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from mcts_core.environment import Call, Message
from mcts_core.text import tools
from mcts_core.text.thinking import after_thinking, fit_to, opened_by

Render = Callable[..., str]  # from messages, and the template's options, to text
# Its words stand where no template would write them.
_SAMPLE = Call("zq7tool", {"zq7key": "zq7 text", "zq7count": 7}, "zq7result")
_PARAMETERS = {
    "zq7key": {"type": "string", "description": "A text."},
    "zq7count": {"type": "integer", "description": "A number."},
}
_OFFERED = [
    {
        "type": "function",
        "function": {
            "name": _SAMPLE.name,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": _PARAMETERS, "required": list(_PARAMETERS)},
        },
    }
]
_ASKED = {"role": "user", "content": "a"}
_LLAMAS_TAG = "<|python_tag|>"
_UNMARKED_CALL = re.compile(
    re.escape(_LLAMAS_TAG)
    + r'|(?=(?:\[\s*)?\{\s*(?:"type": ?"function",\s*)?"name": ?"[^"]*",\s*"(?:parameters|arguments)")'
)
# gpt-oss may name the tool after the channel, though its template does so before.
_RECIPIENT_LAST = re.compile(r"<\|channel\|>\w+ (to=functions\.[^\s<]+) ?(?:<\|constrain\|> ?)?\w* ?(?=<\|message\|>)")


class UnreadableFormError(Exception):
    """The message completes "the template knows tools, but ..."."""


@dataclass(frozen=True)
class JsonReader:
    """Calls are JSON objects, each after a `marker` such as `<tool_call>`, or with none, wherever they stand."""

    marker: str

    def calls(self, text: str) -> tuple[str, list[Call]]:
        """The text before the first call, and the calls. A marker inside an argument is text."""
        opening = re.compile(re.escape(self.marker)) if self.marker else _UNMARKED_CALL
        calls, place, first = list[Call](), 0, opening.search(text)
        while begun := opening.search(text, place):
            found, end = tools.json_values(text, begun.end())
            listed = (each if isinstance(each, list) and each else [each] for each in found)
            calls += [self._call(call) for each in listed for call in each]
            place = max(end, begun.start() + 1)
        return text[: first.start() if first else None].strip(), calls

    def _call(self, found: Any) -> Call:
        if not isinstance(found, dict):
            return tools.malformed("it is no JSON object")
        return tools.call_of(found.get("name"), found.get("arguments", found.get("parameters", {})))


@dataclass(frozen=True)
class Parser:
    """Transformers' parser, with a family's response template."""

    response_template: dict[str, Any]
    prompt: str

    def message(self, text: str, end: str, offered: Sequence[Message]) -> Message | None:
        """None if the turn cannot be parsed."""
        from transformers.utils.chat_parsing import parse_response

        text = _RECIPIENT_LAST.sub(r" \1<|channel|>commentary json", text)
        try:
            parsed = parse_response(text + end, self.response_template, prefix=self.prompt, tools=list(offered))
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        for call in parsed.get("tool_calls") or ():
            _read_literals(call.get("function"), offered)
        return dict(parsed) | {"content": str(parsed.get("content") or "").removesuffix(end)}


def _read_literals(function: Any, offered: Sequence[Message]) -> None:
    """Some templates write a list or an object as Python prints it, which the parser leaves as text."""
    if not (isinstance(function, dict) and isinstance(arguments := function.get("arguments"), dict)):
        return
    for tool in (schema["function"] for schema in offered if schema["function"]["name"] == function.get("name")):
        for name, about in tools.properties_of(tool).items():
            if about.get("type") in ("array", "object") and isinstance(arguments.get(name), str):
                with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    arguments[name] = json.loads(json.dumps(ast.literal_eval(arguments[name])))


def _calls_in(message: Message) -> list[Call]:
    functions = (call.get("function") for call in message.get("tool_calls") or ())
    named = (each if isinstance(each, dict) else {} for each in functions)
    return [tools.call_of(each.get("name"), each.get("arguments") or {}) for each in named]


class OwnFormat:
    """Raises `UnreadableFormError` unless the template lists tools, and writes calls and results that can be read."""

    def __init__(self, tokenizer: Any, render: Render, end_texts: Sequence[str], borrows: bool = True) -> None:
        """With `borrows`, TRL's parsers are tried too, beside the tokenizer's own."""
        self._render, self._end = render, re.compile(f"({'|'.join(map(re.escape, end_texts))})")
        try:
            self._prompt = render([_ASKED], add_generation_prompt=True, tools=_OFFERED)
            turn, end, rest = self.write([tools.calling([_SAMPLE]), *tools.answering([_SAMPLE])])
        except (TemplateError, TypeError, ValueError, KeyError) as error:
            raise UnreadableFormError(f"it fails on a call, with `{error}`") from None
        if _SAMPLE.name not in self._prompt:
            raise UnreadableFormError("it does not list them in the prompt")
        if _SAMPLE.name not in turn or _SAMPLE.result not in turn + rest:
            raise UnreadableFormError("it leaves calls or results out")
        if not end or _SAMPLE.result in turn:
            raise UnreadableFormError("none of the model's end tokens follows a call")
        said, wanted = after_thinking(turn) or "", [Call(_SAMPLE.name, _SAMPLE.arguments)]
        reader = JsonReader(re.split(r"\[?\s*\{", said)[0].strip())
        self._reader = reader if reader.calls(said)[1] == wanted else None
        parsers = (Parser(template, self._prompt) for template in _response_templates(tokenizer, borrows))
        self._parser = next((parser for parser in parsers if self._suits(parser, turn, end, wanted)), None)
        if not (self._reader or self._parser):
            raise UnreadableFormError(f"no parser of Transformers or TRL reads its calls, such as {said!r}")
        before_name = said.partition(_SAMPLE.name)[0].strip()
        self._beginnings = [part.strip() for part in re.findall("<[^<]+", before_name) or [before_name] if part]

    def _suits(self, parser: Parser, turn: str, end: str, wanted: list[Call]) -> bool:
        answer = parser.message(fit_to(self._prompt, _SAMPLE.result), "", _OFFERED) or {}
        calls = _calls_in(parser.message(turn, end, _OFFERED) or {})
        return calls == wanted and answer.get("content", "").strip() == _SAMPLE.result

    def offering(self, messages: Sequence[Message], tools: Sequence[Message]) -> tuple[list[Message], dict[str, Any]]:
        return list(messages), {"tools": list(tools)} if tools else {}

    def write(self, messages: Sequence[Message]) -> tuple[str, str, str]:
        """A calling turn as the model would write it, the text that ends it, and all that follows up to the next."""
        whole = self._render([_ASKED, *messages], add_generation_prompt=True, tools=_OFFERED)
        turn, end, rest = [*self._end.split(whole[shared_text(self._prompt, whole) :], maxsplit=1), "", ""][:3]
        return fit_to(self._prompt, turn, close=bool(opened_by(self._prompt))), end, rest

    def parse(self, text: str, end: str, tools_offered: Sequence[Message]) -> tuple[Message, list[Call]]:
        parsed = self._parser.message(text, end, tools_offered) if self._parser else None
        whole = opened_by(self._prompt) + text
        said, calls = self._reader.calls(after_thinking(whole) or "") if self._reader else self._parsed(whole, parsed)
        if parsed and _calls_in(parsed) == calls:
            return parsed, calls
        return tools.with_thinking(tools.calling(calls, said), whole), calls

    def _parsed(self, text: str, parsed: Message | None) -> tuple[str, list[Call]]:
        """A parser passes over what it cannot read, so each call that was begun must be among those that it found."""
        calls, said = (
            _calls_in(parsed or {}),
            after_thinking(text) or text.rpartition("<|end|>")[2] * ("<|end|>" in text),
        )
        arguments = json.dumps([call.arguments for call in calls], ensure_ascii=False)
        begun = max((said.count(mark) - arguments.count(mark) for mark in self._beginnings), default=0)
        if begun > len(calls):
            return "", [tools.malformed("it is not in the form of a call")]
        return parsed["content"] if parsed else said, calls


def _response_templates(tokenizer: Any, borrows: bool) -> Iterator[dict[str, Any]]:
    """The tokenizer's own; TRL's for this very chat template; and TRL's others, since many templates are variants."""
    if own := getattr(tokenizer, "response_template", None):
        yield own
    if borrows:
        from trl import chat_template_utils as known

        with suppress(ValueError):
            yield known.add_response_schema(copy.copy(tokenizer)).response_template
        yield from (each for each in vars(known).values() if isinstance(each, dict) and "fields" in each)


def shared_text(opening: str, whole: str) -> int:
    """Where the assistant's turn begins, in a conversation that begins as `opening` does."""
    shared = commonprefix([opening, whole])  # noqa: RUF071
    if shared != opening:  # they may part inside two tags that begin alike, as <think> and <tool_call> do
        shared = re.sub(r"[<\[][^\s<>\[\]]*\Z", "", shared)
    return len(shared)
