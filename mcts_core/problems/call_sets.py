"""Public sets that keep calls in a form of their own: xLAM, Glaive and Hermes."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from mcts_core.environment import Message
from mcts_core.problems.types import SkippedRow

_GLAIVES_TURN = re.compile(r"(?:^|\n\n+)(USER|ASSISTANT|FUNCTION RESPONSE): ?")
_GLAIVES_CALL = re.compile(
    r"""\s*\{\s*"name":\s*"([^"]+)"(?:,\s*"arguments":\s*(?:'(.*)'|(.*?)))?\s*\}\s*""", re.DOTALL
)
_GLAIVES_ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_TAGGED_CALL = re.compile(r"<tool_call>\s*(.*?)\s*</tool_call>(?=\s*(?:<tool_call>|\Z))", re.DOTALL)
_TAGGED_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>(?=\s*(?:<tool_response>|\Z))", re.DOTALL)


def turns_of(values: Mapping[str, Any], cell: Callable[[str], Any]) -> list[Message] | None:
    """The turns of a row of xLAM or Glaive. None for any other row."""
    if {"query", "answers", "tools"} <= values.keys():
        calls = cell("answers")
        if isinstance(calls, list) and calls and all(isinstance(call, dict) and "name" in call for call in calls):
            return [{"role": "user", "content": values["query"]}, {"role": "assistant", "tool_calls": calls}]
    if not (isinstance(chat := values.get("chat"), str) and chat.startswith("USER:")):
        return None
    system, parts = str(values.get("system") or "").removeprefix("SYSTEM: "), _GLAIVES_TURN.split(chat)[1:]
    turns = map(_from_glaive, parts[::2], parts[1::2])
    return [*([{"role": "system", "content": system}] if system else []), *turns]


def _from_glaive(speaker: str, text: str) -> Message:
    text = text.strip().removesuffix("<|endoftext|>").strip()
    said, calls, written = text.partition("<functioncall>") if speaker == "ASSISTANT" else (text, "", "")
    turn: Message = {"role": _GLAIVES_ROLES[speaker], "content": said}
    if not calls:
        return turn
    if not (call := _GLAIVES_CALL.fullmatch(written)):  # whose arguments are JSON in single quotes
        raise SkippedRow("a tool's call cannot be read")
    return turn | {"tool_calls": [{"name": call[1], "arguments": call[2] or call[3]}]}


def without_tags(turn: Message, role: str, text: Any, results_roles: Collection[str]) -> list[Message]:
    """Hermes writes calls and results into the text, in tags. They are taken off, as a template adds its own."""
    if not isinstance(text, str):
        return [turn]
    if role in results_roles and _TAGGED_RESULT.match(text):
        return [turn | {"content": result} for result in _TAGGED_RESULT.findall(text)]
    if role in ("assistant", "gpt") and (first := _TAGGED_CALL.search(text)) and not turn.get("tool_calls"):
        calls = f"[{', '.join(_TAGGED_CALL.findall(text))}]"
        return [turn | {"value": "", "content": text[: first.start()], "tool_calls": calls}]
    return [turn]
