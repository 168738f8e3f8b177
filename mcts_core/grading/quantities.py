"""Parsing an answer that is one number, with its scale and its unit."""

import functools
import re
import threading
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from text_to_num import text2num

from mcts_core.grading import wording
from mcts_core.grading.extraction import NUMBER, SCALE

_WRAPPER = re.compile(r"\\(?:text|textbf|textit|textrm|mbox|mathrm|mathbf)\s*\{([^{}]*)\}")
_DECORATION = re.compile(
    r"\\left\b|\\right\b|\\displaystyle|\\[!;:]|\\?\$|[€£¥₹₩₽]|(?:\^\{?\\circ\}?|°)(?: ?[CF]\b)?|\\degree"
)
_SYMBOLS = {"\\Omega": " Ω", "\\mu ": "µ", "−": "-", "{,}": ",", "\\dfrac": "\\frac", "\\tfrac": "\\frac"}
_ATTACHED_UNITS = "mph|min|sec|lbs|cm|mm|km|kg|mg|ml|ft|in|mi|lb|oz|hr|sq|cc|mL"
_NO_UNITS = "pi|sqrt|or|and|factorial|squared|cubed|plus|minus|times|oder|ou|или|或者?|以上|以下"
_QUANTITY = re.compile(
    rf"(?:[a-zA-Z] ?= ?)?(?P<sign>[-+]?) ?"
    rf"(?:(?:(?P<whole>\d+)(?: |(?=\\)))?(?:\\frac ?\{{(?P<a>-?\d+)\}}\{{(?P<b>\d+)\}}|(?P<c>\d+) ?/ ?(?P<d>\d+))"
    rf"|(?P<before>\d*\.\d*)\\(?:overline|bar) ?\{{?(?P<period>\d+)\}}?"
    rf"|(?P<number>{NUMBER})(?:[eE](?P<power>[-+]?\d{{1,3}}))?)"
    rf" ?(?P<percent>\\?%|percent\b)? ?(?P<scale>{SCALE})?"
    rf"(?P<unit>(?: ?(?:(?<= )(?!(?:{_NO_UNITS})\b)[^\W\d_]++|(?:{_ATTACHED_UNITS})\b)"
    rf"(?:/[a-zA-Z]+)?(?: ?\^\{{?-?[123]\}}?|[²³])?){{0,4}})"
)
_ONE_LETTER_UNITS = "mgslhtLKNJWVAΩ"
_CHINESE = re.compile("[零一二两三四五六七八九十百千]{1,9}")
_loading = threading.Lock()


@dataclass(frozen=True, slots=True)
class Quantity:
    value: Fraction
    percent: bool = False
    decimals: int = 0
    unit: str = ""


def tidy(answer: str) -> str:
    """An answer without what only affects how it looks."""
    text = functools.reduce(lambda text, change: text.replace(*change), _SYMBOLS.items(), answer)
    text = re.sub(r"\\,(?=\d)", "", _WRAPPER.sub(r" \1 ", text))
    text = re.sub(r"\\[ ,]|~", " ", _DECORATION.sub("", text))
    text = re.sub(r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}", text)
    text = re.sub(r"(?<=\d)_(?=\d{3}(?!\d))", "", text)  # 1_000
    return " ".join(text.split()).removesuffix(".").strip()


def quantity(answer: str) -> Quantity | None:
    """A single number, with its currency sign and separators left out."""
    text = re.sub(r"^[-+*/×÷x\d.,() =]+= ?", lambda match: "" if _is_sum(match[0]) else match[0], tidy(answer))
    match = _QUANTITY.fullmatch(text if re.search(r"\d", text) else _in_digits(text))
    if not match or not all(map(_may_be_unit, re.findall(r"[^\W\d_]+", match["unit"]))):
        return None
    if match["number"]:
        digits = re.sub(r",(?=\d\d?$)", ".", match["number"]).replace(",", "")
        value = Fraction(digits) * Fraction(10) ** int(match["power"] or 0)
    elif match["period"]:
        shift = 10 ** len(match["before"].partition(".")[2]) * (10 ** len(match["period"]) - 1)
        value = Fraction(f"0{match['before']}0") + Fraction(int(match["period"]), shift)
    elif denominator := int(match["b"] or match["d"]):
        value = int(match["whole"] or 0) + Fraction(int(match["a"] or match["c"]), denominator)
    else:
        return None
    scale = next(
        (size for name, size in wording.SCALES.items() if re.fullmatch(f"(?i:{name})s?", match["scale"] or "")), 1
    )
    decimals = 0 if match["power"] or match["scale"] else len((match["number"] or "").partition(".")[2])
    return Quantity(
        value * scale * (-1 if match["sign"] == "-" else 1), bool(match["percent"]), decimals, match["unit"].strip()
    )


def _is_sum(text: str) -> bool:
    """A worked sum stands for its result. Its `x` is a times sign, between two numbers."""
    return "x" not in re.sub(r"(?<=[\d)]) ?x ?(?=[\d(])", "", text)


def _in_digits(text: str) -> str:
    """With a number that it spells out at its start written in digits."""
    if chinese := _CHINESE.match(text):
        total = digit = 0
        for value in (2 if sign == "两" else int(unicodedata.numeric(sign)) for sign in chinese[0]):
            total, digit = (total + (digit or 1) * value, 0) if value >= 10 else (total, value)
        return f"{total + digit} {text[chinese.end() :]}".strip()
    words = re.sub("^(?:negative|minus) ", "", text.lower()).split()[:12]
    for length in range(len(words), 0, -1):
        for language in wording.NUMBER_WORD_LANGUAGES:
            with suppress(ValueError):
                number, rest = text2num(" ".join(words[:length]), language), words[length:]
                if len(rest) < 2 and not re.match("half|halves|third|quarter|\\w+ths?$", "".join(rest)):
                    return " ".join(["-" * text.lower().startswith(("negative ", "minus ")) + str(number), *rest])
    return text


def _may_be_unit(word: str) -> bool:
    """A word is a unit, such as `apples`. One or two letters are more often variables."""
    if len(word) > 2 or unicodedata.name(word[0], "").split()[0] not in ("LATIN", "GREEK"):
        return True
    if len(word) == 1:
        return word in _ONE_LETTER_UNITS
    return word in (*_ATTACHED_UNITS.split("|"), "of", "an") or (
        not re.fullmatch("[abcxyz]+", word) and _unit(word) is not None
    )


@functools.cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()


@functools.lru_cache(4096)
def _unit(text: str) -> Any:
    """None for what is no unit of measure."""
    # Pint's parser computes. `_QUANTITY` lets through only letters, slashes and powers up to 3.
    with _loading, suppress(Exception):
        return _registry().parse_units(re.sub("[{}]", "", re.sub(r"\bsq\b", "square", text)))
    return None


def in_unit_of(given: Quantity, expected: Quantity) -> Quantity | None:
    """None if the two measure different things. A unit that only one has, or that is no measure, is passed over."""
    if not (given.unit and expected.unit) or given.unit == expected.unit:
        return given
    if (mine := _unit(given.unit)) is None or (theirs := _unit(expected.unit)) is None or mine == theirs:
        return given
    with _loading, suppress(TypeError):
        return Quantity(Fraction(f"{_registry().convert(float(given.value), mine, theirs):.12g}"), given.percent)
    return None
