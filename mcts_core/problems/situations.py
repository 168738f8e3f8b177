"""Which rows are the same task, where a user's code reads more of a row than the model is shown.

A column's name says nothing here: `seed` may be the task, and `task_id` a mere label. So rows with one prompt stay on
one side of a split, and where that cannot be, and it matters which columns make a task, the user is asked.
"""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mcts_core.errors import UserError
from mcts_core.problems.selection import MAX_HELD_OUT_SHARE
from mcts_core.problems.types import COPY_MARK, Problem, normalise

MANY_COPIES = 10  # fewer equal rows are duplicates, and more stand for as many episodes
GAME_SHARE = 0.1  # of its source; a row that is repeated more often names a game, whose tasks the environment draws
_MESSAGES = ("prompt", "messages", "completion", "system", "replies")  # what the model reads, or is shown to write
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")


def _as_text(value: Any) -> str:
    """A value in one spelling, since one file may have 5 where another has 5.0 or "5"."""
    if isinstance(value, dict):
        return json.dumps(dict(_fields(value)), sort_keys=True)
    if isinstance(value, list):
        return json.dumps([_as_text(each) for each in value])
    whole = _WHOLE_NUMBER.fullmatch(str(value))
    return whole[1] if whole else str(value)


def _fields(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each value that is neither empty nor an object, as text, under its dotted name."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
        elif value not in (None, ""):
            yield prefix + name, _as_text(value)


def _unshown(problem: Problem) -> dict[str, Any]:
    """The row's columns, without those that only hold what the model is shown."""
    return {
        name: value
        for name, value in problem.columns.items()
        if name.lower() not in _MESSAGES and not (name.lower() == "question" and str(value).strip() in problem.question)
    }


def _task(problem: Problem, columns: Sequence[str] | None) -> dict[str, str]:
    if columns is None:
        return dict(_fields(_unshown(problem)))
    wanted = tuple(f"{name}." for name in columns)
    return {name: value for name, value in _fields(problem.columns) if f"{name}.".startswith(wanted)}


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def _with_situation(problem: Problem, situation: str) -> Problem:
    return replace(problem, situation=situation, id="" if problem.id == problem.key else problem.id).identified()


def _question(problem: Problem) -> str:
    return _digest([normalise(problem.question), sorted(problem.choices)])


def _beside_the_question(problem: Problem) -> dict[str, str]:
    """All in which two rows with one question can differ."""
    return _task(problem, None) | ({"the earlier messages": _digest(problem.earlier)} if problem.earlier else {})


def _told_apart(problems: Sequence[Problem], columns: Sequence[str] | None) -> list[Problem]:
    for name in columns or ():
        if problems and not any(_task(problem, [name]) for problem in problems):
            raise UserError(f"data.task_columns names `{name}`, which no row of {problems[0].origin} has")
    return [_with_situation(problem, _digest(_task(problem, columns))) for problem in problems]


def _games(source: Sequence[Problem]) -> set[str]:
    """The keys of the rows that fill too much of their source to be one task."""
    copies = Counter(problem.key for problem in source)
    least = 2 if len(copies) == 1 else MANY_COPIES
    return {key for key, count in copies.items() if count >= least and count > GAME_SHARE * len(source)}


def situated(
    sources: Sequence[Sequence[Problem]], columns: Sequence[str] | None, training_sources: int = 0
) -> list[list[Problem]]:
    """Each source's problems, told apart by `columns`, or by all. A row that is there many times stays so many.

    The first `training_sources` say which rows name a game. Each copy of such a row is a task of its own, while the
    copies of any other row are one task.
    """
    told_apart = [_told_apart(source, columns) for source in sources]
    games = set() if columns else {key for source in told_apart[: training_sources or None] for key in _games(source)}
    seen = Counter[str]()

    def numbered(problem: Problem, copies: int) -> Problem:
        key = problem.key
        if key not in games and copies < MANY_COPIES:
            return problem
        seen[key] += 1
        if key in games:
            return _with_situation(problem, _digest([problem.situation, seen[key]]))
        together = replace(problem, group=problem.group or f"copies of {key}")
        return _with_situation(together, f"{problem.situation}{COPY_MARK}{seen[key]}")

    counts = [Counter(problem.key for problem in source) for source in told_apart]
    return [[numbered(p, copies[p.key]) for p in source] for source, copies in zip(told_apart, counts, strict=True)]


def with_prompts_together(sources: Sequence[Sequence[Problem]]) -> list[list[Problem]]:
    """With the different rows of each prompt as one group, unless that would be too large to hold out."""
    rows = defaultdict[str, list[str]](list)
    for problem in (problem for source in sources for problem in source):
        rows[_question(problem)].append(_digest(_beside_the_question(problem)))
    most = MAX_HELD_OUT_SHARE * sum(map(len, sources))
    together = {prompt for prompt, found in rows.items() if len(set(found)) > 1 and len(found) <= most}

    def grouped(problem: Problem) -> Problem:
        is_free = not problem.group or problem.group.startswith("copies of ")
        if is_free and _question(problem) in together:
            return replace(problem, group=f"prompt {_question(problem)}")
        return problem

    return [list(map(grouped, source)) for source in sources]


def refuse_doubts(train: Iterable[Problem], held_out: Iterable[Problem]) -> None:
    """Raise `UserError` if a training row and a held-out row could be one task under two labels.

    They could if they have one prompt, and agree in something that varies from row to row, though not in everything.
    """
    sides = [[(p, _beside_the_question(p)) for p in side] for side in (train, held_out)]
    rows = [row | {"": _question(problem)} for side in sides for problem, row in side]
    varying = [name for name in {name for row in rows for name in row} if len({row.get(name) for row in rows}) > 1]

    def marks(problem: Problem, row: dict[str, str]) -> list[tuple[str, ...]]:
        return [(_question(problem), name, row.get(name, "")) for name in varying if not name or name in row]

    held = defaultdict[tuple[str, ...], dict[str, dict[str, str]]](dict)
    for problem, row in sides[1]:
        for mark in marks(problem, row):
            held[mark][json.dumps(row, sort_keys=True)] = row
    for problem, row in sides[0]:
        for other in (other for mark in marks(problem, row) for other in held.get(mark, {}).values() if other != row):
            differing = sorted(name for name in row.keys() | other.keys() if row.get(name) != other.get(name))
            raise ask_for_columns(
                f"a training row and a held-out row both ask `{problem.question:.60}`, and differ in "
                f"{', '.join(differing)}",
                problem,
            )


def ask_for_columns(doubt: str, problem: Problem) -> UserError:
    return UserError(
        f"{doubt}. We cannot tell whether they are one task. Set data.task_columns to those of "
        f"[{', '.join(_unshown(problem))}] that make a task, or to [] if the prompt alone does"
    )
