"""A pair rule: each right answer against wrong ones, from where they part to their ends."""

import random
from collections.abc import Iterator

from mcts_core import Preference, Tree
from mcts_core.config import PairsConfig


def whole_answers(
    tree: Tree, config: PairsConfig, rng: random.Random, *, rivals: int = 2
) -> Iterator[Preference | str]:
    right = [leaf for leaf in tree.leaves() if leaf.verdict == "correct"]
    wrong = [leaf for leaf in tree.leaves() if leaf.verdict != "correct"]
    if not (right and wrong):
        yield "one_sided"  # a reason is counted, and shown in the round's figures
    for chosen in right:
        for rejected in rng.sample(wrong, min(rivals, len(wrong))):
            yield Preference.between(tree, chosen, rejected)
