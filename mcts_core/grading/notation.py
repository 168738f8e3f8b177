"""The first stage of grading: many ways to write one thing become one, in responses and in gold answers."""

import re
import unicodedata
from collections.abc import Callable

from mcts_core.grading import wording

_SUPERSCRIPTS = re.compile("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\u0e00-\u0e7f"  # scripts that set no space around a number
_SIGNS = str.maketrans(
    {"–": "-", "−": "-", "⁄": "/", "。": ". ", "、": ", ", "，": ", ", "٫": ".", "٬": ",", "\ufe0f": "", "\u200b": ""}
)


def _digit(match: re.Match[str]) -> str:
    return str(unicodedata.decimal(match[0]))


def _without(marks: str) -> Callable[[re.Match[str]], str]:
    return lambda match: re.sub(marks, "", match[0])


# In order: what is rewritten, and into what.
_REWRITES: list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]] = [
    (re.compile(pattern, re.IGNORECASE), replacement)  # type: ignore[misc]
    for pattern, replacement in (
        ("|".join(wording.ANNOUNCEMENTS.values()), " The answer is "),
        *((f"{start}(?:\\s|\\$)*+((?s:.){{1,1000}}?)\\$*\\s*{end}", r"\\boxed{\1}") for start, end in wording.WRAPPERS),
        (r"(?:\bnegative |\bminus (?<!\d minus )|[负負])(?=\d)", "-"),
        (rf"(?<=[{_UNSPACED}])(?=[!-~])|(?<=[!-~])(?=[{_UNSPACED}])", " "),
        # 3.2 x 10^4
        (
            r"(?<=\d) ?(?:[x×*·]|\\times|\\cdot) ?10 ?(?:\^|\*\*) ?"
            r"(?:[{(]([-+]?\d{1,3})[})]|([-+]?\d{1,3})\b)(?![\d^.]\d)",
            r"e\1\2",
        ),
        # 12 500, 12'500 and 1,25,000
        (r"(?<![\d.,/^_])\d{1,3}(?:(?:[ '’]|\\,)\d{3})+(?![\d/])", _without(r"[ '’]|\\,")),
        (r"(?<![\d.,(\[{])\d\d?(?:,\d\d)+,\d{3}(?!\d|,\d)", _without(",")),
        # 1.234,5
        (r"(?<![\d.,])\d{1,3}(?:\.\d{3})+,\d\d?(?!\d)", lambda match: match[0].replace(".", "").replace(",", ".")),
        *((rf"(?<=\d) and {words}\b", f" {fraction}") for words, fraction in wording.PARTS.items()),
        (r"(?<![\d/.])(\d+) and (?=[1-9]/\d)", r"\1 "),
    )
]


def plain(text: str) -> str:
    if not text.isascii():
        text = _SUPERSCRIPTS.sub(lambda match: f"^{{{match[0]}}}", text.translate(_SIGNS))
        text = unicodedata.normalize("NFKC", re.sub("(?=[¼-¾⅐-⅞])", " ", text)).translate(_SIGNS)
        text = re.sub(r"(?![0-9])\d", _digit, text)
        text = re.sub(r"[^\x00-\x7f°]", lambda match: "" if unicodedata.category(match[0]) == "So" else match[0], text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text
