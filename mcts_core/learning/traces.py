"""From stored trees to the examples that a config's objective trains on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from mcts_core.config import Config, TrainConfig
from mcts_core.learning import groups
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.pairs import PairRule
from mcts_core.learning.scale import Scale
from mcts_core.search.tree import Tree
from mcts_core.seeds import derive_seed

TREES_A_BATCH = 1024  # the batch whose deviation can scale group advantages


def weigh_traces(
    trees: Sequence[Tree], config: TrainConfig, scale: Scale | None = None
) -> tuple[list[ExampleGroup], Counter[str]]:
    """One group a tree, and the candidates left out, by reason. The trees given together are one batch.

    `scale` is that of the run's rewards, and by default that of these trees'.
    """
    objective = config.definition
    own = config.own
    scale = scale or Scale.of(reward for tree in trees for reward in tree.open_rewards)
    view = groups.rewarded if objective.trains_on == "pairs" else objective.trains_on
    return view([scale.applied_to(tree, objective.takes_shares(own)) for tree in trees], own)


def pairs_from_trees(
    trees: Iterable[Tree], config: Config, number: int, dropped: Counter[str]
) -> Iterator[ExampleGroup]:
    """Each tree's pairs under the config's rule. `dropped` counts the candidates that are left out."""
    rule = PairRule(config.pairs, config.prompt.max_tokens)
    for tree in trees:
        kept, reasons = rule(tree, derive_seed(config.seed, number))
        dropped.update(reasons)
        yield ExampleGroup(tree.problem, tree.prompt, [preference.as_pair(tree) for preference in kept])


def from_trees(
    trees: Iterable[Tree], config: Config, number: int, dropped: Counter[str], scale: Scale | None = None
) -> Iterator[ExampleGroup]:
    """The examples that the config's objective takes from each tree of the round `number`.

    `dropped` counts the candidates that are left out, by reason. `scale` is the range of the run's rewards.
    """
    remaining = iter(trees)
    if config.train.definition.on_pairs:
        yield from pairs_from_trees(map((scale or Scale()).applied_to, remaining), config, number, dropped)
    while batch := list(islice(remaining, TREES_A_BATCH)):
        weighed, left_out = weigh_traces(batch, config.train, scale)
        dropped.update(left_out)
        yield from weighed
