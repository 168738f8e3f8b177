"""What a grader is given, and what it can say."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

from mcts_core.engine import Tokens
from mcts_core.environment import Ended

# Only `correct` counts as right. `scored` is for a reward with no threshold, which is neither right nor wrong.
# `unscored` is no fault of the response, as when its grader or its environment failed. It is left out of training and
# of means, while the `UNGRADED` ones rank last.
Verdict = Literal["correct", "wrong", "scored", "no_answer", "cut_off", "timeout", "unscored"]
GRADED = ("correct", "wrong", "scored")
UNGRADED = ("no_answer", "cut_off", "timeout")
MOST_REWARD = 1e100  # the squares of larger ones could not be added up
ROUNDING = 1e-12  # the share of a threshold by which a sum of rewards may miss it


def verdict_of(right: bool) -> Verdict:
    return "correct" if right else "wrong"


def verdict_for(reward: float, threshold: float | None) -> Verdict:
    return "scored" if threshold is None else verdict_of(reward >= threshold - ROUNDING * abs(threshold))


def as_reward(value: Any) -> bool | float | None:
    """What a user's function has returned, as a verdict or a number. None if it is neither."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # from NumPy or PyTorch
    if isinstance(value, bool):
        return value
    return float(value) if isinstance(value, Real) and abs(value) <= MOST_REWARD else None  # type: ignore[operator]


class Written(NamedTuple):
    """A response, as a grader gets it."""

    text: str
    cut_off: bool = False
    tokens: Tokens | None = None
    """The sampled ids, for a user's function."""
    copies: int = 1
    """How often it was sampled."""
    episode: Ended | None = None
    """If it could call tools."""
    lost_to: str = ""
    """The failure of its environment, if one keeps it from being scored."""


class Score(NamedTuple):
    """One function's word on one response."""

    value: bool | float | None = None
    """None means that the function does not apply."""
    figures: Mapping[str, float] = {}
    """What it reports beside."""
    failure: str = ""
    """Why it gave no score, though it applies."""


class Grade(NamedTuple):
    verdict: Verdict
    reward: float | None = None
    """From a user's grader, which may rank answers more finely than right and wrong."""
    parts: Mapping[str, float] = {}
    """What each of several functions gave, before its weight, and the figures that a function reports beside."""
    cause: str = ""
    """Why it is `unscored`."""
