"""Comparing two maths answers by algebra, with math-verify. It may take any time, so only a grader process calls it."""

import re
import string
from dataclasses import replace
from typing import Any

ROUNDING_ERROR = 1e-4  # relative; allowed only where a side is written as a decimal
_UPRIGHT = r"\\(?:text|mbox|mathrm|textrm) ?\{"
_LETTERS = re.compile(rf"(?:{_UPRIGHT}|\\(?:begin|end|mathbb)\{{)[^{{}}]*\}}|\\[A-Za-z]+|([A-Za-z])")
_TEXT_UNIT = re.compile(rf"(?<=\S)(?:(?:\\[ ,;]|[ ~/])*{_UPRIGHT}[^{{}}]*\}}(?:\^\{{?-?\d\}}?)?)+$")
# One or two letters are more often variables, as in `2\pi h`.
_PLAIN_UNIT = re.compile(r"(?: (?:[A-Za-z]{3,}|[ckm]m|kg|ft|in|sq))+(?:/[a-z]+)?(?:\^\{?[23]\}?)?$")


def equivalent(answer: str, gold: str) -> bool:
    """A last word can be a unit only if the rest, and the other side, hold no variable."""
    answer, gold = _with_cases_apart(answer, gold)
    bare = _PLAIN_UNIT.sub("", re.sub(r"(?<=[\d})]) m$", "", answer)), _PLAIN_UNIT.sub("", gold)
    if _verified(answer, gold):
        return True
    return bare != (answer, gold) and all(_parse(side)[0].is_number for side in bare) and _verified(*bare)


def _with_cases_apart(*sides: str) -> list[str]:
    """To math-verify R is r. Where one side has both, the capital becomes a letter that neither side has."""
    found = [set(_LETTERS.findall(side)) for side in sides]
    doubled = sorted({letter for own in found for letter in own if letter.isupper() and letter.lower() in own})
    spare = sorted(set(string.ascii_lowercase) - set("deio") - {letter.lower() for own in found for letter in own})
    renamed = dict(zip(doubled, spare, strict=False))
    return [_LETTERS.sub(lambda match: renamed.get(match[1], match[0]), side) for side in sides]


def _verified(answer: str, gold: str) -> bool:
    from math_verify import verify

    given, expected = _union(answer) or _parse(answer), _union(gold) or _parse(gold)
    if not verify(expected, given, timeout_seconds=None, allow_set_relation_comp=True):
        return False
    return "%" in answer + gold or _numerically_close(given[0], expected[0])


def _union(text: str) -> list[Any]:
    """`x < 1 or x > 4`, as a set."""
    import sympy

    parts = re.split(r"\\text ?\{ ?or ?\}| or |\\lor\b", text)
    if len(parts) < 2 or not all(re.search(r"[<>≤≥]|\\[lg]eq?\b", part) for part in parts):
        return []
    return [sympy.Union(*(_parse(part)[0].as_set() for part in parts))]


def _parse(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    text = re.sub(rf"{_UPRIGHT} ?([ei]) ?\}}|\{{\\rm ([ei])\}}", r" \1\2", text)  # constants, and no units
    text = re.sub(rf",? ?{_UPRIGHT},? ?(?:or|and) ?\}}", ", ", text)
    text = re.sub(r"\\sqrt ?(\d)", r"\\sqrt{\1}", _TEXT_UNIT.sub("", text.strip()))
    text = re.sub(r"(?:\\|(?<![a-z]))sqrt ?\(([^()]*)\)", r"\\sqrt{\1}", text.replace("**", "^"))
    text = re.sub(r"(?<![\\a-z])(ln|log|(?:arc)?(?:sin|cos|tan))(?= ?[(\d_])", r"\\\1", text)
    text = re.sub(r"(?<![\\a-z])exp\(([^()]*)\)", r"e^{\1}", text)
    text = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)e([-+]?\d{1,3})\b", lambda m: f"{m[1]} \\times 10^{{{m[2]}}}", text)
    text = re.sub(r"√\(?(\w+)\)?", r"\\sqrt{\1}", text)
    text = re.sub(r"(?<![\\a-z])pi\b|π", r"\\pi ", text).replace("∞", "\\infty ").replace("∪", "\\cup ")
    text = re.sub(r",? (?:or|and) ", ", ", text).replace("\n", " ")
    config = LatexExtractionConfig(boxed_match_priority=0)
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))  # 3t is no ton
    return [_with_like_symbols(found) for found in parse(f"$\\boxed{{{text}}}$", [config], parsing_timeout=None)]


def _with_like_symbols(found: Any) -> Any:
    """math-verify takes variables for complex where it spots an `i`, which it does in only some spellings."""
    import sympy

    unreal = [symbol for symbol in getattr(found, "free_symbols", ()) if not symbol.is_real]
    return found.xreplace({symbol: sympy.Symbol(symbol.name, real=True) for symbol in unreal}) if unreal else found


def _numerically_close(given: Any, expected: Any) -> bool:
    """math-verify's tolerance is absolute, so to it any two tiny numbers are equal."""
    import sympy

    if not all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite for side in (given, expected)):
        return True
    decimal = given.has(sympy.Float) or expected.has(sympy.Float)
    first, second = given.evalf(60), expected.evalf(60)
    error, size = abs(first - second), max(abs(first), abs(second))
    if first == 0 or second == 0:
        return bool(error < 1e-55 and not (given.is_nonzero or expected.is_nonzero))
    return bool(error <= (ROUNDING_ERROR if decimal else 1e-50) * size)
