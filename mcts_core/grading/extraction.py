"""Finding the final answer in a response, without knowing the right one."""

import re

MAX_RESPONSE_CHARS = 100_000  # only the end of a longer response is read
MAX_ANSWER_CHARS = 1_000

ANSWER_PHRASE = re.compile(
    r"\banswer(?: (?:to|for|of) [^.\n]{1,60}?| choice| option)? (?:is|are|would be|will be|should be|must be)\b"
    r"(?! (?:not|in|correct|incorrect|wrong|right)\b)[ *]{0,4}:?"
    r"|\banswer[ *]{0,4}[:=]|^#{1,4} {0,2}(?:final )?answer\b:?|^(?-i:A):",
    re.IGNORECASE | re.MULTILINE,
)
NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*")
_BOX = re.compile(r"\\(?:boxed|fbox)\s{0,3}(?:\{|(?<=\s)([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()\[\],]|\\q?quad|\\text\{|\}|\b(?:or|and)\b|\b[a-z] ?=){0,30}")
# A dollar sign before a digit closes nothing, which keeps "$5 and $6" out of maths mode.
MATHS = re.compile(
    r"\$\$([^$]{1,1000})\$\$|\\\[(.{1,1000}?)\\\]|\\\((.{1,1000}?)\\\)"
    r"|(?<!\\)\$(?!\d[^$]{0,1000}\s\$)((?:\\\$|[^$\n]){1,1000}?)(?<!\\)\$(?!\d)",
    re.DOTALL,
)
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])[ \t]+(?=[A-Z])")
_AMOUNT = rf"(?:(?<![\w)])[-−])?(?:\\?\$)?-?(?:\d+ (?=\d+/\d))?(?:{NUMBER})(?:[eE][-+]?\d{{1,3}}\b|/\d+|:\d+)?"
_QUANTITY = rf"{_AMOUNT}(?: ?(?:\\?%|percent\b|(?:hundred|thousand|million|billion|trillion)\b))?"
_QUANTITIES = re.compile(rf"{_QUANTITY}(?:(?: [a-z]+)?,? or (?:maybe |perhaps |possibly )?{_QUANTITY}){{0,9}}")
_LISTED = re.compile(r",? and |, ?| to ")
_WORD = re.compile(r"(?<![\\A-Za-z])(?!(?:sqrt|sin|cos|tan|log|exp|and|inf)\b)[A-Za-z]{3,}")
_SHORT_WORD = re.compile(r"(?<![\\\w])(?:is|be|as|so|to|of|it|we|he) ", re.IGNORECASE)
_TEXT_COMMAND = re.compile(r"\\(?:text|mbox|mathrm|textbf|begin|end)\s?\{[^{}]*\}")
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]{0,200}>>")


def without_calculator_notes(text: str) -> str:
    return _CALCULATOR_NOTE.sub("", text)


def states_answer(text: str) -> bool:
    return bool(ANSWER_PHRASE.search(text) or _HASHES.search(text) or _BOX.search(text))


def last_box(text: str) -> tuple[int, str] | None:
    """Where the last box ends, and what it holds. Boxes side by side are one answer: a list."""
    boxes: list[str] = []
    end = following = -1
    for opening in reversed(list(_BOX.finditer(text))[-20:]):
        close = opening.end() if opening[1] else _closing_brace(text, opening.end())
        content = opening[1] or text[opening.end() : close - 1].strip()
        if close < 0 or not content:
            continue
        if boxes and not _BETWEEN_BOXES.fullmatch(text[close:following]):
            break
        boxes.insert(0, content)
        end, following = max(end, close), opening.start()
    return (end, ", ".join(dict.fromkeys(boxes))) if boxes else None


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
        display = MATHS.match(rest)
        end = _SENTENCE_END.search(rest, display.end() if display else 0)
        if sentence := rest[: end.start() if end else None].strip(" \t\r*"):
            found.append((start, sentence))
    return found


def final_answer(response: str) -> str | None:
    """The last boxed or stated answer; failing that, the last formula or number."""
    text = without_calculator_notes(response[-MAX_RESPONSE_CHARS:])
    box = last_box(text)
    for start, sentence in statements(text):
        if box and start < box[0]:
            break
        answer = _stated(sentence)
        # After a box, only a plain restatement counts; remarks about the answer do not.
        if answer and not (box and _is_prose(sentence)):
            return answer
    return box[1] if box else _bare(text.strip())


def _is_prose(text: str) -> bool:
    outside = _TEXT_COMMAND.sub("", MATHS.sub("", text))
    return bool(_WORD.search(outside) or _SHORT_WORD.search(outside))


def _formula(match: re.Match[str]) -> str:
    return next(group for group in match.groups() if group).strip()


def _stated(sentence: str) -> str | None:
    sentence = sentence.removesuffix(".").replace("**", "").strip()
    formulas, number = list(MATHS.finditer(sentence)), _QUANTITIES.search(sentence)
    if formulas and not (number and number.end() < formulas[0].start()):
        listed = [formulas[0]]
        for formula in formulas[1:]:
            if re.fullmatch(r"[ ,]*(?:or|and)?[ ,]*", sentence[listed[-1].end() : formula.start()]):
                listed.append(formula)
        scale = re.match(r" ?(?:%|thousand|million|billion)", sentence[listed[-1].end() :])
        return ", ".join(map(_formula, listed)) + (scale[0] if scale else "")
    if not _is_prose(sentence) or not number:
        return sentence or None
    if "=" in sentence:
        return _stated(sentence.rpartition("=")[2])
    # Words follow the answer: "3\sqrt{2} inches", or "5 apples in 2 boxes".
    words = _WORD.search(sentence)
    head = sentence[: words.start()].strip(" ,(") if words else ""
    if "\\" in head or "^" in head:
        return head
    end = number.end()
    while (link := _LISTED.match(sentence, end)) and (more := _QUANTITIES.match(sentence, link.end())):
        end = more.end()
    return sentence[number.start() : end]


def _bare(text: str) -> str | None:
    lines = [line for line in text[-10 * MAX_ANSWER_CHARS :].splitlines() if line.strip()]
    if len(lines) == 1 and len(text) <= MAX_ANSWER_CHARS and (not _is_prose(text) or text.rstrip(".").isalpha()):
        return _stated(text)
    tail = "\n".join(lines)
    formulas, numbers = list(MATHS.finditer(tail)), list(_QUANTITIES.finditer(tail))
    if formulas and (not numbers or numbers[-1].end() <= formulas[-1].end()):
        return _formula(formulas[-1])
    return numbers[-1][0] if numbers else None
