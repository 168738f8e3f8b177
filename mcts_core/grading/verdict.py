"""What a grader is given, and what it can say. Only `correct` counts as right; the others say why not."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from mcts_core.engine import Tokens
from mcts_core.environment import Ended

# `unscored` is no fault of the response: no reward function applied, or a judge gave no score. It is left out of
# training and of means, while the `UNGRADED` ones rank last.
Verdict = Literal["correct", "wrong", "no_answer", "cut_off", "timeout", "unscored"]
UNGRADED = ("no_answer", "cut_off", "timeout")


def verdict_of(right: bool) -> Verdict:
    return "correct" if right else "wrong"


class Written(NamedTuple):
    text: str
    cut_off: bool = False
    tokens: Tokens | None = None
    """The sampled ids, for a user's function."""
    copies: int = 1
    """How often it was sampled."""
    episode: Ended | None = None
    """If it could call tools."""
    is_lost: bool = False
    """Its environment did not come back to its state, so that it cannot be scored."""


class Grade(NamedTuple):
    verdict: Verdict
    reward: float | None = None
    """From a user's grader, which may rank answers more finely than right and wrong."""
    parts: Mapping[str, float] = {}
    """What each of several functions gave, before its weight, and the figures that a function reports beside."""
