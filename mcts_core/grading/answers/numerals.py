"""Numbers that are written in words, or in the numerals of Chinese, Japanese and Korean."""

import re
from contextlib import suppress
from decimal import Decimal

from text_to_num import text2num

from mcts_core.grading.answers import wording

_DIGITS = str.maketrans("零〇一二两三四五六七八九点", "001223456789.")
_POWERS = {1: "十", 2: "百백", 3: "千천", 4: "万萬만", 8: "亿億억"}
_SCALES = {sign: 10**power for power, signs in _POWERS.items() for sign in signs}
_SCALE = f"(?!千[克米瓦卡]|百分)[{''.join(_SCALES)}]"  # 千米 is a kilometre
_DIGIT = "[零〇一二两三四五六七八九]"
SPELLED = rf"(?:{_DIGIT}|{_SCALE}){{1,12}}+(?:点{_DIGIT}{{1,9}})?"
MIXED = rf"(?<![\d.,])(?:\d{{1,9}}(?:,\d{{3}})?(?:\.\d{{1,9}})? ?(?:{_SCALE}){{1,3}}){{1,4}}(?:\d{{1,4}}(?![\d.]))?"


def value(numeral: str) -> Decimal:
    """What stands left of the largest scale counts it, and what stands right of it is added."""
    if not (largest := max((sign for sign in numeral if sign in _SCALES), key=_SCALES.__getitem__, default="")):
        return Decimal("0" + re.sub("[ ,]", "", numeral.translate(_DIGITS)))
    count, _, rest = numeral.rpartition(largest)
    return (value(count) if count else 1) * _SCALES[largest] + value(rest)


def written(numeral: str) -> str:
    return f"{value(numeral).normalize():f}"


def in_digits(text: str) -> str:
    """With a number that it spells out at its start written in digits."""
    if numeral := re.match(SPELLED, text):
        return f"{written(numeral[0])} {text[numeral.end() :]}".strip()
    unsigned = re.sub(f"^(?:{wording.ANY.minus}) ", "", text.lower())
    words = unsigned.split()[:12]
    for length in range(len(words), max(0, len(words) - 2), -1):  # one more word may be its unit
        for language in wording.NUMBER_WORD_LANGUAGES:
            with suppress(ValueError):
                number, rest = text2num(" ".join(words[:length]), language), words[length:]
                if not re.match("half|halves|third|quarter|\\w+ths?$", "".join(rest)):
                    return " ".join([str(number) if unsigned == text.lower() else f"-{number}", *rest])
    return text
