"""Finding the final answer in a response, without knowing the right one.

Grading has four stages: `notation` unifies spelling, this module finds the statement that `denials` leaves standing,
`quantities` parses it, and `maths`, `words` or `choice` compares it. What varies by language is in `wording`.
"""

import re
from collections.abc import Callable

from mcts_core.grading.answers import denials, notation, wording
from mcts_core.grading.answers.quantities import NUMBER, SCALE, may_be_unit, quantity

MAX_RESPONSE_CHARS = 100_000  # only the end of a longer response is read
MAX_ANSWER_CHARS = 1_000

ANSWER_PHRASE = re.compile(
    r"(?<!wrong )(?<!incorrect )\banswer(?: (?:to|for|of) [^.\n]{1,60}?| choice| option)?"
    r" (?:is|are|would be|will be|should be|must be|has to be)\b"
    r"(?! (?:not|in|correct|incorrect|wrong|right)\b)[ *]{0,4}:?"
    r"|\banswer[ *\"]{0,4}[:=]|<answer>|^#{1,4} {0,2}(?:final )?answer\b:?|^(?-i:A):",
    re.IGNORECASE | re.MULTILINE,
)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*")
_BOX = re.compile(rf"\\(?:{wording.BOXES})" + r"\s{0,3}(?:\{|(?<=\s)([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(
    r"(?:\n *(?:[-*•]|\d\d?[.)]) |\*\*|[\s$,;]|\\[()\[\],;]|\\q?quad|\\text\{|\}|\bor, [a-z ]{1,30},"
    rf"|\b(?:{wording.ANY.either}|and)\b|\b[a-z](?:_\{{?\w\}}?)? ?=){{0,30}}"
)
_OR = rf"[\s$*]*,? (?:{wording.ANY.either}) "
_OR_AFTER_BOX = re.compile(
    rf"(?:[$*]|\\[)\]])*((?: [^\W\d]+){{0,2}}?){_OR}(.+?)(?:\.(?!\d)|,? (?:if|since|because)\b|$)", re.M
)
_OR_BEFORE_BOX = re.compile(rf"(?:either )?([^\n]+?){_OR}(?:[$*]|\\[(\[]|[a-z] ?= ?)*\\(?:{wording.BOXES})\b")
_ASSIGNMENT = rf"(?<![\w\\])[a-z](?:_\w)? ?= ?-?(?:{NUMBER})(?:/\d+)?"
_ASSIGNMENTS = re.compile(rf"(?:{_ASSIGNMENT}(?:,? and |, ?)){{1,9}}{_ASSIGNMENT}(?=\.?$)")
# A dollar sign before a digit closes nothing, which keeps "$5 and $6" out of maths mode.
MATHS = re.compile(
    r"\$\$([^$]{1,1000})\$\$|\\\[(.{1,1000}?)\\\]|\\\((.{1,1000}?)\\\)"
    r"|(?<!\\)\$(?!\d[^$]{0,1000}\s\$)((?:\\\$|[^$\n]){1,1000}?)(?<!\\)\$(?!\d)",
    re.DOTALL,
)
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])[ \t]+(?=[A-Z])")
_SIGN = r"(?<![\w)])(?:(?:[±∓]|\\pm|\+/-) ?|[-−])"
_AMOUNT = rf"(?:{_SIGN})?(?:\\?\$-?)?(?:\d+ (?=\d+/\d))?(?:{NUMBER})(?:[eE][-+]?\d{{1,3}}\b|/\d+|:\d+)?"
_QUANTITY = rf"{_AMOUNT}(?: ?(?:\\?%|percent\b|{SCALE}))?"
_UNIT = re.compile(r" ?(?i:[ap]\.?m)\b| ?°[CF]?| (?:(?:square|cubic|sq) )?([^\W\d_]+)(?:/[a-zA-Z]+)?(?:\^\{?[23]\}?)?")
_QUANTITIES = re.compile(rf"{_QUANTITY}(?:(?: [^\W\d]+){{0,5}},? (?:{wording.ANY.either}) {_QUANTITY}){{0,9}}")
_IN_A_NAME = re.compile(r"(?:[A-Z][a-z]?|[A-Za-z][_^]\{?)$")  # CO2 and cm^3
_TERM = (
    r"(?:[\d(){}π√]|\.\d|\\(?:pi|sqrt|frac)|\b(?:sqrt|ln|log|sin|cos|tan|exp)(?=\()|(?<![A-Za-z'])[a-z](?![A-Za-z]))++"
)
_EXPRESSION = re.compile(rf"\(-?[\d./]+(?:, -?[\d./]+)+\)|-?{_TERM}(?: ?[-+*/×^] ?{_TERM})*+")
_JOINED = re.compile(rf" (?:(?!(?:{wording.PREPOSITIONS}) )[^\W\d]+|out of|\w+ied by|divided by|to the power of) \d")
_LISTED = re.compile(r",? and |, ?| to | (?:hours?|feet|foot|pounds?|minutes?|dollars?) (?:and )?")
_CONNECTIVE = re.compile(r"[ ,;]*(?:or|and)?[ ,]*")
_WORD = re.compile(
    r"(?<![\\A-Za-z\d])(?!(?:sqrt|sin|cos|tan|log|exp|and|inf)\b)[A-Za-zÀ-ÖØ-öø-ɏ]{3,}|[\u0400-\u1fff\u3040-\ud7af]+"
)
_SHORT_WORD = re.compile(r"(?<![\\\w])(?:is|be|as|so|to|of|it|we|he) ", re.IGNORECASE)
_TEXT_COMMAND = re.compile(r"\\(?:text|mbox|mathrm|textbf|begin|end)\s?\{[^{}]*\}")
_REASON = re.compile(r",? (?:since|because|when|as|which|where|after)\b| \((?=.*\)$)")
_CLAUSE_END = re.compile(r"(?<!\\)[;:,]$")
_BOLD = re.compile(r"\*\*([^*]*\d[^*]*)\*\*")
_ALGEBRA = re.compile(r"[\\^√π]|\d[a-z]\b|\d ?[-+] ?[a-z\d]")
_MARKUP = re.compile(r"</?answer>|\*\*(?!\d)|(?<!\d)\*\*|__|[`\"“”]|^≈|^\*|\*(?=\.?$)")
_LINKS = re.compile(f"and|plus|minus|times|[a-z]?[aeiou]|of|to|it|{wording.PREPOSITIONS}|{wording.ANY.either}")
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]{0,200}>>")


