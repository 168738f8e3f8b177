"""Answers that are words, such as `Paris`."""

import re
import unicodedata

from mcts_core.grading import notation, wording
from mcts_core.grading.extraction import MAX_RESPONSE_CHARS, last_box, statements, without_markup
from mcts_core.grading.quantities import quantity, tidy

_WORDS = re.compile(r"[^\W\d_]{3,}|[^\x00-\u03ff\u2000-\u2bff]")
_MATHS = re.compile(
    r"[\\^_=<>+*/{}]|\b(?:sqrt|sin|cos|tan|log|exp|inf|infinity)\b|^[-$(]*\.?\d|\d[a-z]{2}|^[a-z]?(?:abc|xyz)"
)
# What may follow the answer without changing it: a reason, or a remark.
_REMARK = re.compile(r"[,;] (?:since|because|as|which|who|where|the|a|an|not)\b|\s(?:since|because)\b|\s\(|\s[-—] ")
_HEDGE = re.compile(rf"\b(?:or|maybe|perhaps|possibly|{wording.DENIALS})\b", re.IGNORECASE)


def is_words(answer: str) -> bool:
    return bool(_WORDS.search(answer)) and not _MATHS.search(answer) and not quantity(answer)


def stated_words(response: str) -> str | None:
    """The last box or statement of an answer; failing that, the last sentence, or what it sets in bold."""
    text = notation.plain(response[-MAX_RESPONSE_CHARS:])
    if found := max([*statements(text), *filter(None, [last_box(text)])], default=None):
        return found[1]
    last = re.split(r"(?<=[a-z]{3}[.!?]) +", text.strip()[-1000:].rpartition("\n")[2])[-1]
    bold = re.findall(r"\*\*(.+?)\*\*", last)
    return bold[0] if len(bold) == 1 and not _HEDGE.search(last) else last or None


def plain_words(text: str) -> str:
    """Without letter case, accents on Latin letters, punctuation and a leading article."""
    letters = re.sub(
        "(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFKD", tidy(without_markup(text)).casefold())
    )
    words = "".join(" " if unicodedata.category(sign)[0] == "P" and sign != "#" else sign for sign in letters).split()
    return " ".join(words[1:] if len(words) > 1 and words[0] in ("a", "an", "the") else words)


def same_words(answer: str, gold: str) -> bool:
    """The whole answer must be the gold one, apart from a remark after it, or "The capital is" before it."""
    head = _REMARK.split(answer)[0]
    forms = [answer]
    if not re.search(r"\b(?:or|maybe|perhaps|possibly)\b", answer) and not _HEDGE.search(head):
        forms += [
            head,
            re.split(r"\b(?:is|are|was|were|be)\b|'s\b|是", head)[-1],
            re.sub(r"^((?i:yes|no)),.*", r"\1", head),
        ]
    return plain_words(gold) in map(plain_words, forms)
