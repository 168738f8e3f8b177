"""Answers that are words, such as `Paris`."""

import re
import unicodedata

from mcts_core.grading.answers import notation, wording
from mcts_core.grading.answers.extraction import offered_box, standing_text, statements, without_markup
from mcts_core.grading.answers.quantities import quantity, tidy

_WORDS = re.compile(r"[^\W\d_]{3,}|^(?:[A-Z][a-z]|no)$|[^\x00-\u03ff\u2000-\u2bff]")
_MATHS = re.compile(
    r"[\\^_=<>+*/{}]|\b(?:sqrt|sin|cos|tan|log|exp|inf|infinity)\b(?! [a-z]{4})"
    r"|^[-$(]*\.?\d|\d[a-z]{2}|^[a-z]?(?:abc|xyz)"
)
# What may follow the answer without changing it: a reason, or a remark.
_REMARK = re.compile(r"[,;] (?:since|because|as|which|who|where|the|a|an|not)\b|\s(?:since|because)\b|\s\(|\s[-—] ")
_EITHER = r"\b(?:or|maybe|perhaps|possibly|not really)\b|或|还是"
_HEDGE = re.compile(rf"{_EITHER}|(?<![a-z])(?:{wording.ANY.denies}|unlikely|wrong)(?![a-z])", re.IGNORECASE)
_TELLING_MARKS = re.compile(r"#|(?<!\w)-(?=\d)|(?<=\d)[./](?=\d)|(?<=\w)-$")  # as in C#, -12, 1.5 and A-
# The full stop of a title or an initial ends no sentence.
_ABBREVIATION = re.compile(r"\b(St|Dr|Mrs?|Ms|Mt|[A-Z])\. (?!(?:It|This|That|The|He|She|They|We|I|In|So)\b)")


def is_words(answer: str) -> bool:
    """A number that is spelled out is none, unless it begins a name, as in `Seven Samurai`."""
    is_name = len(answer.split()) > 1 and answer.istitle()
    return bool(_WORDS.search(answer)) and not _MATHS.search(answer) and (is_name or not quantity(answer))


def stated_words(response: str) -> str | None:
    """The last box or statement of an answer; failing that, the last sentence, or what it sets in bold."""
    text = _ABBREVIATION.sub(r"\1 ", standing_text(response))
    if found := max([*statements(text), *filter(None, [offered_box(text)])], default=None):
        return found[1]
    last = re.split(r"(?<=[a-z]{3}[.!?]) +", text.strip()[-1000:].rpartition("\n")[2])[-1]
    bold = re.findall(r"\*\*(.+?)\*\*", last)
    return bold[0] if len(bold) == 1 and not _HEDGE.search(last) else last or None


def plain_words(text: str) -> str:
    """Without letter case, accents on Latin letters, punctuation and a leading article."""
    letters = re.sub(
        "(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFKD", tidy(without_markup(text)).casefold())
    )
    kept = {match.start() for match in _TELLING_MARKS.finditer(letters)}
    words = "".join(
        " " if unicodedata.category(sign)[0] == "P" and place not in kept else sign
        for place, sign in enumerate(letters)
    ).split()
    return " ".join(words[1:] if len(words) > 1 and words[0] in ("a", "an", "the") else words)


def same_words(answer: str, gold: str) -> bool:
    """The whole answer must be the gold one, apart from a remark after it, or "The capital is" before it."""
    head = _REMARK.split(answer)[0]
    forms = [answer]
    if not re.search(_EITHER, answer) and not _HEDGE.search(head):
        forms += [
            head,
            re.split(r"\b(?:is|are|was|were|be)\b|'s\b|是", head)[-1],
            re.sub(r"^((?i:yes|no)),.*", r"\1", head),
        ]
    return not {plain_words(gold), plain_words(notation.plain(gold))}.isdisjoint(map(plain_words, forms))