def without_calculator_notes(text: str) -> str:
    return _CALCULATOR_NOTE.sub("", text)


def states_answer(text: str) -> bool:
    hashes = _HASHES.search(text)
    return bool(ANSWER_PHRASE.search(text) or _BOX.search(text) or (hashes and not _WORD.search(text, hashes.end())))


def without_markup(text: str) -> str:
    return _MARKUP.sub("", text.strip()).strip().removesuffix(".").strip()


def last_box(text: str) -> tuple[int, str] | None:
    """Where the last box ends, and what it holds. Boxes side by side are one answer: a list."""
    boxes: list[str] = []
    end = following = -1
    for opening in reversed(list(_BOX.finditer(text))[-20:]):
        close = opening.end() if opening[1] else _closing_brace(text, opening.end())
        content = opening[1] or text[opening.end() : close - 1].strip()
        if close < 0 or not content:
            continue
        if denials.is_denied(text, opening.start(), close) or (
            boxes and not _BETWEEN_BOXES.fullmatch(text[close:following])
        ):
            break
        boxes.insert(0, content)
        end, following = max(end, close), opening.start()
    return (end, ", ".join(dict.fromkeys(boxes))) if boxes else None


def offered_box(text: str, is_value: Callable[[str], bool] = bool) -> tuple[int, str] | None:
    """`last_box`, joined by "or" to any value that its sentence offers beside it."""
    if not (box := last_box(text)):
        return None
    end, content = box
    after = _OR_AFTER_BOX.match(text, end, end + MAX_ANSWER_CHARS)
    stated = next(
        (sentence for start, sentence in statements(text) if start < end <= text.find(sentence, start) + len(sentence)),
        "",
    )
    before = _OR_BEFORE_BOX.match(stated)
    others = [MATHS.sub(_formula, found[found.re.groups]) for found in (before, after) if found]
    others = [without_markup(other).strip("$") for other in others if is_value(other) and not _BOX.search(other)]
    if not others:
        return box
    unit = _UNIT.match(text[end : end + 40].lstrip("$"))
    with_unit = content + unit[0] if unit and unit[1] and not _LINKS.fullmatch(unit[1]) else content
    return end, " or ".join([with_unit, *others])


