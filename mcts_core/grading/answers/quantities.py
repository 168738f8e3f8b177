"""Parsing an answer that is one number, with its scale and its unit."""

import functools
import re
import threading
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from mcts_core.grading.answers import numerals, wording

# A comma marks decimals where it cannot mark thousands.
_DECIMAL_COMMA = r"\d+,(?:\d\d?|\d{4,})|0,\d{3}"
NUMBER = rf"(?<![\d,(\[])(?:{_DECIMAL_COMMA})(?![\d)\]]|[,.]\d)|(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_ONE_SCALE = rf"(?i:(?:{'|'.join(wording.SCALES)})s?(?!\w))"
SCALE = rf"{_ONE_SCALE}(?: {_ONE_SCALE})?"
_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm)?|mbox|math(?:rm|bf)|boldsymbol|bm|underline|(?:text)?color ?\{\w+\})\s*\{([^{}]*)\}"
)
# Signs that `tidy` drops, and the units that they stand for.
_SIGNED_UNITS = {
    r"(?:°|\\circ\}?) ?(?:\\\w+\{ ?)?C\b": "degC",
    r"(?:°|\\circ\}?) ?(?:\\\w+\{ ?)?F\b": "degF",
    r"\\\$|^-?\$[^$]*$": "dollar",
}
_DECORATION = re.compile(
    r"\\left\b|\\right\b|\\displaystyle|\\[!;:]|\\?\$|[€£¥₹₩₽]|(?:\^\{?\\circ\}?|°)(?: ?[CF]\b)?|\\degree"
)
_SYMBOLS = {
    "\\Omega": " Ω",
    "\\mu\\text{": "\\text{µ",
    "\\mu ": "µ",
    "−": "-",
    "{,}": ",",
    "\\dfrac": "\\frac",
    "\\tfrac": "\\frac",
}
_ATTACHED_UNITS = "mph|min|sec|lbs|cm|mm|km|kg|mg|ml|ft|in|mi|lb|oz|hr|sq|cc|mL|[kMGT]B|[kMG]?Hz|k[JWN]|V"
_NO_UNITS = f"pi|sqrt|and|factorial|squared|cubed|plus|minus|times|{wording.ANY.either}|{wording.ANY.denies_after}"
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
    text = re.sub(r"(?<=\d)(?:\^ ?\{? ?(?:st|nd|rd|th)\b ?\}?)", "", text)
    return " ".join(text.split()).removesuffix(".").strip()


def quantity(answer: str) -> Quantity | None:
    """A single number, with its currency sign and separators left out."""
    text = re.sub(r"^[-+*/×÷x\d.,() =]+= ?", lambda match: "" if _is_sum(match[0]) else match[0], tidy(answer))
    text = re.sub(
        r"(?<=\d) \((?![abcxyz]+\))([^\W\d_]{2,}(?: [^\W\d_]+)*|[^\x00-\u03ff])\)$", r" \1", text
    )  # 9 (pears)
    match = _QUANTITY.fullmatch(text if re.search(r"\d", text) else numerals.in_digits(text))
    if not match or not all(map(may_be_unit, re.findall(r"[^\W\d_]+", match["unit"]))):
        return None
    if match["number"]:
        digits = match["number"].replace(",", "." if has_decimal_comma(match["number"]) else "")
        value = Fraction(digits) * Fraction(10) ** int(match["power"] or 0)
    elif match["period"]:
        shift = 10 ** len(match["before"].partition(".")[2]) * (10 ** len(match["period"]) - 1)
        value = Fraction(f"0{match['before']}0") + Fraction(int(match["period"]), shift)
    elif denominator := int(match["b"] or match["d"]):
        value = int(match["whole"] or 0) + Fraction(int(match["a"] or match["c"]), denominator)
    else:
        return None
    for word in (match["scale"] or "").split():
        value *= next(size for name, size in wording.SCALES.items() if re.fullmatch(f"(?i:{name})s?", word))
    decimals = 0 if match["power"] or match["scale"] else len((match["number"] or "").partition(".")[2])
    unit = match["unit"].strip() or next((unit for sign, unit in _SIGNED_UNITS.items() if re.search(sign, answer)), "")
    return Quantity(-value if match["sign"] == "-" else value, bool(match["percent"]), decimals, unit)


def has_decimal_comma(number: str) -> bool:
    return bool(re.fullmatch(f"-?(?:{_DECIMAL_COMMA})", number))


def _is_sum(text: str) -> bool:
    """A worked sum stands for its result. Its `x` is a times sign, between two numbers."""
    return "x" not in re.sub(r"(?<=[\d)]) ?x ?(?=[\d(])", "", text)


def may_be_unit(word: str) -> bool:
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

    registry: Any = pint.UnitRegistry()
    registry.define("dollar = [money]")
    return registry


@functools.lru_cache(4096)
def _unit(text: str) -> Any:
    """None for what is no unit of measure."""
    if re.fullmatch("(?i)degrees?", text):  # of an angle, or of either temperature
        return None
    text = text.lower() if text.istitle() and len(text) > 3 else text
    text = next((unit for unit, names in wording.UNITS.items() if re.fullmatch(f"(?i){names}", text)), text)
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
    with _loading, suppress(TypeError, ValueError, OverflowError):
        return Quantity(Fraction(f"{_registry().convert(float(given.value), mine, theirs):.12g}"), given.percent)
    return None
