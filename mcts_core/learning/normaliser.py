"""Putting a reward model's scores on a common scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mcts_core.config.train import NormaliserConfig
from mcts_core.moments import Moments

EPSILON = 1e-8
CONFIG_KEY = "score_normaliser"  # where a reward model's config.json holds it


@dataclass(slots=True)
class Normaliser:
    """Tracks the mean and variance of a reward model's scores. Called on a score, it shifts and scales it by them."""

    config: NormaliserConfig
    mean: float = 0.0
    variance: float = 1.0
    count: int = 0

    def update(self, scores: Sequence[float]) -> None:
        """Take a batch of scores into the mean and variance.

        Running moments are those of all scores so far; exponential ones start from the first batch's.
        """
        if not scores:
            return
        new = Moments.of(scores)
        past = self.config.momentum
        if self.count and self.config.moments == "exponential":
            self.mean = past * self.mean + (1 - past) * new.mean
            self.variance = past * self.variance + (1 - past) * new.variance
            self.count += new.size
        else:
            self.count, self.mean, self.variance = Moments(self.count, self.mean, self.variance).merged(new)

    def __call__(self, score: float) -> float:
        if self.config.transform in ("affine", "translate"):
            score -= self.mean
        if self.config.transform in ("affine", "scale"):
            score /= math.sqrt(self.variance) + EPSILON
        return score
