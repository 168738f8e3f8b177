"""Group advantages: from prompts and rewards to one weight a sample."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from mcts_core.moments import Moments

Method = Literal["grpo", "rwr", "sft", "dpo"]
Deviation = Literal["group", "batch", "largest"]
EPSILON = 1e-4


@dataclass(slots=True)
class _Group:
    """Running statistics, so that a prompt's history costs the same however long it is."""

    moments: Moments = Moments()  # noqa: RUF009
    best: float = -math.inf
    worst: float = math.inf

    def add(self, reward: float) -> "_Group":
        self.moments = self.moments.merged(Moments(1, reward))
        self.best, self.worst = max(self.best, reward), min(self.worst, reward)
        return self


class GroupAdvantages:
    """A group is the samples that share a prompt: in this batch, or with `history`, since the last `clear`.

    - `grpo`: (reward - group mean) / (deviation + 1e-4)
    - `rwr`: the reward itself
    - `sft`: 1 for the group's best, ties included, else 0
    - `dpo`: +1 for the best and -1 for the worst; 0 throughout a group that is tied or has one member
    """

    def __init__(self, method: Method = "grpo", deviation: Deviation = "group", history: bool = False) -> None:
        self.method, self.deviation, self.history = method, deviation, history
        self._groups: defaultdict[Hashable, _Group] = defaultdict(_Group)

    def update(self, prompts: Sequence[Hashable], rewards: Sequence[float]) -> list[float]:
        if len(prompts) != len(rewards):
            raise ValueError(f"{len(prompts)} prompts but {len(rewards)} rewards")
        if not all(map(math.isfinite, rewards)):
            raise ValueError("rewards must be finite")
        if not self.history:
            self.clear()
        groups = [self._groups[prompt].add(reward) for prompt, reward in zip(prompts, rewards, strict=True)]
        shared = None
        if self.deviation == "batch":
            shared = Moments.of(rewards).deviation
        elif self.deviation == "largest":
            shared = max((group.moments.deviation for group in groups), default=0.0)
        return [self._weight(reward, group, shared) for reward, group in zip(rewards, groups, strict=True)]

    def _weight(self, reward: float, group: _Group, shared: float | None) -> float:
        if self.method == "grpo":
            return (reward - group.moments.mean) / ((group.moments.deviation if shared is None else shared) + EPSILON)
        if self.method == "sft":
            return float(reward == group.best)
        if self.method == "dpo":
            return float((reward == group.best) - (reward == group.worst))
        return float(reward)

    def clear(self) -> None:
        self._groups.clear()

    @property
    def prompts_seen(self) -> int:
        return len(self._groups)

    @property
    def mean_group_size(self) -> float:
        return sum(group.moments.size for group in self._groups.values()) / max(1, len(self._groups))
