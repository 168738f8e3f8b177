"""The learning rate, as a function of the update's number over all rounds."""

import math

from mcts_core.config import TrainConfig


def learning_rate(update: int, config: TrainConfig) -> float:
    """`update` counts from 0. The schedule has its own length, so extending a run rewrites nothing."""
    if update < config.warmup_updates:
        return config.learning_rate * (update + 1) / config.warmup_updates
    done = min(1.0, (update - config.warmup_updates) / max(1, config.schedule_updates - config.warmup_updates))
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    return config.learning_rate * (config.final_rate_share + (1 - config.final_rate_share) * left)
