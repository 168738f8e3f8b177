"""Weighted traces, read off stored trees, for the objectives that do not use pairs."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from mcts_core.config import TrainConfig
from mcts_core.learning import whole_tree
from mcts_core.learning.advantages import GroupAdvantages, Method
from mcts_core.learning.examples import Bundle, Trace
from mcts_core.search.tree import Node, Tree


@dataclass(frozen=True, slots=True)
class _Member:
    tree: int
    fork: Node
    steps: list[Node]
    reward: float


def weigh_traces(trees: Sequence[Tree], config: TrainConfig) -> tuple[list[Bundle], Counter[str]]:
    """One bundle a tree, and the candidates left out, by reason. The trees given together are one batch."""
    dropped: Counter[str] = Counter()
    if view := _whole_tree_view(config):
        bundles = [view(tree) for tree in trees]
        return bundles, Counter("no_signal" for bundle in bundles if not bundle.size)
    members = [member for index, tree in enumerate(trees) for member in _members(index, tree, config, dropped)]
    # A node that stands for several samples counts that often in its group's statistics.
    samples = [member for member in members for _ in range(member.steps[-1].count)]
    methods: dict[str, Method] = {"grpo": "grpo", "sft": "sft"}
    advantages = GroupAdvantages(methods.get(config.objective, "rwr"), config.group.deviation)
    weights = advantages.update([(m.tree, m.fork.id) for m in samples], [m.reward for m in samples])
    weight_of = {id(member): weight for member, weight in zip(samples, weights, strict=True)}

    bundles = [Bundle(tree.problem, tree.prompt) for tree in trees]
    for member in members:
        weight = weight_of[id(member)]
        if config.objective == "sft" and member.reward <= config.group.reward_floor:
            dropped["below_floor"] += 1
        elif weight == 0 and config.objective != "ppo":
            dropped["no_signal"] += 1
        else:
            tokens = [token for step in member.steps for token in step.tokens]
            logprobs = [logprob for step in member.steps for logprob in step.logprobs]
            prefix = trees[member.tree].response(member.fork)
            starts = accumulate((len(step.tokens) for step in member.steps), initial=0)
            forced = [start for start, step in zip(starts, member.steps, strict=False) if step.forced]
            bundles[member.tree].traces.append(Trace(prefix, tokens, weight, member.steps[-1].count, logprobs, forced))
    return bundles, dropped


def _whole_tree_view(config: TrainConfig) -> Callable[[Tree], Bundle] | None:
    if config.objective == "tree":
        return partial(whole_tree.right_answers, config=config)
    if config.objective == "value":
        return whole_tree.value_targets
    return whole_tree.step_advantages if config.group.of == "tree" else None


def _members(index: int, tree: Tree, config: TrainConfig, dropped: Counter[str]) -> list[_Member]:
    if config.group.of == "answers":
        finals = [node for node in tree.nodes if node.ending not in (None, "settled")]
        candidates = [(tree.root, tree.path(node)) for node in finals]
    else:
        candidates = [(fork, [c]) for fork in tree.nodes if len(fork.children) > 1 for c in tree.children(fork)]
    by_judge = config.group.reward == "judge" or not tree.outcomes(tree.root)
    members = []
    for fork, steps in candidates:
        outcomes = tree.outcomes(steps[-1])
        reward = steps[-1].score if by_judge else sum(outcomes) / len(outcomes) if outcomes else None
        if config.objective != "sft" and any(step.injected for step in steps):
            dropped["injected"] += 1  # the policy did not sample it
        elif reward is None:
            dropped["unjudged"] += 1
        else:
            members.append(_Member(index, fork, steps, reward))
    return members
