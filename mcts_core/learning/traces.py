"""From stored trees to the examples that a config's objective trains on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from mcts_core.config import Config, TrainConfig
from mcts_core.config.plugin_settings import as_declared
from mcts_core.learning import groups
from mcts_core.learning.examples import Bundle
from mcts_core.learning.pairs import PairRule
from mcts_core.search.tree import Tree
from mcts_core.seeds import derive_seed

TREES_A_BATCH = 1024  # the batch whose deviation can scale group advantages


def weigh_traces(trees: Sequence[Tree], config: TrainConfig) -> tuple[list[Bundle], Counter[str]]:
    """One bundle a tree, and the candidates left out, by reason. The trees given together are one batch."""
    view = config.definition.trains_on
    return (groups.rewarded if view == "pairs" else view)(
        trees, as_declared(config, config.definition.settings, "train")
    )


def pairs_from_trees(trees: Iterable[Tree], config: Config, number: int, dropped: Counter[str]) -> Iterator[Bundle]:
    rule = PairRule(config.pairs, config.prompt.max_tokens)
    for tree in trees:
        kept, reasons = rule(tree, derive_seed(config.seed, number))
        dropped.update(reasons)
        yield Bundle(tree.problem, tree.prompt, [preference.as_pair(tree) for preference in kept])


def from_trees(trees: Iterable[Tree], config: Config, number: int, dropped: Counter[str]) -> Iterator[Bundle]:
    remaining = iter(trees)
    if config.train.definition.on_pairs:
        yield from pairs_from_trees(remaining, config, number, dropped)
    while batch := list(islice(remaining, TREES_A_BATCH)):
        bundles, left_out = weigh_traces(batch, config.train)
        dropped.update(left_out)
        yield from bundles
