"""Dialogues, in the forms that data sets store them."""

import re
from contextlib import suppress
from typing import Any

from mcts_core.errors import UserError
from mcts_core.problems.cells import literal
from mcts_core.problems.files.rows import make_row
from mcts_core.problems.types import SkippedRow
from mcts_core.text.thinking import answer_start

Turns = list[dict[str, str]]
UNSCORED = "unscored"  # a key of a reply that is not to be trained on
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "moss": "assistant"}
_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']""")
_HH_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant):")
_MOSS_TURN = re.compile(r"\[(Human|MOSS)\]:(.*?)<eo[ha]>", re.DOTALL)
_MOSS_MARKER = re.compile(r"<\|\w+\|>:|<eo\w>")


def _turn(speaker: str, text: str) -> dict[str, str]:
    return {"role": _ROLES.get(speaker.lower(), speaker.lower()), "content": text.strip()}


def says_no(flag: Any) -> bool:
    return flag is False or bool(re.fullmatch(r"(?i)false|0(?:\.0*)?", str(flag).strip()))


def _scoring(turn: dict[str, Any]) -> dict[str, str]:
    """Sets mark a reply that is there only as context, such as a mistake that is then corrected, in several ways."""
    return {UNSCORED: "true"} if any(says_no(turn.get(flag)) for flag in ("weight", "loss", "train")) else {}


def _content(turn: dict[str, Any]) -> Any:
    """Text parts are joined, and reasoning that is stored apart is put back as a thinking block."""
    if turn.get("toolcalls") or turn.get("functioncall"):
        raise SkippedRow("a message calls a tool")
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise SkippedRow("a message holds something other than text, such as an image")
        content = "\n".join(parts)  # type: ignore[arg-type]
    thought = next(filter(None, map(turn.get, ("reasoningcontent", "reasoning", "thinking"))), None)
    if isinstance(thought, str) and isinstance(content, str) and answer_start(content) == 0:
        return f"<think>\n{thought.strip()}\n</think>\n\n{content.strip()}"
    return content


def from_cell(value: Any) -> Any:
    """Messages that a table holds as text, as a list. Anything else stays as it is."""
    if isinstance(value, str) and _IN_A_CELL.match(value):
        with suppress(UserError):
            return make_row("", {"turns": literal(value)}).values["turns"]
    return value


def parse_dialogue(value: Any) -> Turns | None:
    """Chat messages, hh-rlhf's text, or either form of MOSS; None for anything else."""
    value = from_cell(value)
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        value = [value]
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        turns = [(turn.get("role") or turn.get("from"), _content(turn)) for turn in value]
        if not all(isinstance(part, str) for turn in turns for part in turn):
            return None
        return [_turn(*turn) | _scoring(given) for turn, given in zip(turns, value, strict=True)]
    if isinstance(value, dict) and "turn1" in value:
        exchanges = [value.get(f"turn{number}") for number in range(1, len(value) + 1)]
        return [
            _turn(speaker, _MOSS_MARKER.sub("", str(exchange.get(speaker) or "")))
            for exchange in exchanges
            if isinstance(exchange, dict)
            for speaker in ("human", "moss")
        ]
    if isinstance(value, str) and value.lstrip().startswith("Human:"):
        parts = _HH_TURN.split(value.lstrip())[1:]
        return [_turn(speaker, text) for speaker, text in zip(parts[::2], parts[1::2], strict=True)]
    if isinstance(value, str) and (spoken := _MOSS_TURN.findall(value)):
        return [_turn(*turn) for turn in spoken]
    return None


def with_system(values: dict[str, Any], turns: Turns) -> Turns:
    """After the row's system message, and the earlier exchanges that it lists as `history`."""
    system, history = values.get("system") or values.get("systemprompt"), values.get("history")
    exchanges = [e for e in history if isinstance(e, list) and len(e) == 2] if isinstance(history, list) else []
    earlier = parse_dialogue(history) or [
        {"role": role, "content": str(text)}
        for e in exchanges
        for role, text in zip(("user", "assistant"), e, strict=True)
    ]
    has_own = turns[0]["role"] == "system"
    opening = [{"role": "system", "content": str(system)}] if system and not has_own else []
    return opening + earlier + turns
