"""Choosing and splitting problems by seeded hash rank, so that adding or reordering rows moves few of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from mcts_core.config import Source
from mcts_core.errors import UserError
from mcts_core.grading.answers.maths import canonical
from mcts_core.problems.types import Problem, normalise
from mcts_core.seeds import derive_seed

Item = TypeVar("Item")
MAX_HELD_OUT_SHARE = 0.2


def _gold(problem: Problem) -> object:
    if problem.choices:
        return {normalise(problem.choices[ord(letter) - ord("A")]) for letter in problem.answer}
    return canonical(problem.answer)


def merge_duplicates(
    problems: Iterable[Problem], removed: Counter[str], conflicts: list[str] | None = None
) -> list[Problem]:
    """One problem a question, whatever the order of the rows. A question with two different answers is left out.

    The keys of those are added to `conflicts`.
    """
    kept: dict[str, Problem] = {}
    conflicting: Counter[str] = Counter()
    repeats: Counter[str] = Counter()
    for problem in problems:
        key = problem.key
        other = kept.setdefault(key, problem)
        if other is not problem:
            repeats[key] += 1
            conflicting[key] += _gold(other) != _gold(problem)
            kept[key] = min(other, problem, key=lambda p: (not p.solution, p.solution, p.id, p.question, p.origin))
    for key, count in repeats.items():
        removed["conflicting answers" if conflicting[key] else "duplicate"] += count + bool(conflicting[key])
    if conflicts is not None:
        conflicts += +conflicting
    return [problem for key, problem in kept.items() if not conflicting[key]]


def take(items: Sequence[Item], source: Source, rank: Callable[[Item], int]) -> list[tuple[int, Item]]:
    """A source's share of its items, each with the number of its copy: whole copies first, then the lowest ranks."""
    wanted = min(source.count, len(items)) if source.count else max(1, round(len(items) * (source.proportion or 1)))
    ordered = sorted(items, key=rank)
    return [(index // len(items), ordered[index % len(items)]) for index in range(wanted if items else 0)]


def take_problems(problems: Sequence[Problem], source: Source, seed: int) -> list[Problem]:
    chosen = take(problems, source, lambda problem: derive_seed(seed, "take", problem.key))
    return [replace(problem, copy=copy) if copy else problem for copy, problem in chosen]


def in_seeded_order(problems: Iterable[Problem], seed: int) -> list[Problem]:
    return sorted(problems, key=lambda problem: derive_seed(seed, "order", problem.key))


def set_aside(problems: Sequence[Problem], count: int, seed: int, purpose: str) -> tuple[list[Problem], list[Problem]]:
    """About `count` problems, in whole groups, and the rest. At most a fifth are set aside."""
    count = min(count, int(len(problems) * MAX_HELD_OUT_SHARE))
    if not count:
        return [], list(problems)
    sizes = Counter(problem.group or problem.key for problem in problems)
    places: dict[str, int] = {}  # of the groups that are set aside, in the order that they were drawn
    taken, most = 0, max(2 * count, len(problems) * MAX_HELD_OUT_SHARE)
    for name in sorted(sizes, key=lambda name: derive_seed(seed, purpose, name)):
        if taken >= count:
            break
        if taken + sizes[name] <= most:
            places[name], taken = taken, taken + sizes[name]
    held: list[Problem] = []
    rest: list[Problem] = []
    for problem in problems:
        (held if (problem.group or problem.key) in places else rest).append(problem)
    held.sort(key=lambda problem: places[problem.group or problem.key])
    if not held:
        raise UserError(
            f"every `group` of problems is too large to set aside for {purpose}; give data.{purpose} a source"
        )
    return held, rest
