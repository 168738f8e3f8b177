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
    """Sample `leaves` whole answers at once, or with `until_right`, one at a time until one cannot be beaten."""
    config = expander.config.narrowed_to(Settings)
    temperatures = [0.0 if config.greedy_first and not n else config.temperature for n in range(config.leaves)]
    one_at_a_time = config.until_right and expander.labels
    groups = [[temperature] for temperature in temperatures] if one_at_a_time else [temperatures]
    for group in groups:
        await expander.finish(tree, tree.root, group)
        if expander.is_done(tree):
            break


sample = Strategy(search, Settings)