def _is_rival(value: str, boxed: str) -> bool:
    """Not so a remark, or a decimal that stands for a formula."""
    is_decimal = re.match(r"-?\d*\.\d", value) and not quantity(boxed)
    return (
        bool(re.match(r"[-$(]*(?:[\d\\√π.]|[a-z] ?=)", value)) and not is_decimal and not value.startswith("\\approx")
    )


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start, start + MAX_ANSWER_CHARS):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.end()
    return -1


def statements(text: str, phrase: re.Pattern[str] = ANSWER_PHRASE) -> list[tuple[int, str]]:
    """Where each statement of an answer begins, and the sentence that it states; the last comes first."""
    starts = [match.end() for match in phrase.finditer(text)]
    for match in _HASHES.finditer(text):
        line, _, rest = text[match.end() : match.end() + MAX_ANSWER_CHARS].partition("\n")
        if not rest.strip() or not _WORD.search(line):  # else it is a Markdown heading
            starts.append(match.end())
    found = []
    for start in sorted(starts, reverse=True)[:20]:
        rest = text[start : start + MAX_ANSWER_CHARS].lstrip(" \t\r\n*:")
        if re.match(r"1[.)] +[A-Z]", rest) and "\n" in text[start : start + 4]:
            continue  # a heading, and then the first item of a list
        display = MATHS.match(rest)
        end = _SENTENCE_END.search(rest, display.end() if display else 0)
        if (sentence := rest[: end.start() if end else None].strip(" \t\r*")) and not denials.is_doubted(text, start):
            found.append((start, sentence))
    return [(start, sentence) for start, sentence in found if not denials.is_supposed(text, start)] or found


def standing_text(response: str) -> str:
    """The part of a response that is read for its answer, in plain notation."""
    return denials.after_retraction(notation.plain(without_calculator_notes(response[-MAX_RESPONSE_CHARS:])))


def final_answer(response: str) -> str | None:
    """The last boxed or stated answer; failing that, the last formula or number."""
    text = standing_text(response)
    alone, remarks = last_box(text), []
    box = alone and offered_box(text, lambda value: _is_rival(value, alone[1]))
    found = statements(text)
    for start, sentence in found:
        if box and start < box[0]:
            break
        if denials.is_bound(sentence):
            # A proof goes on to show that the answer "is at least" the one that it has stated, or "is divisible by".
            if not box and (start == found[-1][0] or denials.is_denial(sentence)):
                return None
            continue
        if not _opens_with_value(sentence) or (box and _is_prose(sentence)):
            remarks.append((start, sentence))  # about the answer, or before the working: "this answer is reasonable"
        elif answer := _stated(sentence):
            return answer
    if box:
        return box[1]
    for start, sentence in remarks[:1]:
        working = text[start:].partition(sentence)[2]
        if not re.search(r"\d", working):
            return _stated(sentence)
    return _bare(text.strip())


def _opens_with_value(sentence: str) -> bool:
    plain = re.sub(
        r"^(?:about|approximately|exactly|either|therefore|then|just|simply|actually) ", "", without_markup(sentence)
    )
    return not _is_prose(plain.partition(" ")[0] + " ")


def _is_prose(text: str) -> bool:
    outside = _TEXT_COMMAND.sub("", MATHS.sub("", text))
    return bool(_WORD.search(outside) or _SHORT_WORD.search(outside))


def _formula(match: re.Match[str]) -> str:
    return next(group for group in match.groups() if group).strip()


def _stated(sentence: str) -> str | None:
    leads, bold = _opens_with_value(sentence), _BOLD.findall(f"{sentence}**" if sentence.count("**") % 2 else sentence)
    denied = [denials.is_denied(sentence, *number.span()) for number in _values(sentence)]
    if denied and all(denied) and not re.search("[<>≤≥]", sentence):  # an inequality can be the answer
        return None
    sentence = without_markup(_CLAUSE_END.sub("", bold[-1] if bold and not leads else sentence))
    sentence = (
        re.sub(r"(?<=[\w)}]) ?(?<!^[a-zA-Z] )(?<!^[a-zA-Z])(?:≈|\\approx)[^$]*$|(?<=[\w%])!+$", "", sentence)
        .replace("≈", "=")
        .strip()
    )
    if leads and (reason := _REASON.search(sentence)) and re.search(r"[\w$%]$", sentence[: reason.start()]):
        sentence = sentence[: reason.start()]
    formulas, numbers = list(MATHS.finditer(sentence)), _values(sentence)
    if formulas and not (leads and numbers and numbers[0].end() < formulas[0].start()):
        listed = [formulas[0]]
        for formula in formulas[1:]:
            if _CONNECTIVE.fullmatch(sentence[listed[-1].end() : formula.start()]):
                listed.append(formula)
            elif not leads:
                listed = [formula]
        scale = re.match(r" ?(?:%|thousand|million|billion)", sentence[listed[-1].end() :])
        return ", ".join(map(_formula, listed)) + (scale[0] if scale else "")
    sentence = sentence.removeprefix("either ")
    if not _is_prose(sentence) or not numbers:
        return sentence or None
    if not leads:  # a whole sentence, which builds up to its result: "After 3 days she has 18."
        return _last_number(sentence)
    if "=" in sentence:
        return _stated(sentence.rpartition("=")[2])
    # Words follow the answer: "3\sqrt{2} inches", or "5 apples in 2 boxes".
    words = _WORD.search(sentence)
    head = sentence[: words.start()].strip(" ,(") if words else ""
    if _ALGEBRA.search(head):
        return head
    end = numbers[0].end()
    while (link := _LISTED.match(sentence, end)) and (more := _QUANTITIES.match(sentence, link.end())):
        end = more.end()
    return None if _JOINED.match(sentence, end) else _with_unit(sentence, numbers[0].start(), end)


