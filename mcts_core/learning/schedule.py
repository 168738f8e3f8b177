"""The learning rate: its shape over time, and its peak, which is steered by how far the model moves."""

import math
from collections.abc import Sequence

from mcts_core.config import TrainConfig

# The best rates that we measured, at widths of 64 and 576, lie near this law. It gives 2e-6 for a 7B model.
RATE_AT_UNIT_WIDTH, WIDTH_EXPONENT = 0.6, 1.5
LORA_FACTOR = 10
MOST_GROWTH, MOST_SHRINKAGE = 2, 4
SHRINKAGE_AFTER_HARM = 2
TOO_FAR = 3  # times the most of `train.movement`
CEILING = 4  # times the first rate. A model that already fits its examples hardly moves, however high the rate is.


def learning_rate(peak: float, config: TrainConfig, first: int, done: int, total: int) -> float:
    """The rate after `done` of a round's `total` updates, which follow `first` updates of earlier rounds.

    No schedule depends on the number of rounds, so extending a run rewrites nothing.
    """
    update = first + done
    if update < config.warmup_updates:
        return peak * (update + 1) / config.warmup_updates
    gone = min(1.0, (update - config.warmup_updates) / max(1, config.schedule_updates - config.warmup_updates))
    left = {
        "round": 1 - done / total,
        "constant": 1.0,
        "linear": 1 - gone,
        "cosine": (1 + math.cos(math.pi * gone)) / 2,
    }[config.schedule]
    return peak * (config.final_rate_share + (1 - config.final_rate_share) * left)


def first_peak(width: int, config: TrainConfig) -> float:
    """The peak rate that steering begins with, for a model whose hidden size is `width`.

    Adam moves every weight alike, so a wider layer's output moves further.
    """
    return float(RATE_AT_UNIT_WIDTH / width**WIDTH_EXPONENT * (LORA_FACTOR if config.lora.rank else 1))


def rounds_peak(steered: float | None, width: int, config: TrainConfig) -> float:
    """A round's peak rate: the steered one, or else the first peak, and at most `CEILING` times the first peak.

    `steered` is what the last round's movement asks for.
    """
    first = first_peak(width, config)
    return min(steered or first, CEILING * first)


def next_peak(peak: float, moved: float, config: TrainConfig) -> float:
    """The peak rate to follow `peak`, at which the model's movement was `moved`.

    It is the nearest rate that would have kept within `train.movement`, given that a small movement grows as the rate's
    square. `MOST_GROWTH` and `MOST_SHRINKAGE` limit the change.
    """
    least, most = config.movement
    factor = math.sqrt(min(max(moved, least), most) / moved) if moved > 0 else MOST_GROWTH
    return peak * min(MOST_GROWTH, max(1 / MOST_SHRINKAGE, factor))


def movement(before: Sequence[float], after: Sequence[float]) -> float:
    """The mean KL divergence between two models, at each token reduced to "this token or another".

    It needs only the tokens' log-probabilities, holds however the tokens were chosen, and is at most the full KL.
    """

    def divergence(old: float, new: float) -> float:
        p, q = (min(max(math.exp(logprob), 1e-9), 1 - 1e-6) for logprob in (old, new))
        return p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q))

    return sum(divergence(old, new) for old, new in zip(before, after, strict=True)) / len(before)
