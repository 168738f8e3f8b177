"""What validation decides: which round is the best, which one the next builds on, and when a run stops."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mcts_core.evaluation.summary import Prediction, change_between, grouped_by, headlines

GUARD_ALPHA = 0.05
MIN_GUARD_PROBLEMS = 6  # of five that are right or wrong, even losing them all has a p-value of 0.06


def ranking(summaries: Mapping[int, dict[str, Any]], gain: Callable[[int, int], float]) -> dict[int, float]:
    """By round, the figure by which it is ranked: its score, as long as every answer was scored.

    Where some were not, a round is set against the best one before it on the problems that both have a score for;
    `gain` gives that difference. A round with scores for under half as many problems as another is not ranked.
    """
    own, most = headlines(summaries), max((summary["n"] for summary in summaries.values()), default=0)
    figures: dict[int, float] = {}
    best = None
    for number in (number for number in own if 2 * summaries[number]["n"] >= most):
        if best is None:
            best, figures[number] = number, own[number]
            continue
        if any(summaries[each].get("verdicts", {}).get("unscored") for each in (best, number)):
            figure = figures[best] + gain(best, number)
        else:
            figure = own[number] + (figures[best] - own[best])
        # Rounding must not decide a tie, since it differs from one scale of rewards to another.
        spread = summaries[number].get("reward_high", 0) - summaries[number].get("reward_low", 0)
        is_tie = math.isclose(figure, figures[best], rel_tol=1e-13, abs_tol=1e-9 * spread)
        figures[number] = figures[best] if is_tie else figure
        best = number if figures[number] > figures[best] else best
    return figures


def is_setback(best: Sequence[Prediction], last: Sequence[Prediction], alpha: float) -> bool:
    """Whether the last round is worse than the best by more than chance, and so should not be built on."""
    change = change_between(best, last)
    return change.mean < 0 and change.p_value < alpha


def forgets(earlier: Sequence[Prediction], last: Sequence[Prediction]) -> bool:
    """Whether a round is significantly worse on the guard set than an earlier one: on all of it, or on any source."""
    before, after = grouped_by(earlier, "origin"), grouped_by(last, "origin")
    parts = [(before[name], after[name]) for name in before if len(before) > 1]
    return any(is_setback(*part, GUARD_ALPHA) for part in [(earlier, last), *parts])


def has_stalled(evaluated: Iterable[int], best: int, patience: int | None) -> bool:
    """Whether `patience` of the `evaluated` rounds have followed the best one."""
    return patience is not None and sum(number > best for number in evaluated) >= patience
