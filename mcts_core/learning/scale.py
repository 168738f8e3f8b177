"""Rewards that have no threshold. The highest and the lowest that a run has seen stand in for right and wrong."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from mcts_core.search.tree import Node, Tree


@dataclass(frozen=True)
class Scale:
    """The range of a task's rewards."""

    lowest: float = 0.0
    highest: float = 0.0

    @classmethod
    def of(cls, rewards: Iterable[float]) -> Self:
        found = list(rewards)
        return cls(min(found), max(found)) if found else cls()

    def is_top(self, reward: float) -> bool:
        """Whether a reward is the highest. None is while all have been the same, since those may be the worst."""
        return self.lowest < self.highest <= reward

    def share(self, reward: float) -> float:
        """Where a reward lies in the range: from 0 at the lowest to 1 at the highest."""
        return max(0.0, reward - self.lowest) / ((self.highest - self.lowest) or 1)

    def rescaled(self, tree: Tree) -> Tree:
        """The tree with all its rewards as shares of the range."""

        def changed(node: Node) -> Node:
            reward = None if node.reward is None else self.share(node.reward)
            return replace(node, reward=reward, offshoots=list(map(changed, node.offshoots)))

        return replace(tree, nodes=list(map(changed, tree.nodes)))

    def applied_to(self, tree: Tree, as_shares: bool = False) -> Tree:
        """The tree with each answer at the top as `correct`, and with `as_shares`, its rewards from 0 to 1."""

        def changed(node: Node) -> Node:
            is_top = node.verdict == "scored" and self.is_top(node.earned)
            reward = self.share(node.reward) if as_shares and node.reward is not None else node.reward
            offshoots = list(map(changed, node.offshoots))
            return replace(node, verdict="correct" if is_top else node.verdict, reward=reward, offshoots=offshoots)

        return replace(tree, nodes=list(map(changed, tree.nodes))) if tree.open_rewards else tree
