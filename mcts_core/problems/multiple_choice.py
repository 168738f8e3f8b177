"""Reading a row's options, and which of them is right."""

import random
import re
from dataclasses import replace

from mcts_core.errors import UserError
from mcts_core.grading.answers.quantities import tidy
from mcts_core.problems.cells import Cells, literal, texts
from mcts_core.problems.types import ALL_THAT_APPLY, LETTERS, MAX_CHOICES, Problem, normalise
from mcts_core.seeds import derive_seed

MAX_MARKS = 100
_LONE_LETTER = re.compile("[A-J](?![a-z])")
_LABELLED = re.compile(r"\s*+\(?([A-J])\s?[).:]\s*+(.*)", re.DOTALL)
# Marks at the starts of lines are tried first, since an option's own text may hold one: "A. Vitamin C."
_OPTION_MARKS = [
    re.compile(rf"{where}{mark}\s*", re.MULTILINE)
    for where in ("^", r"(?<!\S)")
    for mark in (r"\(([A-J])\)", r"([A-J])\)", r"([A-J])\.", r"([A-J]):")
]
_LATEX_MARK = re.compile(r"\$?\\(?:text(?:bf|rm)?|math(?:rm|bf)) ?\{ ?\(?([A-J])\)(?:\\? )*\}(?:\\[ ,;:]|[ ~])*\$?")


def may_have_options(answer: str, cells: Cells) -> bool:
    """A quick look, which rules out most rows."""
    layout = cells.layout
    return bool(
        layout.distractors or layout.option_columns or cells.raw("choices") or _LONE_LETTER.search(answer, 0, 30)
    )


def with_options(problem: Problem, cells: Cells, index_from: int | None, seed: int) -> Problem | None:
    """The problem as multiple choice, or None if its row has no options."""
    if wrong := cells.layout.distractors:
        options = list(filter(None, [problem.answer, *(str(cells.column(n, "options") or "").strip() for n in wrong)]))
        order = list(range(len(options)))
        random.Random(derive_seed(seed, problem.question)).shuffle(order)
        _check(problem, options)
        return replace(problem, kind="choice", choices=tuple(options[i] for i in order), answer=LETTERS[order.index(0)])
    labels, choices = _stored_options(cells)
    if not choices:
        return from_question(problem)
    _check(problem, choices)
    # A table that holds a list in one cell was exported from typed data, and no longer says what was a number.
    cell = cells.raw("choices")
    exported = isinstance(cell, str) and cell.lstrip().startswith("[")
    given = cells.original("answer")
    may_be_index = exported or any(isinstance(item, int) for item in (given if isinstance(given, list) else [given]))
    try:
        places = [_index(problem.answer, labels, choices, index_from, may_be_index)]
    except UserError:
        if not (parts := _several(problem.answer)):
            raise
        is_list = may_be_index or problem.answer.startswith("[")
        places = [_index(part, labels, choices, index_from, is_list) for part in parts]
    return _settled(problem, choices, [LETTERS[place] for place in places])


def _several(answer: str) -> list[str]:
    """The parts of `ACD`, `A, C and D` or `[0, 2]`."""
    if re.fullmatch("[A-J]{2,}", answer) and list(answer) == sorted(set(answer)):
        return list(answer)
    parts = [part.strip("()'\" ") for part in re.split(r"[,;，、]? and |[,;，、 ]+", answer.strip("[] "))]
    is_list = len(parts) > 1 or answer.startswith("[")
    return parts if is_list and re.fullmatch("(?:[A-J] )+|(?:[0-9]{1,2} )+", " ".join([*parts, ""])) else []


def _settled(problem: Problem, choices: list[str], letters: list[str]) -> Problem:
    answer = "".join(sorted(set(letters)))
    instruction = ALL_THAT_APPLY if len(answer) > 1 else None
    return replace(problem, kind="choice", choices=tuple(choices), answer=answer, instruction=instruction)


def _check(problem: Problem, choices: list[str]) -> None:
    if not 2 <= len(choices) <= MAX_CHOICES:
        raise UserError(f"multiple choice needs 2 to {MAX_CHOICES} options, and this row has {len(choices)}")
    if not problem.answer:
        raise UserError("the answer is empty")


def _stored_options(cells: Cells) -> tuple[list[str], list[str]]:
    """Their labels, if they have their own, and their texts."""
    options = cells.raw("choices") or [cells.column(name, "options") for name in cells.layout.option_columns]
    if isinstance(options, str):
        options = _listed(options)
    if isinstance(options, dict):
        if isinstance(options.get("text"), list):
            labels = options.get("label") if isinstance(options.get("label"), list) else []
            return [str(label) for label in labels or ()], texts(options["text"])
        return list(options), texts(list(options.values()))
    if not isinstance(options, list):
        raise UserError("the options must be a list")
    if options and all(isinstance(option, dict) for option in options):
        return [str(o.get("label")) for o in options], texts([o.get("text") for o in options])
    labelled = [_LABELLED.fullmatch(text) for text in texts(options)]
    if all(match and match[1] == letter for match, letter in zip(labelled, LETTERS, strict=False)):
        return [], [match[2] for match in labelled if match]
    return [], texts(options)


