"""Which options a response to a multiple-choice question settles on."""

import re
from collections.abc import Sequence

from mcts_core.grading.answers import denials, notation, wording
from mcts_core.grading.answers.extraction import ANSWER_PHRASE, offered_box, standing_text, statements, without_markup
from mcts_core.grading.answers.quantities import tidy
from mcts_core.problems.types import LETTERS

_PHRASE = re.compile(
    ANSWER_PHRASE.pattern.removesuffix("|^(?-i:A):")
    + r"|\b(?:correct|best|right|our|my|closest|likely) (?:option|choice|selection|statement)(?: is\b| would be\b|:)"
    + r"|\banswer is(?= not \(?[A-J]\)?,? but)"
    + r"|\b(?:I|we)(?: would| will|'d|'ll)? (?:choose|pick|select|go with)\b",
    ANSWER_PHRASE.flags,
)
_LEAD = re.compile(rf"(?:[\s:*\"'$]|-(?= )|\\\(|\b(?:{wording.ANY.option}|not \(?[A-J]\)?,? but)\b)*+", re.I)
_BRACKETED = re.compile(r"[(\[]([A-Ja-j])[)\]]|([A-J])\)|([a-j])(?:\)|\.?$)")
# "A" and "I" are also words: before another word they name an option only if that word could not follow them.
_BARE = re.compile(
    r"([B-HJ])(?![\w'’]|[-.]\w)|([AI])(?![\w'’]|[-.]\w)(?! (?!(?:or|and|is|because|since|as|which)\b)[A-Z]?[a-z])"
)
_LINK = re.compile(
    rf"[\s*$\"']*+(?:[,(]? ?(?i:{wording.ANY.either}|and/or|and|und|et|y|и|和|与|と)(?!\w)|[,;/&+]|(?=[B-H]\b))"
)
_MENTION = re.compile(
    r"\(([A-J])\)|\b(?:[Oo]ption|[Cc]hoice) ([A-J])\b|(?:\bis|'s|,|\b[Ss]o) ([A-J])(?:$|,? because)"
    r"|\b([A-J]) is (?:the )?(?:correct|right|best|answer)"
)
_OR_ANOTHER = re.compile(rf"(?<!\w)(?:{wording.ANY.either}) \(?[A-J]\b")
_ITEM = re.compile(r"\s*(?:Option )?\(?[A-Ja-j][).:] ")
_DISMISSED = re.compile(
    r"\W*(?:is|are|was|does|would|ignores|can)(?: not|n't| wrong| incorrect| false| a distractor)\b"
)
_NEGATION = re.compile(
    r"\b(?:not|never|cannot|incorrect|wrong|false|distractor|ruled? out|eliminated?|excluded?)\b|n't\b"
    rf"|(?<![a-z])(?:{wording.ANY.denies}) (?:\([a-j]\)|[a-j]$)"
)


def chosen_options(response: str, choices: Sequence[str], several: bool = False) -> set[str]:
    """The letters of the last conclusion: none if there is no answer, several if it hedges.

    Where `several` are right, letters may be run together, and a hedge is no answer.
    """
    text = standing_text(response)
    if several:
        text = re.sub(r"\b[A-J]{2,}\b", lambda run: ", ".join(run[0]), text)
    letters = LETTERS[: len(choices) or None]
    options = {letter: _plain(choice) for letter, choice in zip(letters, choices, strict=False) if _plain(choice)}
    conclusions = statements(text, _PHRASE)
    if box := offered_box(text):
        conclusions = sorted([*conclusions, box], reverse=True)
    for _, sentence in conclusions:
        sentence = _plain(sentence)
        if named := _leading(sentence, letters, options) or _mentioned(sentence, letters, options):
            return set() if several and _OR_ANOTHER.search(sentence) else named
    sentences = [s for s in re.split(r"\n|(?<=[a-z)][.!?]) +", text.strip()[-5000:]) if s.strip()]
    if not sentences:
        return set()
    # With no conclusion, the last sentence decides, or else the first. Going through the options is not choosing.
    listing = sum(bool(_ITEM.match(line)) for line in text[-5000:].splitlines()) > 1
    last = re.sub(r",? (?:and )?not \(?[A-J]\)?$", "", _plain(sentences[-1]))
    if listing and _ITEM.match(text[-5000:].strip().rpartition("\n")[2]):
        return set()
    if by_letter := _mentioned(last, letters, {}) or ({last} & set(letters)):
        return by_letter
    opening = set() if listing or len(text) > 5000 else _leading(_plain(sentences[0]), letters, {})
    return opening or _mentioned(last, letters, options)


def _plain(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", tidy(without_markup(notation.plain(text))))


def _text_at(sentence: str, start: int, options: dict[str, str]) -> tuple[str, int] | None:
    """The longest option whose text stands at `start`. Letter case only decides between options, as in Tt and tt."""
    found = []
    for letter, option in options.items():
        if match := re.match(
            rf"(?:(?:an?|the) )?({re.escape(option)})(?!-?\w|[.,/]\d)", sentence[start:], re.IGNORECASE
        ):
            found.append((match.end(), match[1] == option, letter))
    return (max(found)[2], start + max(found)[0]) if found else None


def _leading(sentence: str, letters: str, options: dict[str, str]) -> set[str]:
    """The options that a sentence begins with: one, or a list joined by commas, "or" and "and"."""
    named: set[str] = set()
    place = 0
    while True:
        lead = _LEAD.match(sentence, place)
        place = lead.end() if lead else place
        marker, by_text = _BRACKETED.match(sentence, place), _text_at(sentence, place, options)
        if not marker and not (by_text and by_text[1] > place + 1):
            marker = _BARE.match(sentence, place)
        if marker and (letter := next(filter(None, marker.groups())).upper()) in letters:
            place = marker.end()
            gap = len(sentence[place:]) - len(sentence[place:].lstrip(" .:-*"))
            if (own := _text_at(sentence, place + gap, options)) and own[0] == letter:
                place = own[1]
        elif by_text:
            letter, place = by_text
        else:
            return named
        if not _DISMISSED.match(sentence, place) and not denials.is_denied(sentence, 0, place):
            named.add(letter)
        if not (link := _LINK.match(sentence, place)):
            return named
        place = link.end()


def _mentioned(sentence: str, letters: str, options: dict[str, str]) -> set[str]:
    """The options that an affirmative sentence names anywhere: by letter, or else by their whole text."""
    lowered, options = sentence.casefold(), {letter: text.casefold() for letter, text in options.items()}
    found = {
        k: text for k, text in options.items() if re.search(rf"(?<![\w.-]){re.escape(text)}(?!-?\w|\.\d)", lowered)
    }
    for text in found.values():
        lowered = lowered.replace(text, " ")
    if _NEGATION.search(lowered):
        return set()
    if named := {letter for match in _MENTION.findall(sentence) if (letter := "".join(match)) in letters}:
        return named
    return {k for k, text in found.items() if not any(text != other and text in other for other in found.values())}
