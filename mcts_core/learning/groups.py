"""Views that read weighted traces off stored trees. A group is the answers to a problem, or the steps at a fork."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from mcts_core.config.effects import Selects
from mcts_core.config.section import Section
from mcts_core.config.train import TrainSettings
from mcts_core.grading.verdict import GRADED
from mcts_core.learning.advantages import Method, group_weights
from mcts_core.learning.examples import ExampleGroup, Trace
from mcts_core.search.tree import Node, Tree

# From a batch of trees to one bundle a tree, and the candidates left out, by reason.
TraceView = Callable[[Sequence[Tree], Any], tuple[list[ExampleGroup], Counter[str]]]


class GroupConfig(Section):
    of: Selects[Literal["answers", "siblings", "tree"]] = "answers"
    """A group is the whole answers to one problem, or the steps at one fork. With `tree`, `grpo` gives each step the
    share of right answers after it, minus that before it."""
    reward: Selects[Literal["outcome", "judge"]] = "outcome"
    """The grader's reward, or the judge's score. Open-ended prompts always use the judge."""
    deviation: Selects[Literal["group", "batch", "largest", "mean"]] = "group"
    """What GRPO's advantages are divided by: the standard deviation of the group, that of the batch, the largest of any
    group, or the group's `mean` reward (MaxRL), which favours hard problems."""
    reward_floor: Selects[float | None] = None
    """`sft` trains on a group's best only if its reward is above this, and `rwr` then weights by the reward itself. By
    default both count from the lowest reward of the run, or with `grading.threshold`, from 0 or a group's lowest."""


class Settings(TrainSettings):
    group: GroupConfig = GroupConfig()


def each_tree(read: Callable[[Tree, Any], ExampleGroup]) -> TraceView:
    """The view of a function that needs to see only one tree."""

    def view(trees: Sequence[Tree], config: TrainSettings) -> tuple[list[ExampleGroup], Counter[str]]:
        bundles = [read(tree, config) for tree in trees]
        return bundles, Counter("no_signal" for bundle in bundles if not bundle.size)

    return view


@dataclass(frozen=True, slots=True)
class _Member:
    tree: int
    fork: Node
    steps: list[Node]
    reward: float

    def as_trace(self, tree: Tree, weight: float) -> Trace:
        return Trace.sampled(tree.response(self.fork), self.steps, weight, self.steps[-1].count)


@dataclass(frozen=True)
class _Weighing:
    method: Method
    keeps_zeros: bool = False
    whole_only: bool = False
    """Its answers are made likelier whatever they earned, so none may be broken off."""
    imitates: bool = False
    """Steps that the model did not sample count too, and only rewards above the floor do."""

    def __call__(self, trees: Sequence[Tree], config: Settings) -> tuple[list[ExampleGroup], Counter[str]]:
        dropped: Counter[str] = Counter()
        members = [member for index, tree in enumerate(trees) for member in self._members(index, tree, config, dropped)]
        # A node that stands for several samples counts that often in its group's statistics.
        samples = [member for member in members for _ in range(member.steps[-1].count)]
        forks = [(sample.tree, sample.fork.id) for sample in samples]
        floors = dict.fromkeys(forks, config.group.reward_floor or 0.0)
        if config.group.reward_floor is None and not self.keeps_zeros:
            for fork, sample in zip(forks, samples, strict=True):
                floors[fork] = min(floors[fork], sample.reward)
        shifted = self.method == "rwr" and config.group.reward_floor is None
        rewards = [
            sample.reward - floors[fork] if shifted else sample.reward
            for fork, sample in zip(forks, samples, strict=True)
        ]
        weights = group_weights(forks, rewards, self.method, config.group.deviation)
        weight_of = {id(member): weight for member, weight in zip(samples, weights, strict=True)}

        bundles = [ExampleGroup(tree.problem, tree.prompt) for tree in trees]
        for member in members:
            if self.imitates and member.reward <= floors[member.tree, member.fork.id]:
                dropped["below_floor"] += 1
            elif (weight := weight_of[id(member)]) or self.keeps_zeros:
                bundles[member.tree].traces.append(member.as_trace(trees[member.tree], weight))
            else:
                dropped["no_signal"] += 1
        return bundles, dropped

    def _members(self, index: int, tree: Tree, config: Settings, dropped: Counter[str]) -> list[_Member]:
        if config.group.of == "answers":
            candidates = [(tree.root, tree.path(leaf)) for leaf in tree.leaves()]
        else:
            forks = [fork for fork in tree.nodes if len(fork.children) > 1]
            candidates = [(fork, [child]) for fork in forks for child in tree.children(fork) if not child.observed]
        by_judge = config.group.reward == "judge" or not (
            tree.outcomes(tree.root) or any(n.verdict for n in tree.nodes)
        )
        members = []
        for fork, steps in candidates:
            rewards = tree.rewards(steps[-1])
            earned = fmean(rewards) if rewards else None
            reward = steps[-1].score if by_judge else earned
            if not self.imitates and any(step.injected for step in steps):
                dropped["injected"] += 1  # the policy did not sample it
            elif self.whole_only and steps[-1].is_broken_off and (by_judge or steps[-1].verdict in GRADED):
                dropped["cut_off"] += 1
            elif reward is None:
                dropped["unjudged"] += 1
            else:
                members.append(_Member(index, fork, steps, reward))
        return members


best: TraceView = _Weighing("sft", whole_only=True, imitates=True)
"""Each group's best, with a weight of 1."""
rewarded: TraceView = _Weighing("rwr", whole_only=True)
"""Those with a reward other than 0, weighted by it."""
every: TraceView = _Weighing("rwr", keeps_zeros=True)
"""All, weighted by their rewards."""
advantaged: TraceView = _Weighing("grpo")
"""Those that differ from their group's mean, weighted by how much."""
