"""Comparing two maths answers. Plain numbers and equal texts are settled here; the rest needs math-verify."""

import re
from fractions import Fraction

from mcts_core.grading.answers import wording
from mcts_core.grading.answers.extraction import MAX_ANSWER_CHARS
from mcts_core.grading.answers.quantities import Quantity, has_decimal_comma, in_unit_of, quantity, tidy
from mcts_core.grading.answers.words import is_words, same_words

FLOAT_NOISE = Fraction(1, 10**12)
MIN_ROUNDED_DIGITS = 4  # a decimal this long may stand for a fraction that never ends

_LABELLED = re.compile(r"\(([A-E])\) ?(?![(+*/^=,])(.*)")
_TIME = re.compile(r"0?(\d\d?:[0-5]\d(?::[0-5]\d)?)(?: ?([ap])\.? ?m\.?)?", re.IGNORECASE)
_IN_BASE = re.compile(r"([\dA-F.]+) ?_\{?\(?(\d+)\)?\}?")
_NUMBER_AND_WORDS = re.compile(r"-?[\d.,]+ (?!pi$)[A-Za-z ]+")
_EMPTY_SET = re.compile(r"\\(?:emptyset|varnothing)|∅|\\?\{ ?\\?\}")
_SET, _ORDERED = re.compile(r"\\?\{[^|:()\[\]]*,[^|:()\[\]]*\}"), re.compile(r"[(\[][^()\[\]]*,[^()\[\]]*[)\]]")
_APPLIED = re.compile(r"[_^]\{[^{}]*\}|[_^]\w|(?<=[A-Za-z])\([^()]*\)|\\frac\{[^{}]*\}\{[^{}]*\}|\\[a-zA-Z]+")


def without_labels(answer: str, gold: str) -> tuple[str, str]:
    """`(C) 12` is compared by its value, or by its letter with a side that has only that."""
    given, expected = (_LABELLED.fullmatch(tidy(side)) for side in (answer, gold))
    letters = [side[1] if side else tidy(text) for side, text in ((given, answer), (expected, gold))]
    have_letters = (given or expected) and all(re.fullmatch("[A-E]", letter) for letter in letters)
    if have_letters and (letters[0] != letters[1] or not (given and given[2] and expected and expected[2])):
        return letters[0], letters[1]
    return given[2] if given and given[2] else answer, expected[2] if expected and expected[2] else gold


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
    if expected and has_decimal_comma(tidy(gold)):  # as a gold answer, `2,5` is a list
        return True if tidy(answer) == tidy(gold) else None
    if given and expected:
        return _equal(given, expected)
    if expected and (others := _alternatives(answer)):  # "2 hours or 120 minutes" is one answer, said twice
        return _equal(others[0], expected) and all(_restates(other, others[0]) for other in others)
    if expected and _NUMBER_AND_WORDS.fullmatch(tidy(answer)):  # math-verify would drop words that are no unit
        return False
    if canonical(answer) == canonical(gold):
        return True
    answer, gold, is_formula = tidy(answer), tidy(gold), "\\" in gold and "\\text" not in gold
    if time := _TIME.fullmatch(gold):  # not a ratio
        stated = _TIME.fullmatch(answer)
        return bool(
            stated and stated[1] == time[1] and (not (stated[2] and time[2]) or stated[2].lower() == time[2].lower())
        )
    if (written := _IN_BASE.fullmatch(gold)) and (also := _IN_BASE.fullmatch(answer)):
        return written.groups() == also.groups()
    if any(_SET.fullmatch(one) and _ORDERED.fullmatch(other) for one, other in ((answer, gold), (gold, answer))):
        return False
    if _EMPTY_SET.fullmatch(gold):
        return bool(_EMPTY_SET.fullmatch(answer))
    if is_words(gold) and not is_formula:  # as algebra, words would be products of letters, and anagrams equal
        return same_words(answer, gold)
    return False if "=" not in gold and _is_equation(answer) else None


def _alternatives(answer: str) -> list[Quantity]:
    parts = [quantity(part.strip("( )")) for part in re.split(f",? (?:{wording.ANY.either}) ", answer)]
    return list(filter(None, parts)) if all(parts) else []


def _restates(other: Quantity, first: Quantity) -> bool:
    """The same amount, or a fraction's rounded decimal."""
    is_rounded = other.decimals > 1 and not first.decimals and round(first.value, other.decimals) == other.value
    return is_rounded or _equal(other, first)


def _equal(stated: Quantity, expected: Quantity) -> bool:
    if not (given := in_unit_of(stated, expected)):
        return False
    if given.percent == expected.percent:
        return _same(given, expected)
    share, plain = (given, expected) if given.percent else (expected, given)
    return _same(share, plain) or _same(Quantity(share.value / 100, decimals=share.decimals + 2), plain)


def _is_equation(answer: str) -> bool:
    """Whether its left side is one to solve, as in `2x-5=0`, and not a name for the result, as in `f(2) = 0`."""
    left = _APPLIED.sub("", answer.rpartition("=")[0].rpartition(",")[2].rpartition("=")[2])
    return bool(
        re.search(r"\d", left)
        and re.search("[a-zA-Z]", left)
        and re.search(r"[-+]|\d[a-zA-Z]", left)
        and not re.search(" or | and |[<>]", answer)
    )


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
