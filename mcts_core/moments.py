"""A mean and a variance that can be merged with another's."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Moments(NamedTuple):
    size: int = 0
    mean: float = 0.0
    variance: float = 0.0

    @classmethod
    def of(cls, values: Sequence[float]) -> "Moments":
        size = len(values)
        mean = sum(values) / max(1, size)
        return cls(size, mean, sum((value - mean) ** 2 for value in values) / max(1, size))

    def merged(self, other: "Moments") -> "Moments":
        share, step = other.size / max(1, self.size + other.size), other.mean - self.mean
        variance = (1 - share) * (self.variance + share * step**2) + share * other.variance
        return Moments(self.size + other.size, self.mean + share * step, variance)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.variance)
