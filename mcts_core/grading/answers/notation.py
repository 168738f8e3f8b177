"""The first stage of grading: many ways to write one thing become one, in responses and in gold answers."""

import re
import unicodedata
from collections.abc import Callable

from mcts_core.grading.answers import numerals, wording

_SUPERSCRIPTS = re.compile("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\u0e00-\u0e7f"  # scripts that set no space around a number
_WIDE_THOUSANDS = re.compile("(?<=[０-９])，(?=[０-９]{3}(?![０-９]))|(?<=[0-9])，(?=000(?![0-9]))")
_SIGNS = str.maketrans(
    {"–": "-", "−": "-", "⁄": "/", "。": ". ", "、": ", ", "，": ", ", "٫": ".", "٬": ",", "\ufe0f": "", "\u200b": ""}
)
_NUMERAL = rf"{numerals.SPELLED}|(?<!\d)\d{{1,9}}"
_NUMERATORS, _DENOMINATORS = "|".join(wording.NUMERATORS), "|".join(wording.DENOMINATORS)


def _fraction(match: re.Match[str]) -> str:
    count, part = re.split("[- ]", match[0].lower())
    size = next(size for size, name in enumerate(wording.DENOMINATORS, 2) if re.match(name, part))
    return f"{numerals.in_digits(count)}/{size}"


def _digit(match: re.Match[str]) -> str:
    return str(unicodedata.decimal(match[0]))


def _without(marks: str) -> Callable[[re.Match[str]], str]:
    return lambda match: re.sub(marks, "", match[0])


# In order: what is rewritten, and into what.
_REWRITES: list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]] = [
    (re.compile(pattern, re.IGNORECASE), replacement)  # type: ignore[misc]
    for pattern, replacement in (
        (wording.ANY.announces, " The answer is "),
        (wording.HEDGES, " or"),
        (r"\bor (?:else|otherwise|alternatively|it (?:is|(?:could|might|may|can) be))\b,?", "or"),
        (r"</s>|<\|\w{1,20}\|>|<(?:eos|end_of_turn)>", ""),  # an end that is spelled out
        (r"(?<=\d) ?¢", " cents"),
        *((f"{start}(?:\\s|\\$)*+((?s:.){{1,1000}}?)\\$*\\s*{end}", r"\\boxed{\1}") for start, end in wording.WRAPPERS),
        *((f"(?:{start})([^\\n*_]{{1,60}}?)(?:{end})", r"**\1**") for start, end in wording.EMPHASIS),
        (r"~~[^~\n]{1,60}~~ ?|(?<=\d) \[\d\d?\]|です|입니다|\bRs\.? ?(?=\d)|\bR\$ ?", ""),
        # 三分之一, 百分之二十 and 3万5千
        (f"百分之({_NUMERAL})", lambda match: f"{numerals.written(match[1])}%"),
        (f"({_NUMERAL})分[之の]({_NUMERAL})", lambda match: "/".join(map(numerals.written, match.group(2, 1)))),
        (numerals.MIXED, lambda match: numerals.written(match[0])),
        (rf"(?<![^\W{_UNSPACED}])(?<!\d )(?<!\bal )(?<!\bau )(?<!\bpelo )(?:{wording.ANY.minus}) ?(?=\d)", "-"),
        (r"(?<![\d.])(\d+)(?:°[CF]?| degrees?)? below zero", r"-\1"),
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
        # 1.234,5 and 1.250.000
        (
            r"(?<![\d.,])\d{1,3}(?:\.\d{3})+(?:,\d\d?|\.\d{3})(?!\d)",
            lambda match: match[0].replace(".", "").replace(",", "."),
        ),
        *((rf"(\$[\d.,]{{1,9}}){sign}\b(?!\$)", rf"\1 {scale}") for sign, scale in wording.MONEY_SCALES.items()),
        # two-thirds, and 3 fourths
        (rf"\b(?:one[- ](?:{_DENOMINATORS})|(?:{_NUMERATORS}|\d{{1,3}})[- ](?:{_DENOMINATORS})s)\b", _fraction),
        *((rf"(?<=\d) and {words}\b", f" {fraction}") for words, fraction in wording.PARTS.items()),
        (r"(?<![\d/.])(\d+) and (?=[1-9]/\d)", r"\1 "),
    )
]


def plain(text: str) -> str:
    if not text.isascii():
        text = _SUPERSCRIPTS.sub(lambda match: f"^{{{match[0]}}}", _WIDE_THOUSANDS.sub(",", text).translate(_SIGNS))
        text = unicodedata.normalize("NFKC", re.sub("(?=[¼-¾⅐-⅞])", " ", text)).translate(_SIGNS)
        text = re.sub(r"(?![0-9])\d", _digit, text)
        text = re.sub(r"[^\x00-\x7f°]", lambda match: "" if unicodedata.category(match[0]) == "So" else match[0], text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text
