"""Whole answers, each sampled from the start: the baseline that a tree has to beat."""

from mcts_core.search.expansion import Expander
from mcts_core.search.tree import Tree


async def sample(tree: Tree, expander: Expander) -> None:
    config = expander.config
    temperatures = [0.0 if config.greedy_first and not n else config.temperature for n in range(config.leaves)]
    for group in [[t] for t in temperatures] if config.until_right and expander.labels else [temperatures]:
        await expander.finish(tree, tree.root, group)
        if tree.solved:
            break
