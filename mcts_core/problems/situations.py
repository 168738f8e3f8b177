"""Which rows are the same task, where a user's code reads more of a row than the model is shown.

A column's name says nothing here: `seed` may be the task, and `task_id` a mere label. So rows with one prompt stay on
one side of a split, and where that cannot be, and it matters which columns make a task, the user is asked.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mcts_core.errors import UserError
from mcts_core.problems.selection import MAX_HELD_OUT_SHARE
from mcts_core.problems.types import Problem

_SHOWN = ("prompt", "question", "messages", "completion")  # what the model reads, and what it is shown to write
MANY_COPIES = 10  # fewer equal rows are duplicates, and more stand for as many episodes
GAME_SHARE = 0.05  # of its source; a row that is repeated so often names a game, whose tasks the environment draws


def _fields(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each value that is no object, under its dotted name. As text, since one file may have 5 where another has "5"."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, str(value)


def _unshown(problem: Problem) -> dict[str, Any]:
    return {name: value for name, value in problem.columns.items() if name.lower() not in _SHOWN}


def _task(problem: Problem, columns: Sequence[str] | None) -> dict[str, Any]:
    if columns is None:
        return _unshown(problem)
    wanted = tuple(f"{name}." for name in columns)
    return {name: value for name, value in _fields(problem.columns) if f"{name}.".startswith(wanted)}


def _with_situation(problem: Problem, task: object) -> Problem:
    digest = hashlib.blake2b(json.dumps(task, sort_keys=True).encode(), digest_size=8).hexdigest()
    return replace(problem, situation=digest, id="" if problem.id == problem.key else problem.id).identified()


def _prompt(problem: Problem) -> str:
    return replace(problem, situation="", copy=0).key


def situated(problems: Sequence[Problem], columns: Sequence[str] | None = None) -> list[Problem]:
    """One source's problems, told apart by `columns`, or by all. A row that is there many times stays so many."""
    present = {name for problem in problems for name in _task(problem, columns)} if columns else set()
    for name in (name for name in columns or () if not any(f"{each}.".startswith(f"{name}.") for each in present)):
        raise UserError(f"data.task_columns names `{name}`, which no row of {problems[0].origin} has")
    told_apart = [_with_situation(problem, _task(problem, columns)) for problem in problems]
    copies, seen, found = Counter(problem.key for problem in told_apart), Counter[str](), []
    for problem in told_apart:
        count, key = copies[problem.key], problem.key
        if count >= MANY_COPIES or len(copies) == 1:
            seen[key] += 1
            problem = _with_situation(problem, [problem.situation, seen[key]])
            if count < GAME_SHARE * len(problems):  # so there are enough others to hold out whole
                problem = replace(problem, group=problem.group or f"copies of {key}")
        found.append(problem)
    return found


def with_prompts_together(sources: Sequence[Sequence[Problem]]) -> list[list[Problem]]:
    """With the different rows of each prompt as one group, unless that would be too large to hold out."""
    rows = defaultdict[str, list[str]](list)
    for problem in (problem for source in sources for problem in source):
        rows[_prompt(problem)].append(json.dumps(_unshown(problem), sort_keys=True))
    most = MAX_HELD_OUT_SHARE * sum(map(len, sources))
    together = {prompt for prompt, found in rows.items() if len(set(found)) > 1 and len(found) <= most}

    def grouped(problem: Problem) -> Problem:
        is_free = not problem.group or problem.group.startswith("copies of ")
        return (
            replace(problem, group=f"prompt {_prompt(problem)}")
            if is_free and _prompt(problem) in together
            else problem
        )

    return [list(map(grouped, source)) for source in sources]


def refuse_doubts(train: Iterable[Problem], held_out: Iterable[Problem]) -> None:
    """Raise `UserError` if a training row and a held-out row could be one task under two labels.

    They could if they have one prompt, and agree in something that varies from row to row, though not in everything.
    """
    sides = [[(p, dict(_fields(_unshown(p)))) for p in side] for side in (train, held_out)]
    rows = [row | {"": _prompt(problem)} for side in sides for problem, row in side]
    varying = [name for name in {name for row in rows for name in row} if len({row.get(name) for row in rows}) > 1]

    def marks(problem: Problem, row: dict[str, str]) -> list[tuple[str, ...]]:
        return [(_prompt(problem), name, row.get(name, "")) for name in varying if not name or name in row]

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
