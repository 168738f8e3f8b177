"""A tree as its finished answers: values backed up from them, and the forks at which they part."""

import math
from collections.abc import Iterator

from mcts_core.engine import shared_length
from mcts_core.search.tree import Commit, Node, Tree


def back_up(tree: Tree) -> None:
    """Set each node's statistics from the finished answers below it, and commit the path to the best answer.

    N counts the answers through a node, V is their mean value, and Q = V - the parent's V. Among equally good answers,
    the first is committed.
    """
    some_unscored = any(node.verdict == "unscored" for node in tree.nodes)
    for node in reversed(list(tree.subtree(tree.root))):
        children = tree.children(node)
        node.visits = sum(child.visits for child in children) or node.count
        counted = [child for child in children if not (some_unscored and tree.is_unscored(child))] or children
        total = sum(child.visits * child.v for child in counted)
        node.v = total / sum(child.visits for child in counted) if children else node.value
        for child in children:
            child.q = child.v - node.v
            child.prior = math.exp(child.logprobs[0])
    best = max(
        (n for n in tree.nodes if not n.children),
        key=lambda n: (not n.is_broken_off, n.verdict != "unscored", n.value),
    )
    for step in tree.path(best):
        assert step.parent is not None
        siblings = tree.children(tree.nodes[step.parent])
        visits = [s.visits for s in siblings]
        q = [s.q for s in siblings]
        v = [s.v for s in siblings]
        tree.commits.append(Commit(step.parent, step.id, visits, q, v, [float(s is step) for s in siblings]))


def answers(tree: Tree) -> Iterator[list[Node]]:
    """The path to each finished answer, rollouts included."""
    for node in tree.nodes:
        if node.ending not in (None, "settled"):
            yield tree.path(node)
        yield from ([*tree.path(node), *rollout.lead, rollout] for rollout in node.offshoots if rollout.ending)


def by_token(tree: Tree) -> Tree:
    """The finished answers as a tree that forks exactly where their tokens differ, whichever strategy found them.

    A rollout is a branch like any other here, and nodes have no text.
    """
    merged = Tree(tree.problem, tree.prompt, tree.question, tree.answer, tree.hint, tree.sampled_tokens)
    for path in answers(tree):
        node = merged.root
        depth = 0
        for step in path:
            node = _follow(merged, node, depth, step)
            depth += len(step.tokens)
        last = path[-1]
        if node.ending and last.is_agents_end and (node.verdict, node.reward) != (last.verdict, last.reward):
            node = merged.attach(merged.nodes[node.parent or 0], Node(last.tokens, last.logprobs, observed=True))
        if node.ending:
            node.count += last.count
        else:
            if node.children or node is merged.root:  # another answer goes on from where this one was stopped
                continue
            node.ending = last.ending
            node.verdict = last.verdict
            node.score = last.score
            node.count = last.count
            node.reward = last.reward
    return merged


def _follow(tree: Tree, node: Node, depth: int, step: Node) -> Node:
    """The node at the end of `step`, which begins after `node`. Tokens that the tree lacks are added."""
    done = 0
    while done < len(step.tokens):
        rest = step.tokens[done:]
        child = next((child for child in tree.children(node) if child.tokens[0] == rest[0]), None)
        if child:
            done += shared_length(child.tokens, rest)
            node = tree.split(child, depth + done, lambda _: "")
            node.injected &= step.injected and step.count == 1
        else:
            injected = step.injected and step.count == 1
            forced = step.forced and not done
            return tree.attach(
                node, Node(rest, step.logprobs[done:], injected=injected, forced=forced, observed=step.observed)
            )
    return node
