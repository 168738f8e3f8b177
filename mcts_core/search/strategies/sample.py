"""Whole answers, each sampled from the start: the baseline that a tree has to beat."""

from mcts_core.config.effects import Searches
from mcts_core.config.search import LeafSettings, SamplingSettings
from mcts_core.search.expansion import Expander
from mcts_core.search.strategies.strategy import Strategy
from mcts_core.search.tree import Tree


class Settings(LeafSettings, SamplingSettings):
    until_right: Searches[bool] = False
    """Draw one answer at a time, and stop at the first right one."""


async def search(tree: Tree, expander: Expander) -> None:
    config = expander.config.narrowed_to(Settings)
    temperatures = [0.0 if config.greedy_first and not n else config.temperature for n in range(config.leaves)]
    for group in [[t] for t in temperatures] if config.until_right and expander.labels else [temperatures]:
        await expander.finish(tree, tree.root, group)
        if expander.is_done(tree):
            break


sample = Strategy(search, Settings)
