"""Comparing two maths answers. Plain numbers and equal texts are settled here; the rest needs math-verify."""

import re
from dataclasses import dataclass
from fractions import Fraction

from mcts_core.grading.extraction import MAX_ANSWER_CHARS, NUMBER

FLOAT_NOISE = Fraction(1, 10**12)
MIN_ROUNDED_DIGITS = 4  # a decimal this long may stand for a fraction that never ends

_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NAMES = "zero one two three four five six seven eight nine ten eleven twelve"
_SMALL_NUMBERS = {name: str(value) for value, name in enumerate(_NAMES.split())}
_WRAPPER = re.compile(r"\\(?:text|textbf|textit|textrm|mbox|mathrm|mathbf)\s*\{([^{}]*)\}")
_DECORATION = re.compile(
    r"\\left\b|\\right\b|\\displaystyle|\\[!,;:]|\\?\$|[€£¥₹₩₽]|(?:\^\{?\\circ\}?|°)(?: ?[CF]\b)?|\\degree"
)
_SHORT_UNITS = "mph|min|sec|lbs|cm|mm|km|kg|mg|ml|ft|in|mi|lb|oz|hr|sq|cc|mL"
_QUANTITY = re.compile(
    rf"(?:[a-zA-Z] ?= ?)?(?P<sign>[-+]?) ?"
    rf"(?:(?:(?P<whole>\d+)(?: |(?=\\)))?(?:\\frac ?\{{(?P<a>-?\d+)\}}\{{(?P<b>\d+)\}}|(?P<c>\d+) ?/ ?(?P<d>\d+))"
    rf"|(?P<number>{NUMBER})(?:[eE](?P<power>[-+]?\d{{1,3}}))?)"
    rf" ?(?P<percent>\\?%|percent\b)? ?(?P<scale>{'|'.join(_SCALES)})?"
    rf"(?P<unit>(?: ?(?:(?<= )(?!pi\b|sqrt|or\b|and\b|factorial)[a-zA-Z]{{3,}}+|(?:{_SHORT_UNITS})\b|(?<= )[mgsLh]\b)"
    rf"(?:/[a-z]+)?(?:\^\{{?[23]\}}?|[²³])?){{0,4}})"
)


@dataclass(frozen=True, slots=True)
class Quantity:
    value: Fraction
    percent: bool = False
    decimals: int = 0


def tidy(answer: str) -> str:
    """An answer without what only affects how it looks."""
    text = answer.replace("−", "-").replace("{,}", ",").replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")
    text = _DECORATION.sub("", _WRAPPER.sub(r" \1 ", text)).replace("\\ ", " ").replace("~", " ")
    text = re.sub(r"(?<=\d)_(?=\d{3}(?!\d))", "", text)  # 1_000
    return " ".join(text.split()).removesuffix(".").strip()


def quantity(answer: str) -> Quantity | None:
    """A single number, with its currency sign, separators and units left out."""
    text = tidy(answer)
    text = re.sub(r"^[-+*/×÷x\d.,() =]+= ?", "", text)  # a worked sum stands for its result
    match = _QUANTITY.fullmatch(_SMALL_NUMBERS.get(text.lower(), text))
    if not match:
        return None
    if match["number"]:
        value = Fraction(match["number"].replace(",", "")) * Fraction(10) ** int(match["power"] or 0)
    elif denominator := int(match["b"] or match["d"]):
        value = int(match["whole"] or 0) + Fraction(int(match["a"] or match["c"]), denominator)
    else:
        return None
    value *= _SCALES.get(match["scale"], 1) * (-1 if match["sign"] == "-" else 1)
    decimals = 0 if match["power"] or match["scale"] else len((match["number"] or "").partition(".")[2])
    return Quantity(value, bool(match["percent"]), decimals)


def canonical(answer: str) -> str:
    """Equal for answers that are plainly the same, which is how votes are counted."""
    if number := quantity(answer):
        return str(number.value)
    text = tidy(answer).replace(" ", "")
    return text.strip("()").casefold() if re.fullmatch(r"\([A-Z]\)|[A-Z]|[A-Za-z]{3,}", text) else text


def compare_plainly(answer: str, gold: str) -> bool | None:
    """Whether the two are equal; None if that takes algebra."""
    if max(len(answer), len(gold)) > MAX_ANSWER_CHARS:
        return answer == gold
    given, expected = quantity(answer), quantity(gold)
    if given and expected:
        if given.percent == expected.percent:
            return _same(given, expected)
        share, plain = (given, expected) if given.percent else (expected, given)
        return _same(share, plain) or _same(Quantity(share.value / 100, decimals=share.decimals + 2), plain)
    if canonical(answer) == canonical(gold):
        return True
    if re.fullmatch(r"\d\d?:[0-5]\d(?: ?[ap]\.?m\.?)?", tidy(gold), re.IGNORECASE):  # a time of day is not a ratio
        return tidy(gold).lstrip("0").startswith(tidy(answer).lstrip("0")) and ":" in answer
    if re.fullmatch(r"[A-Za-z]{3,}(?: [A-Za-z]+)*", tidy(gold)) and re.search(r"\\text|^[^\\]*$", gold):
        # As algebra, words would be products of letters, and anagrams would be equal.
        return bool(re.match(rf"{tidy(gold)}\b(?!.*\bor\b)", tidy(answer), re.IGNORECASE))
    return None


def _same(first: Quantity, second: Quantity) -> bool:
    if first.value == second.value:
        return True
    for decimal, exact in ((first, second.value), (second, first.value)):
        if decimal.decimals >= 10 and abs(decimal.value - exact) <= FLOAT_NOISE * abs(exact):
            return True
        digits = abs(decimal.value) * 10**decimal.decimals
        endless = (exact * 10**10).denominator > 1
        long_enough = decimal.decimals >= 2 and digits >= 10 ** (MIN_ROUNDED_DIGITS - 1)
        if endless and long_enough and round(exact, decimal.decimals) == decimal.value:
            return True
    return False