def _listed(cell: str) -> object:
    """A list in one cell of a table: a literal, `A) x B) y`, or items between bars or on lines."""
    if cell.lstrip().startswith(("[", "{")):
        return literal(cell)
    separator = next((mark for mark in "\n|" if mark in cell.strip()), ";")
    stem, labelled = _inline_options(cell)
    return labelled if labelled and (separator == ";" or (separator == "|" and not stem)) else cell.split(separator)


def from_question(problem: Problem) -> Problem | None:
    """Where the answer is a letter, alone or as in `(C) 12`, the options may be written into the question."""
    if not _LONE_LETTER.search(problem.answer, 0, 30):
        return None
    answer = tidy(problem.answer[:1000])
    named, several = re.match(r"\(([A-J])\)|([A-J])(?:[.:)]|$)", answer), _several(answer)
    letters = several or ([named[1] or named[2]] if named else [])
    if not letters or not set(letters) <= set(LETTERS):
        return None
    stem, options = _inline_options(problem.question)
    if several and {*options} & {answer, f"${answer}$"}:  # a segment AB, say, which is one option's text
        return None
    runs_on = any(re.search(r"\n\n|\\[\[\]]", option) for option in options)  # into an instruction, or a display
    if LETTERS.index(max(letters)) >= len(options) or (runs_on and not re.fullmatch(r"\(?[A-J]\)?", problem.answer)):
        return None
    if not any("\n" in option for option in options[:-1]):  # what follows the last option's line is said to the reader
        options[-1], _, instruction = options[-1].partition("\n")
        stem = f"{stem}\n{instruction.strip()}".strip()
    return _settled(replace(problem, question=stem), options, letters)


def has_options(text: str) -> bool:
    return bool(_inline_options(text)[1])


def _run(found: list[re.Match[str]]) -> list[re.Match[str]]:
    """The marks among these that go A, B, C and so on."""
    marks: list[re.Match[str]] = []
    for mark in found:
        if mark[1] == LETTERS[len(marks) : len(marks) + 1]:
            marks.append(mark)
    return marks


def _inline_options(text: str) -> tuple[str, list[str]]:
    """Split `Why? (A) x (B) y` into the question and its options."""
    for style in (_LATEX_MARK, *_OPTION_MARKS):
        found = list(style.finditer(text))[-MAX_MARKS:]
        runs = (_run(found[start:]) for start in reversed(range(len(found))) if found[start][1] == "A")
        marks = max(runs, key=len, default=[])  # the last of the longest: the question may speak of a point A
        if len(marks) >= 2:
            break
    else:
        return text, []
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    stem = re.sub(r"(?i)(?:answer )?(?:choices|options):$", "", text[: marks[0].start()].strip()).strip()
    options = [text[mark.end() : end].strip().rstrip(",;").strip() for mark, end in zip(marks, ends, strict=True)]
    options = [option.removesuffix("|").strip() if option.count("|") % 2 else option for option in options]  # not |x|
    return stem, [_own_formula(option) for option in options] if style is _LATEX_MARK else options


def _own_formula(option: str) -> str:
    """An option that was cut out of one long formula."""
    inner = re.sub(r"\\q?quad|\\\\|\$", "", option).strip().removesuffix("\\").strip()
    return f"${inner}$" if re.search(r"[\\^_]", inner) else inner


def _index(answer: str, labels: list[str], choices: list[str], index_from: int | None, may_be_index: bool) -> int:
    plain, given = [normalise(choice) for choice in choices], normalise(answer)
    keys = [normalise(label) for label in (labels or LETTERS)[: len(choices)]]
    key = given.strip("().")
    if (both := _LABELLED.fullmatch(answer)) and normalise(both[2]) in plain:
        key = both[1].lower()
    number = int(key) if not labels and re.fullmatch("[0-9]{1,9}", key) else None
    if number is not None and index_from is not None and 0 <= number - index_from < len(choices):
        return number - index_from
    if number is not None and may_be_index and number <= len(choices):
        raise UserError(
            f"the answer {key} could count from 0 or from 1; set the source's index_from, or give its letter"
        )
    if answer in choices and (key not in keys or (not labels and not answer.isupper())):
        return choices.index(answer)
    if key in keys:
        return keys.index(key)
    if given in plain:
        return plain.index(given)
    hint = "" if number is None else "if it counts from 0 or from 1, set the source's index_from, or else "
    raise UserError(f"the answer `{answer[:60]}` is not an option; {hint}give its letter or its text")
