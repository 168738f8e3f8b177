"""Examples from every answer in a tree, rollouts included, in which each shared token stands once."""

from collections.abc import Sequence

from mcts_core.grading.verdict import GRADED, UNGRADED
from mcts_core.learning.examples import ExampleGroup, Pair, Trace, joined
from mcts_core.search.leaves import by_token
from mcts_core.search.tree import Node, Tree


def right_answers(searched: Tree, contrast: str, by_reward: bool) -> ExampleGroup:
    """The examples of the `tree` objective: a trace of each right answer, from where it leaves the earlier ones.

    Unless `contrast` is "none", a pair is added wherever such an answer leaves a wrong branch. With `by_reward`, a tree
    that has rewards gives only its best answer.
    """
    tree = by_token(searched)
    seen = set[int]()
    group = ExampleGroup(tree.problem, tree.prompt)
    right = [node for node in tree.nodes if node.verdict == "correct" and not node.is_broken_off]
    has_rewards = any(node.reward is not None and node.verdict not in UNGRADED for node in tree.nodes)
    wanted = _best_rewarded(tree) if by_reward and has_rewards else right
    leading = {step.id for leaf in wanted for step in tree.path(leaf)}
    for leaf in wanted:
        new = [step for step in tree.path(leaf) if step.id not in seen]
        seen.update(step.id for step in new)
        whole, unscored = joined(tree.path(leaf))
        tokens, observed = joined(new)
        # A trace's loss is a mean over its own tokens; the weight makes it a share of the mean over the whole answer.
        share = (len(tokens) - len(observed)) / (len(whole) - len(unscored))
        if share:
            group.traces.append(Trace(whole[: -len(tokens)], tokens, share, observed=observed))
        for step in (step for step in new if contrast != "none" and not step.observed):
            fork = _parent(tree, step)
            rivals = (other for other in tree.children(fork) if other.id not in leading and not tree.is_unscored(other))
            if rival := next(rivals, None):
                reach = 1 if contrast == "token" else None
                group.pairs.append(Pair(tree.response(fork), step.tokens[:reach], rival.tokens[:reach]))
    return group


def _best_rewarded(tree: Tree) -> list[Node]:
    """The likeliest of the whole answers with the highest reward, if it is correct or some other earned less."""
    whole = [node for node in tree.nodes if node.verdict in GRADED and not node.is_broken_off]
    if not whole:
        return []
    best = max(whole, key=lambda node: (node.earned, sum(sum(step.logprobs) for step in tree.path(node))))
    return [best] if best.verdict == "correct" or min(tree.rewards(tree.root)) < best.earned else []


def step_advantages(searched: Tree) -> ExampleGroup:
    """A trace of each stretch between forks, weighted by how much it raises the mean reward."""
    tree = by_token(searched)
    traces = []
    for step in tree.nodes[1:]:
        fork = _parent(tree, step)
        advantage = _mean(tree.rewards(step)) - _mean(tree.rewards(fork))
        if advantage and tree.rewards(step) and not tree.copied(step) and not step.observed:
            traces.append(Trace.sampled(tree.response(fork), [step], advantage, len(tree.outcomes(step))))
    return ExampleGroup(tree.problem, tree.prompt, traces=traces)


def every_token(searched: Tree) -> ExampleGroup:
    """A trace of each stretch between forks, counted once for each answer through it. No answer needs a grade."""
    tree = by_token(searched)
    traces = []
    for step in (step for step in tree.nodes[1:] if not step.observed):
        count = sum(node.count for node in tree.subtree(step) if node.ending)
        traces.append(Trace(tree.response(_parent(tree, step)), step.tokens, count=max(1, count)))
    return ExampleGroup(tree.problem, tree.prompt, traces=traces)


def value_targets(searched: Tree) -> ExampleGroup:
    """The examples of a value model: a trace of the response up to each fork and leaf.

    Its weight is the target: the mean reward, from 0 to 1, of the answers that follow.
    """
    tree = by_token(searched)
    group = ExampleGroup(tree.problem, tree.prompt)
    for node in (node for node in tree.nodes[1:] if tree.outcomes(node) and not node.observed):
        tokens, observed = joined(tree.path(node))
        group.traces.append(Trace([], tokens, min(1.0, max(0.0, _mean(tree.rewards(node)))), observed=observed))
    return group


def _parent(tree: Tree, node: Node) -> Node:
    return tree.nodes[node.parent or 0]


def _mean(values: Sequence[float]) -> float:
    return sum(values) / max(1, len(values))
