"""Dialogues, in the forms that data sets store them."""

import re
from typing import Any

Turns = list[dict[str, str]]
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "moss": "assistant"}
_HH_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant):")
_MOSS_TURN = re.compile(r"\[(Human|MOSS)\]:(.*?)<eo[ha]>", re.DOTALL)
_MOSS_MARKER = re.compile(r"<\|\w+\|>:|<eo\w>")


def _turn(speaker: str, text: str) -> dict[str, str]:
    return {"role": _ROLES.get(speaker.lower(), speaker.lower()), "content": text.strip()}


def parse_dialogue(value: Any) -> Turns | None:
    """Chat messages, hh-rlhf's text, or either form of MOSS; None for anything else."""
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        turns = [(turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))) for turn in value]
        return (
            [_turn(*turn) for turn in turns] if all(isinstance(part, str) for turn in turns for part in turn) else None
        )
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
