"""A method's curve, and how two curves compare at equal tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from mcts_core.search.tree import Tree


@dataclass(frozen=True)
class Point:
    """What a method has done for the problems that the greedy answer missed, under one limit on answers."""

    answers: int
    """`search.leaves`: the most answers to a problem, with the greedy one."""
    tokens: int
    """Those sampled after the greedy answers."""
    solved: int


def point_of(answers: int, trees: Sequence[Tree], greedy: Sequence[Tree]) -> Point:
    missed = [(tree, first) for tree, first in zip(trees, greedy, strict=True) if not first.solved]
    tokens = sum(tree.sampled_tokens - first.sampled_tokens for tree, first in missed)
    return Point(answers, tokens, sum(tree.solved for tree, _ in missed))


def solved_at(curve: Sequence[Point], tokens: int) -> float | None:
    """What a method solves in so many tokens, if some problems get one answer more than others. None past its end."""
    if tokens > curve[-1].tokens:
        return None
    return float(numpy.interp(tokens, [0, *(p.tokens for p in curve)], [0, *(p.solved for p in curve)]))


def lead(curve: Sequence[Point], rivals: Sequence[Sequence[Point]]) -> float | None:
    """How much more than the best rival a method solves, as a share, at its last point that all rivals reach."""
    for point in reversed(curve):
        theirs = [solved_at(rival, point.tokens) for rival in rivals]
        if theirs and None not in theirs:
            best = max(solved or 0 for solved in theirs)
            return point.solved / best - 1 if best else None
    return None
