"""Group advantages: from prompts and rewards to one weight a sample."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Method = Literal["grpo", "rwr", "sft", "dpo"]
Deviation = Literal["group", "batch", "largest"]
EPSILON = 1e-4


@dataclass(slots=True)
class _Moments:
    """Welford's running statistics, so that a prompt's history costs the same however long it is."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    best: float = -math.inf
    worst: float = math.inf

    def add(self, rewards: Iterable[float]) -> "_Moments":
        for reward in rewards:
            self.count += 1
            step = reward - self.mean
            self.mean += step / self.count
            self.squares += step * (reward - self.mean)
            self.best, self.worst = max(self.best, reward), min(self.worst, reward)
        return self

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.count) if self.count else 0.0


class GroupAdvantages:
    """A group is the samples that share a prompt: in this batch, or with `history`, since the last `clear`.

    - `grpo`: (reward - group mean) / (deviation + 1e-4)
    - `rwr`: the reward itself
    - `sft`: 1 for the group's best, ties included, else 0
    - `dpo`: +1 for the best and -1 for the worst; 0 throughout a group that is tied or has one member
    """

    def __init__(self, method: Method = "grpo", deviation: Deviation = "group", history: bool = False) -> None:
        self.method, self.deviation, self.history = method, deviation, history
        self._groups: defaultdict[Hashable, _Moments] = defaultdict(_Moments)

    def update(self, prompts: Sequence[Hashable], rewards: Sequence[float]) -> list[float]:
        if len(prompts) != len(rewards):
            raise ValueError(f"{len(prompts)} prompts but {len(rewards)} rewards")
        if not all(map(math.isfinite, rewards)):
            raise ValueError("rewards must be finite")
        if not self.history:
            self.clear()
        groups = [self._groups[prompt].add([reward]) for prompt, reward in zip(prompts, rewards, strict=True)]
        shared = None
        if self.deviation == "batch":
            shared = _Moments().add(rewards).deviation
        elif self.deviation == "largest":
            shared = max((group.deviation for group in groups), default=0.0)
        return [self._weight(reward, group, shared) for reward, group in zip(rewards, groups, strict=True)]

    def _weight(self, reward: float, group: _Moments, shared: float | None) -> float:
        if self.method == "grpo":
            return (reward - group.mean) / ((group.deviation if shared is None else shared) + EPSILON)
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
        return sum(group.count for group in self._groups.values()) / max(1, len(self._groups))
