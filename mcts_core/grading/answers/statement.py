"""A stated answer of any form, for a scorer that is not ours and compares it character by character."""

import re

from mcts_core.grading.answers.extraction import ANSWER_PHRASE, MAX_RESPONSE_CHARS, last_box

# Unlike a number, such an answer may begin with any word, as in "The answer is right down down".
_AS_INSTRUCTED = re.compile(r"\bthe answer is\b(?! (?:(?:in)?correct|wrong)\b)(?:[ *]{0,4}:)?", re.IGNORECASE)
_WRAPPED = re.compile(
    r"\*\*(.+)\*\*|\*([^*]+)\*|__(.+)__|\$\$(.+)\$\$|\$([^$]+)\$|\\\((.+)\\\)|\\\[(.+)\\\]"
    r"|\\(?:boxed|fbox|text|textbf|mathbf|mathrm)\{(.+)\}|```\w*\n(.+)```|`([^`]+)`",
    re.DOTALL,
)
# Where a remark begins after an answer: a new sentence that offers no second answer, or a reason.
_REMARK = re.compile(r"(?:(?<=[.!])\s+|\s*\n\s*)(?!Or\b)(?=[A-Z][a-z]|I\b)|,? (?:because|since)\b")
MOST_WRAPPERS = 8


def readings(response: str) -> list[str]:
    """What the last announcement states, or else the last box or the whole response, without the markup around it.

    A full stop, a wrapper or a further sentence may belong to the answer, so there can be several readings.
    """
    text = response[-MAX_RESPONSE_CHARS:]
    found = (match for phrase in (ANSWER_PHRASE, _AS_INSTRUCTED) for match in phrase.finditer(text))
    if announcement := max(found, key=lambda match: (match.end(), -match.start()), default=None):
        start = announcement.start() + len(announcement[0].rstrip(" *"))
        stated = text[start:].partition("</answer>")[0].strip()
        if text[:start].rpartition("\n")[2].count("**") % 2:  # the bold began before the announcement
            stated = stated.replace("**", "", 1).strip()
    else:
        stated = box[1] if (box := last_box(text)) else text.strip()
    extents = [stated, stated.partition("\n\n")[0].strip()]
    if announcement:
        extents.append(_REMARK.split(stated, maxsplit=1)[0].removesuffix("!"))
    return list(dict.fromkeys(reading for extent in extents for reading in _unwrapped(extent) if reading))


def _unwrapped(text: str) -> list[str]:
    """The text at each step of taking its full stop and its wrappers off, from the last step back."""
    steps = []
    for _ in range(MOST_WRAPPERS):
        steps += [text, bare := text.removesuffix(".").strip()]
        if not (wrapped := _WRAPPED.fullmatch(bare)):
            break
        text = wrapped[wrapped.lastindex or 0].strip()
    return steps[::-1]
