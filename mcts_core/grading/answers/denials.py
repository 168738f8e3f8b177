"""What keeps a value that a response names from being its answer: denying, bounding, doubting or retracting it."""

import re

from mcts_core.grading.answers import wording

REACH = 300  # characters; further back, nothing bears on a value

_OPENING = rf"(?:[ *$]|\\[(\[]|[a-z] ?=|\\(?:{wording.BOXES}) ?\{{)*"
_DENIED = re.compile(rf"(?<![A-Za-zА-я])(?:{wording.ANY.denies}){_OPENING}$", re.IGNORECASE)
_DENIED_AFTER = re.compile(rf"(?:[ *$}})]|\\text\{{)*(?:{wording.ANY.denies_after}|\?)", re.IGNORECASE)
_BOUNDED = re.compile(
    rf"(?:a (?:\w+ )?|the square |\w+ly |somewhere )?[ *$]*(?:{wording.ANY.bounds}|{wording.ANY.denies})"
    rf"{_OPENING}-?[\d\\√π](?!.*(?:=|which is))",
    re.IGNORECASE,
)
_SUPPOSED = re.compile(
    rf"(?:^|[.!?\n(]) *(?:but |however, )?(?:{wording.CONDITIONS})\b[^.!?\n]*\bwould(?: have)? be\w*[ *:]*$",
    re.IGNORECASE,
)
_DOUBTED = re.compile(rf"{wording.DOUBTS} (?:the )?(?:\w+ )?answer \w+[ *:]*$", re.IGNORECASE)
_RETRACTION = re.compile(rf"(?:[.!?,\n]| -) *(?:{wording.RETRACTIONS})", re.IGNORECASE)
_REFUSAL = re.compile(wording.REFUSALS, re.IGNORECASE)


def _before(text: str, place: int) -> str:
    return text[max(0, place - REACH) : place]


def is_denied(text: str, start: int, end: int) -> bool:
    """Whether the words around the value at this place say that it is not the answer."""
    before = _before(text, start)[-60:]
    return bool(_DENIED.search(before) or _DOUBTED.search(before) or _DENIED_AFTER.match(text, end))


def is_bound(statement: str) -> bool:
    """Whether what follows "the answer is" only limits or describes it."""
    return bool(_BOUNDED.match(statement))


def is_denial(statement: str) -> bool:
    return bool(re.match(rf"(?:\w+ly )?[ *$]*(?:{wording.ANY.denies})", statement, re.IGNORECASE))


def is_supposed(text: str, start: int) -> bool:
    """As in "If it were otherwise, the answer would be", which takes nothing back."""
    return bool(_SUPPOSED.search(_before(text, start)))


def is_doubted(text: str, start: int) -> bool:
    return bool(_DOUBTED.search(_before(text, start)))


def is_refusal(sentence: str) -> bool:
    return bool(_REFUSAL.search(sentence))


def after_retraction(text: str) -> str:
    return _RETRACTION.split(text)[-1]
