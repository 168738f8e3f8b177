"""Group advantages: from prompts and rewards to one weight a sample."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Literal

from mcts_core.moments import Moments

Method = Literal["grpo", "rwr", "sft"]
Deviation = Literal["group", "batch", "largest", "mean"]
EPSILON = 1e-4


def group_weights(
    prompts: Sequence[Hashable], rewards: Sequence[float], method: Method = "grpo", deviation: Deviation = "group"
) -> list[float]:
    """The weight of each sample in the loss, from its reward and those of the samples that share its prompt.

    - `grpo`: (reward - group mean) / (deviation + 1e-4)
    - `rwr`: the reward itself
    - `sft`: 1 for the group's best, ties included, else 0

    `deviation` chooses what `grpo` divides by, as `train.group.deviation` does.
    """
    if not all(map(math.isfinite, rewards)):
        raise ValueError("rewards must be finite")
    samples = list(zip(prompts, rewards, strict=True))
    groups = defaultdict[Hashable, list[float]](list)
    for prompt, reward in samples:
        groups[prompt].append(reward)
    if method == "rwr":
        return list(map(float, rewards))
    if method == "sft":
        return [float(reward == max(groups[prompt])) for prompt, reward in samples]
    moments = {prompt: Moments.of(group) for prompt, group in groups.items()}
    scales = {prompt: found.deviation for prompt, found in moments.items()}
    if deviation == "mean":  # counted from the lowest reward where that is negative, so that no sign is flipped
        scales = {prompt: found.mean - min(0, *groups[prompt]) for prompt, found in moments.items()}
    elif deviation == "batch":
        scales = dict.fromkeys(scales, Moments.of(rewards).deviation)
    elif deviation == "largest":
        scales = dict.fromkeys(scales, max(scales.values(), default=0.0))
    return [(reward - moments[prompt].mean) / (scales[prompt] + EPSILON) for prompt, reward in samples]
