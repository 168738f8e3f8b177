"""From a row to a problem."""

import ast
import json
import random
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from mcts_core.config import Source
from mcts_core.config.data import Kind
from mcts_core.errors import UserError
from mcts_core.grading.extraction import ANSWER_PHRASE, final_answer, last_box, without_calculator_notes
from mcts_core.problems import python_code
from mcts_core.problems.dialogues import parse_dialogue
from mcts_core.problems.files import Row, column_key
from mcts_core.problems.schemas import Layout, recognise
from mcts_core.problems.types import LETTERS, MAX_CHOICES, Problem, normalise
from mcts_core.seeds import derive_seed

_LABELLED = re.compile(r"\s*\(?([A-J])\s?[).:]\s*(.*)", re.DOTALL)
# Marks at the starts of lines are tried first, since an option's own text may hold one: "A. Vitamin C."
_OPTION_MARKS = [
    re.compile(rf"{where}{mark}\s*", re.MULTILINE)
    for where in ("^", r"(?<!\S)")
    for mark in (r"\(([A-J])\)", r"([A-J])\)", r"([A-J])\.")
]
_DISTRACTOR = re.compile(r"(?:distractor|incorrectanswer)\d")
_LETTER = re.compile(r"\(?[A-J]\)?")
_KINDS = get_args(Kind)
_MISSING = ("#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "NaN")


class SkippedRow(Exception):
    """A row that is sound but cannot be a problem. The message says why; such rows are counted and reported."""


def to_problem(row: Row, source: Source, seed: int = 0, origin: str = "", own_grader: bool = False) -> Problem:
    """With `own_grader`, the problem keeps its row, and needs no answer that our graders could use."""
    nested = {
        f"{key}.{sub}": v for key, item in row.values.items() if isinstance(item, dict) for sub, v in item.items()
    }
    values = row.values | nested
    try:
        layout = recognise(frozenset(values), tuple(source.columns.items()))
        reading = _Reading(values, layout, source, row.original)
        if own_grader:
            columns = to_jsonable_python(row.original, bytes_mode="hex", inf_nan_mode="null", fallback=str)
            return replace(reading.for_own_grader(seed, origin), columns=columns).identified()
        problem = reading.problem(seed, origin)
    except UserError as error:
        raise row.error(str(error)) from None
    comma = r"-?[\d.]+,\d+%?" if row.decimal_comma else r"-?0,\d{3}"
    if problem.kind == "math" and "," in problem.answer and re.fullmatch(comma, problem.answer):
        raise row.error(
            f"the answer `{problem.answer}` may have a decimal comma; write `3.5`, `3500` or, for a list, `3, 5`"
        )
    return problem.identified()


class _Reading:
    def __init__(self, values: dict[str, Any], layout: Layout, source: Source, original: dict[str, Any]) -> None:
        self.values, self.layout, self.index_from = values, layout, source.index_from
        self.original = original
        stated = str(values.get("kind")).strip().lower()
        self.kind = source.kind or (stated if stated in _KINDS else layout.kind)

    def raw(self, role: str) -> Any:
        return self.values.get(self.layout.columns.get(role, ""))

    def text(self, role: str) -> str:
        value = self.raw(role)
        if value is None or isinstance(value, str):
            return value.strip() if value else ""
        if role == "question" and isinstance(value, list) and isinstance(self.raw("answer"), list):
            raise UserError("the file holds a list for each column; save one object for each problem")
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = (", " if role == "answer" else "\n").join(value)
        if isinstance(value, list | dict):
            if role in ("question", "answer"):
                raise UserError(f"the {role} must be text or a number, not a nested {type(value).__name__}")
            return ""
        return str(value).strip()

    def _asked(self, origin: str) -> "partial[Problem]":
        facets: dict[str, Any] = {role: self.text(role) for role in ("id", "group", "subject", "level")}
        return partial(Problem, kind="open", question=self._question(), origin=origin, **facets)

    def for_own_grader(self, seed: int, origin: str) -> Problem:
        with suppress(UserError, SkippedRow):
            if (problem := self.problem(seed, origin)).kind != "open":
                return problem
        answer = "" if isinstance(self.raw("answer"), list | dict) else self.text("answer")
        return self._asked(origin)(kind="text", answer=answer, solution=self.text("solution"))

    def problem(self, seed: int, origin: str) -> Problem:
        asked = self._asked(origin)
        question = asked.keywords["question"]
        if self.kind == "open":
            return asked(solution=self.text("solution"))
        if self.kind == "code" or (self.kind is None and self.raw("tests")):
            return self._code(asked())
        answer, solution = self.text("answer"), without_calculator_notes(self.text("solution"))
        if self.kind in (None, "choice"):
            stem, labels, choices = self._options(question, answer, seed)
            if choices or self.kind == "choice":
                numbers = {column_key(name) for name, value in self.original.items() if isinstance(value, int)}
                problem = asked(question=stem, answer=answer, solution=solution)
                is_number = self.layout.columns.get("answer") in numbers
                return _multiple_choice(problem, labels, choices, self.index_from, is_number)
        answer, solution = _maths(answer, solution)
        return asked(kind="program" if self.kind == "program" else "math", answer=answer, solution=solution)

    def _question(self) -> str:
        asked = self.raw("question")
        turns = parse_dialogue(asked) if self.layout.kind == "open" or isinstance(asked, list) else None
        question = next((t["content"] for t in turns if t["role"] == "user"), "") if turns else self.text("question")
        if not question:
            raise UserError("the question is empty")
        return "\n".join(filter(None, [f"{self.text('context')} {question}".strip(), self.text("detail")]))

    def _options(self, question: str, answer: str, seed: int) -> tuple[str, list[str], list[str]]:
        """The question, and the options' labels and texts."""
        if wrong := sorted(filter(_DISTRACTOR.fullmatch, self.values)):
            texts = [answer, *(str(self.values[name] or "").strip() for name in wrong)]
            texts = list(filter(None, texts))
            random.Random(derive_seed(seed, question)).shuffle(texts)
            return question, [], texts
        options = self.raw("choices") or [self.values[name] for name in self.layout.option_columns]
        if not options and not _LETTER.fullmatch(answer):
            return question, [], []
        if isinstance(options, str):
            options = _listed(options)
        if isinstance(options, dict):
            if isinstance(options.get("text"), list):
                labels = options.get("label") if isinstance(options.get("label"), list) else []
                return question, [str(label) for label in labels or ()], _texts(options["text"])
            return question, list(options), _texts(list(options.values()))
        if not isinstance(options, list):
            raise UserError("the options must be a list")
        if options and all(isinstance(option, dict) for option in options):
            return question, [str(o.get("label")) for o in options], _texts([o.get("text") for o in options])
        texts = _texts(options)
        if not texts and _LETTER.fullmatch(answer):
            stem, texts = _inline_options(question)
            if LETTERS.index(answer.strip("()")) < len(texts):
                return stem, [], texts
            texts = []
        labelled = [_LABELLED.fullmatch(text) for text in texts]
        if all(match and match[1] == letter for match, letter in zip(labelled, LETTERS, strict=False)):
            texts = [match[2] if match else text for match, text in zip(labelled, texts, strict=True)]
        return question, [], texts

    def _code(self, problem: Problem) -> Problem:
        tests, solution, setup = self.raw("tests"), self.text("solution") or self.text("answer"), self.text("setup")
        if entry := self.values.get("entrypoint"):
            stub = str(self.raw("question"))
            question = f"Complete this function.\n```python\n{stub.strip()}\n```"
            solution = (stub + str(self.raw("solution"))).strip() if self.raw("solution") else ""
            # The stub may define helpers that the tests call. The response's own definitions take precedence.
            setup = f"_given = {{}}\nexec({stub!r}, _given)\nglobals().update(_given | globals())"
            tests = [f"{tests}\ncheck({entry})"]
        else:
            tests = _listed(tests) if isinstance(tests, str) and tests.lstrip().startswith("[") else tests
            tests = _texts(tests if isinstance(tests, list) else [tests])
            if not tests:
                raise UserError("a code problem needs tests")
            question = problem.question
            if "assert " not in question:  # without one test in view, the model cannot know the function's name
                question += f"\nYour code must pass this test:\n{tests[0].splitlines()[0]}"
        for test in tests:
            if python_code.parse(test) is None:
                raise UserError(f"a test is not valid Python: {test[:80]}")
        return replace(problem, kind="code", question=question, solution=solution, tests=tuple(tests), setup=setup)


def _texts(values: list[Any]) -> list[str]:
    if any(isinstance(value, list | dict) for value in values):
        raise UserError("options and tests must be text")
    texts = ["" if value is None else str(value).strip() for value in values]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _listed(cell: str) -> Any:
    """A list in one cell of a table: JSON, a Python literal, `A) x B) y`, or items between bars or on lines."""
    if cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_float=str, parse_int=str)
        tree = python_code.parse(cell.strip())
        with suppress(ValueError, TypeError, RecursionError):
            if tree and isinstance(statement := tree.body[0], ast.Expr) and not re.search(r"'\s+'", cell):
                return ast.literal_eval(statement.value)
        raise UserError(f"cannot read `{cell[:60]}` as a list; write it as JSON")
    separator = next((mark for mark in "\n|" if mark in cell.strip()), ";")
    return _inline_options(cell)[1] if separator == ";" and _inline_options(cell)[1] else cell.split(separator)


