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

# A view takes a batch of trees and the settings. It returns an example group for each tree, and counts by reason the
# candidates that it left out.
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
    """Make a view from a function that reads the examples off one tree."""

    def view(trees: Sequence[Tree], config: TrainSettings) -> tuple[list[ExampleGroup], Counter[str]]:
        example_groups = [read(tree, config) for tree in trees]
        return example_groups, Counter("no_signal" for example_group in example_groups if not example_group.size)

    return view


@dataclass(frozen=True, slots=True)
class _Member:
    """One member of a group: a whole answer, or one step at a fork."""

    tree: int
    """Its tree's place in the batch."""
    fork: Node
    """The node that all members of its group follow. For whole answers that is the root."""
    steps: list[Node]
    reward: float

    def as_trace(self, tree: Tree, weight: float) -> Trace:
        return Trace.sampled(tree.response(self.fork), self.steps, weight, self.steps[-1].count)


@dataclass(frozen=True)
class _Weighing:
    """A view that weights each member of a group by its reward, as `group_weights` does under `method`."""

    method: Method
    keeps_zeros: bool = False
    """Whether members with a weight of 0 are kept."""
    whole_only: bool = False
    """Whether broken-off answers are left out, as they must be where answers are made likelier whatever they earned."""
    imitates: bool = False
    """Whether steps that the model did not sample count too, and only rewards above the floor do."""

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

        example_groups = [ExampleGroup(tree.problem, tree.prompt) for tree in trees]
        for member in members:
            weight = weight_of[id(member)]
            if self.imitates and member.reward <= floors[member.tree, member.fork.id]:
                dropped["below_floor"] += 1
            elif weight or self.keeps_zeros:
                example_groups[member.tree].traces.append(member.as_trace(trees[member.tree], weight))
            else:
                dropped["no_signal"] += 1
        return example_groups, dropped

    def _members(self, index: int, tree: Tree, config: Settings, dropped: Counter[str]) -> list[_Member]:
        """The members of one tree's groups, with their rewards. Those that cannot be used are counted in `dropped`."""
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
"""The view of each group's best members, with a weight of 1."""
rewarded: TraceView = _Weighing("rwr", whole_only=True)
"""The view of the members with a reward other than 0, weighted by it."""
every: TraceView = _Weighing("rwr", keeps_zeros=True)
"""The view of all members, weighted by their rewards."""
advantaged: TraceView = _Weighing("grpo")
"""The view of the members that differ from their group's mean, weighted by how much."""
