"""Confidence intervals and significance tests. Problems are the unit of sampling throughout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mcts_core.moments import Moments

Z = 1.959963984540054  # for 95%


@dataclass(frozen=True, slots=True)
class Estimate:
    """A figure measured on `n` values, with its 95% interval from `low` to `high`."""

    mean: float
    low: float
    high: float
    n: int


def proportion(values: Sequence[float]) -> Estimate:
    """Wilson's interval for the mean of values between 0 and 1.

    Shares, such as pass@k, vary less than coin tosses, so they count as the number of tosses that varies as much.
    """
    if not values:
        return Estimate(0.0, 0.0, 1.0, 0)
    _, mean, variance = Moments.of(values)
    n = len(values) * (mean * (1 - mean) / variance if variance > 1e-12 else 1)
    centre = (mean + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * math.sqrt(mean * (1 - mean) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return Estimate(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)), len(values))


def average(values: Sequence[float]) -> Estimate:
    """Student's interval for the mean of unbounded values."""
    from scipy.special import stdtrit

    if not values:
        return Estimate(0.0, 0.0, 0.0, 0)
    _, mean, variance = Moments.of(values)
    freedom = max(1, len(values) - 1)
    half = float(stdtrit(freedom, 0.975)) * math.sqrt(variance / freedom)
    return Estimate(mean, mean - half, mean + half, len(values))


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance of a right answer among k, estimated without bias as 1 - C(samples - right, k) / C(samples, k)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


@dataclass(frozen=True, slots=True)
class Difference:
    """How a second evaluation differs from a first on the same `n` problems."""

    mean: float
    """The mean of the second's value minus the first's. Its 95% interval runs from `low` to `high`."""
    low: float
    high: float
    p_value: float
    """The two-sided p-value against there being no difference."""
    won: int
    """On how many problems the second did better."""
    lost: int
    """On how many it did worse."""
    n: int


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """Compare two evaluations that each have one value for each of the same problems.

    Values of only two kinds, on any scale, get Agresti and Min's interval and McNemar's test. Any others get a paired
    t-test.
    """
    from scipy.special import bdtr, stdtr

    changes = [b - a for a, b in zip(first, second, strict=True)]
    won = sum(change > 0 for change in changes)
    lost = sum(change < 0 for change in changes)
    n = len(changes)
    kinds = {*first, *second}
    if len(kinds) == 2 or kinds <= {0, 1}:
        gap = max(kinds) - min(kinds) if len(kinds) == 2 else 1
        centre = (won - lost) / (n + 2)
        half = Z * math.sqrt(won + lost + 1 - (won - lost) ** 2 / (n + 2)) / (n + 2)
        p_value = min(1.0, 2 * float(bdtr(min(won, lost), won + lost, 0.5))) if won + lost else 1.0
        mean = (won - lost) / max(1, n)
        low, high = max(-1.0, centre - half), min(1.0, centre + half)
        return Difference(gap * mean, gap * low, gap * high, p_value, won, lost, n)
    estimate = average(changes)
    freedom = max(1, n - 1)
    error = math.sqrt(Moments.of(changes).variance / freedom)
    p_value = 2 * float(stdtr(freedom, -abs(estimate.mean) / error)) if error else float(estimate.mean == 0)
    return Difference(estimate.mean, estimate.low, estimate.high, p_value, won, lost, n)


def auc(scores: Sequence[float], labels: Sequence[bool]) -> Estimate | None:
    """The chance that a right example outscores a wrong one, with Hanley and McNeil's interval.

    None unless there are examples of both.
    """
    import numpy as np

    values = np.asarray(scores, dtype=float)
    is_right = np.asarray(labels, dtype=bool)
    right, wrong = values[is_right], np.sort(values[~is_right])
    if not len(right) or not len(wrong):
        return None
    beaten = wrong.searchsorted(right, "left") + wrong.searchsorted(right, "right")  # a tie counts as half
    area = float(beaten.sum() / (2 * len(right) * len(wrong)))
    spread = area * (1 - area)
    spread += (len(right) - 1) * (area / (2 - area) - area**2) + (len(wrong) - 1) * (2 * area**2 / (1 + area) - area**2)
    half = Z * math.sqrt(max(0.0, spread) / (len(right) * len(wrong)))
    return Estimate(area, max(0.0, area - half), min(1.0, area + half), len(values))
