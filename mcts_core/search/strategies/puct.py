"""Step-level PUCT (arXiv 2405.00451, section 2.1), with the arithmetic of the paper's code."""

import math
import random
from collections.abc import Awaitable, Callable

from pydantic import Field, NonNegativeFloat, PositiveInt

from mcts_core.config.effects import Grows
from mcts_core.config.search import StepSettings
from mcts_core.search.expansion import Expander
from mcts_core.search.strategies.strategy import Strategy
from mcts_core.search.tree import Commit, Node, Tree

Expand = Callable[[Tree, Node], Awaitable[list[Node]]]


class Settings(StepSettings):
    iterations: Grows[PositiveInt] = 5
    """Iterations before each commit."""
    first_step_factor: Grows[PositiveInt] = 4
    """The first commit gets this many times as many."""
    exploration: Grows[NonNegativeFloat] = 1
    """PUCT's weight on the prior."""
    prior_length_exponent: Grows[NonNegativeFloat] = 1.25
    """The prior is exp(log-probability / length ** this)."""
    diversity_bonus: Grows[bool] = True
    """Favour committing a child whose own children were visited unevenly."""
    commit_temperature: Grows[NonNegativeFloat] = 0
    """Above 0, sample the child to commit."""
    commit_temperature_decay: Grows[float] = Field(default=1, gt=0, le=1)
    """The factor on that temperature at each depth."""


async def search(tree: Tree, expander: Expander) -> None:
    """Grow the tree by PUCT, with steps that the expander samples."""
    await grow(tree, expander.expand, expander.config.narrowed_to(Settings), expander.seed)


async def grow(tree: Tree, expand: Expand, config: Settings, seed: int) -> None:
    """Search and commit one step after another, until the committed path ends.

    `expand` returns a node's children, at least one, each with its tokens, value and ending.
    """
    rng = random.Random(seed)
    root = tree.root
    iterations = config.iterations * config.first_step_factor
    while root.ending is None:
        for _ in range(iterations):
            root.visits += 1
            path = [root]
            while path[-1].ending is None and len(path) <= config.depth:
                node = path[-1]
                if not node.children:
                    adopt(tree, node, await expand(tree, node), config.prior_length_exponent)
                path.append(select(tree, node, config.exploration))
            backup(tree, path)
        tree.commits.append(commit(tree, root, config, rng))
        root = tree.final
        iterations = config.iterations


def adopt(tree: Tree, parent: Node, children: list[Node], length_exponent: float) -> None:
    """Attach new children to `parent`, each with its prior and its first Q."""
    for child in children:
        child.prior = math.exp(sum(child.logprobs) / len(child.logprobs) ** length_exponent)
        child.q = child.value - parent.value
        tree.attach(parent, child)


def select(tree: Tree, node: Node, exploration: float) -> Node:
    """The child with the largest Q + w * P * sqrt(N(parent)) / (1 + N); the first on ties."""
    weight = exploration * math.sqrt(node.visits)
    return max(tree.children(node), key=lambda child: child.q + weight * child.prior / (1 + child.visits))


def backup(tree: Tree, path: list[Node]) -> None:
    """Update the statistics of each node on `path`, from leaf to root, and count a visit to it.

    V is the visit-weighted mean of the children's Q. Q = reward + V, where the reward is the node's value minus its
    parent's.
    """
    for node in reversed(path):
        if node.children:
            total = 0.0
            weights = 0
            for child in tree.children(node):
                total += (child.visits or 1) * child.q
                weights += child.visits or 1
            node.v = total / weights
        reward = 0.0 if node.parent is None else node.value - tree.nodes[node.parent].value
        node.q = reward + node.v
        node.visits += 1


def commit(tree: Tree, node: Node, config: Settings, rng: random.Random) -> Commit:
    """Choose the child of `node` that the search goes on from, and return the record of that decision.

    At a temperature of 0 the most visited child wins, after any diversity bonus. Above 0 the child is sampled.
    """
    children = tree.children(node)
    temperature = config.commit_temperature * config.commit_temperature_decay**node.depth
    if temperature > 0:
        # (e^Q * (children + 1)) ^ (1 / temperature), in logarithms so that it cannot overflow.
        logits = [child.q + math.log(len(child.children) + 1) for child in children]
        weights = [math.exp((logit - max(logits)) / temperature) for logit in logits]
        chosen = rng.choices(children, weights)[0]
    else:

        def merit(child: Node) -> tuple[int, float, float]:
            visits = [grandchild.visits for grandchild in tree.children(child)]
            spread = max(visits) - min(visits) if visits and config.diversity_bonus else 0
            return child.visits * (1 + spread), child.q, child.v

        chosen = max(children, key=merit)
        weights = [float(child is chosen) for child in children]
    return Commit(
        node=node.id,
        child=chosen.id,
        visits=[child.visits for child in children],
        q=[child.q for child in children],
        v=[child.v for child in children],
        probabilities=[weight / sum(weights) for weight in weights],
    )


puct = Strategy(search, Settings)
