"""What validation decides: which round the next one builds on, and when a run stops."""

from collections.abc import Iterable, Sequence

from mcts_core.evaluation.summary import Prediction, change_between


def is_setback(best: Sequence[Prediction], last: Sequence[Prediction], alpha: float) -> bool:
    """Whether the last round is worse than the best by more than chance, and so should not be built on."""
    change = change_between(best, last)
    return change.mean < 0 and change.p_value < alpha


def has_stalled(evaluated: Iterable[int], best: int, patience: int | None) -> bool:
    return patience is not None and sum(number > best for number in evaluated) >= patience