def _values(text: str) -> list[re.Match[str]]:
    return [n for n in _QUANTITIES.finditer(text) if not _IN_A_NAME.search(text, max(0, n.start() - 3), n.start())]


def _with_unit(text: str, start: int, end: int) -> str:
    """The word after a number is kept if it can be its unit, or says am or pm."""
    unit = _UNIT.match(text, end)
    keep = unit and (not unit[1] or (not _LINKS.fullmatch(unit[1]) and may_be_unit(unit[1])))
    return text[start : unit.end() if unit and keep else end]


def _whole(text: str, start: int, end: int) -> str:
    """The expression or the pair that the number at this place is part of, or else the number with its unit."""
    for found in _EXPRESSION.finditer(text, max(0, start - 100), end + 100):
        inner = found[0] if found[0].count("(") == found[0].count(")") else found[0].strip("()")
        if re.fullmatch(r"\d+-\d+", inner):  # a range, such as of pages
            break
        if found.start() <= start and end <= found.end() and inner.strip("(){}") != text[start:end]:
            return inner
    pair = re.search(rf"(?:{_QUANTITY}) and $", text[max(0, start - 40) : start])
    return _with_unit(text, start - len(pair[0]) if pair else start, end)


def _last_number(text: str) -> str | None:
    """The last sentence's one number in bold, or else its last that is not denied, as in "18, not 20"."""
    if not (numbers := _values(text)):
        return None
    start = max((end.end() for end in _SENTENCE_END.finditer(text, 0, numbers[-1].start())), default=0)
    stated = [n for n in numbers[-20:] if n.start() >= start and not denials.is_denied(text, *n.span())]
    bold = [
        n
        for n in stated
        if text.count("**", start, n.start()) % 2 and not re.match(r"[^*]*:\*\*|\*\*:", text[n.end() :])
    ]
    if not stated or denials.is_refusal(text[start : stated[-1].start()]):
        return None
    return _whole(text, *(bold if len(bold) == 1 else stated)[-1].span())


def _last_formulas(text: str, formulas: list[re.Match[str]]) -> str:
    """The last one, after those beside it that give other unknowns their values, as in "$a=4$, $b=9$"."""
    listed = [formulas[-1]]
    for formula in reversed(formulas[-10:-1]):
        both = f"{_formula(formula)}, {_formula(listed[0])}".replace("  ", " ")
        if not (_CONNECTIVE.fullmatch(text[formula.end() : listed[0].start()]) and _ASSIGNMENTS.fullmatch(both)):
            break
        listed.insert(0, formula)
    return ", ".join(map(_formula, listed))


def _bare(text: str) -> str | None:
    lines = [line for line in text[-10 * MAX_ANSWER_CHARS :].splitlines() if line.strip()]
    if len(lines) == 1 and len(text) <= MAX_ANSWER_CHARS and (not _is_prose(text) or text.rstrip(".").isalpha()):
        return _stated(text)
    tail = "\n".join(lines)
    formulas, numbers = list(MATHS.finditer(tail)), _values(tail)
    if formulas and (not numbers or numbers[-1].end() <= formulas[-1].end()):
        return None if denials.is_denied(tail, *formulas[-1].span()) else _last_formulas(tail, formulas)
    listed = _ASSIGNMENTS.search(tail[-200:])
    return listed[0] if listed else _last_number(tail)