def _inline_options(text: str) -> tuple[str, list[str]]:
    """Split `Why? (A) x (B) y` into the question and its options."""
    for style in _OPTION_MARKS:
        marks: list[re.Match[str]] = []
        for mark in style.finditer(text):
            if mark[1] == "A" and len(marks) < 2:
                marks = [mark]
            elif len(marks) < MAX_CHOICES and mark[1] == LETTERS[len(marks)]:
                marks.append(mark)
        if len(marks) >= 2:
            break
    else:
        return text, []
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    stem = re.sub(r"(?i)(?:answer )?(?:choices|options):$", "", text[: marks[0].start()].strip()).strip()
    return stem, [text[mark.end() : end].strip().rstrip(",;|").strip() for mark, end in zip(marks, ends, strict=True)]


def _multiple_choice(
    problem: Problem, labels: list[str], choices: list[str], index_from: int | None, is_number: bool
) -> Problem:
    if not 2 <= len(choices) <= MAX_CHOICES:
        raise UserError(f"multiple choice needs 2 to {MAX_CHOICES} options, and this row has {len(choices)}")
    if not problem.answer:
        raise UserError("the answer is empty")
    texts, given = [normalise(choice) for choice in choices], normalise(problem.answer)
    keys = [normalise(label) for label in (labels or LETTERS)[: len(choices)]]
    key = given.strip("().")
    if (both := _LABELLED.fullmatch(problem.answer)) and normalise(both[2]) in texts:
        key = both[1].lower()
    if not labels and key.isdigit() and index_from is not None and 0 <= int(key) - index_from < len(choices):
        index = int(key) - index_from
    elif is_number and not labels and key.isdigit() and int(key) <= len(choices):
        raise UserError(
            f"the answer {key} could count from 0 or from 1; set the source's index_from, or give its letter"
        )
    elif problem.answer in choices and (key not in keys or (not labels and not problem.answer.isupper())):
        index = choices.index(problem.answer)
    elif key in keys:
        index = keys.index(key)
    elif given in texts:
        index = texts.index(given)
    else:
        hint = "if it counts from 0 or from 1, set the source's index_from, or else " if key.isdigit() else ""
        raise UserError(f"the answer `{problem.answer[:60]}` is not an option; {hint}give its letter or its text")
    return replace(problem, kind="choice", choices=tuple(choices), answer=LETTERS[index])


def _maths(answer: str, solution: str) -> tuple[str, str]:
    """The final answer and the worked solution, whichever of the two columns holds them."""
    if "print(" in answer and re.search(r"^\s*print\(", answer, re.MULTILINE):
        raise SkippedRow("the answer is a program, whose result is not given")
    if answer in _MISSING:
        raise UserError(f"the answer is missing: it reads {answer}")
    if (
        "####" in answer
        or ANSWER_PHRASE.search(answer)
        or "\\boxed" in answer
        or len(re.findall(r"\b[a-z]{3,} ", answer)) > 7
    ):
        answer, solution = "", solution or without_calculator_notes(answer)
    if not answer and solution:
        worked, hashes, stated = solution.rpartition("####")
        if hashes and "\n" not in stated.strip():
            answer, solution = stated.strip(), worked.strip()
        elif box := last_box(solution):
            answer = box[1]
        elif ANSWER_PHRASE.search(solution) or len(solution.split()) == 1:
            answer = final_answer(solution) or ""
        else:
            raise SkippedRow("the solution states no final answer")
    if not answer:
        raise UserError(
            "there is no answer; map it with columns={answer: NAME}, or set kind=open for open-ended prompts"
        )
    return answer, "" if solution == answer else solution
