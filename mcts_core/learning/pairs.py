"""Preference pairs, read off a stored tree."""

import math
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from mcts_core.config import PairsConfig, validate
from mcts_core.config.built_in import PAIR_RULES
from mcts_core.engine import shared_length
from mcts_core.errors import PluginError
from mcts_core.grading.verdict import GRADED, UNGRADED
from mcts_core.learning.examples import Pair, joined
from mcts_core.plugins import loading
from mcts_core.search.tree import Node, Tree
from mcts_core.seeds import derive_seed
from mcts_core.stretches import stretches_of

DropReason = Literal[
    "unsolved", "unjudged", "tie", "both_right", "margin", "outcome", "cut_off", "too_long", "over_limit"
]
TIE = 1e-9  # Q values that are no further apart count as equal


@dataclass(frozen=True, slots=True)
class Side:
    """One side of a preference: a child of a fork, and the steps that follow it."""

    chain: list[Node]
    """The child and the steps after it. Under the built-in rule it runs to the next fork, or to a leaf."""
    q: float
    """The child's Q, as of the commit if one was made at this fork."""
    visits: int
    """The child's N, at the same moment."""

    @property
    def node(self) -> Node:
        return self.chain[0]


@dataclass(frozen=True, slots=True)
class Preference:
    """A pair as it lies in a tree: two sides that part at `fork`, of which `chosen` is the better."""

    fork: Node
    chosen: Side
    rejected: Side

    @property
    def smoothing(self) -> float:
        """The chance that the preference is wrong: the rejected side's share of the visits, and at most a half."""
        return min(0.5, self.rejected.visits / (max(1, self.chosen.visits) + self.rejected.visits))

    def as_pair(self, tree: Tree) -> Pair:
        """The same pair as token ids, for the trainer."""
        chosen, in_chosen = joined(self.chosen.chain)
        rejected, in_rejected = joined(self.rejected.chain)
        return Pair(tree.response(self.fork), chosen, rejected, self.smoothing, in_chosen, in_rejected)

    @classmethod
    def between(cls, tree: Tree, chosen: Node, rejected: Node) -> "Preference":
        """The preference for one node over another, such as two leaves.

        Each side runs from where their paths part to its node.
        """
        paths = tree.path(chosen), tree.path(rejected)
        shared = shared_length(*([step.id for step in path] for path in paths))
        if shared == min(map(len, paths)):
            raise ValueError("one of the two nodes lies on the way to the other, so they are no alternatives")
        sides = (Side(path[shared:], path[shared].q, path[shared].visits) for path in paths)
        return cls(paths[0][shared - 1] if shared else tree.root, *sides)


class PairRule:
    """Reads a tree's pairs by the rule that a config names, within the limits that hold under every rule."""

    def __init__(self, config: PairsConfig, max_tokens: float) -> None:
        self.config = config
        self.max_tokens = max_tokens
        rule = loading.load(config.rule, "pairs.rule", PAIR_RULES)
        self._rule = loading.with_options(rule, config.options, "pairs.options", "tree, config, rng")

    def __call__(self, tree: Tree, seed: int) -> tuple[list[Preference], Counter[str]]:
        """The pairs that are kept, and the others counted by reason."""
        kept = list[Preference]()
        dropped = Counter[str]()
        for found in self._rule(tree, self.config, random.Random(derive_seed(seed, tree.problem))) or ():
            if isinstance(found, str):
                dropped[found] += 1
                continue
            if not isinstance(found, Preference):
                raise PluginError(
                    f"pairs.rule {self.config.rule} gave a {type(found).__name__}; it must give "
                    "Preference.between(tree, chosen, rejected), or a reason for leaving a pair out"
                )
            pair = found.as_pair(tree)
            sides = (tree.prompt + pair.prefix + side for side in (pair.chosen, pair.rejected))
            longest = max(len(stretch) for side in sides for stretch in stretches_of(side))
            if found.chosen.node.observed or found.rejected.node.observed:
                dropped["differ_in_results"] += 1  # which is none of the model's doing
            elif longest > self.max_tokens:
                dropped["too_long"] += 1
            elif len(kept) >= self.config.max_per_problem:
                dropped["over_limit"] += 1
            else:
                kept.append(found)
        return kept, dropped


def pairs_of(tree: Tree, **settings: Any) -> list[Preference]:
    """A tree's pairs. `settings` are those of the config's `pairs` section."""
    return PairRule(validate(PairsConfig, settings, "pairs."), math.inf)(tree, 0)[0]


def ranked(tree: Tree, config: PairsConfig, rng: random.Random) -> Iterator[Preference | DropReason]:
    """The built-in pair rule: for each fork, its best step against a worse one, or the reason why it gives no pair."""
    unsolved = config.filter == "solved" and _is_graded(tree) and not _solved(tree) and not _has_partial_credit(tree)
    for fork, (best, *others) in _ranked_forks(tree, config.forks == "all"):
        # The top step competes with every sibling that it could fairly be preferred to.
        reasons = [_objection(tree, best, other, config) for other in others]
        eligible = [other for other, reason in zip(others, reasons, strict=True) if reason is None]
        if unsolved:
            yield "unsolved"
        elif not eligible:
            yield reasons[-1] or "tie"
        else:
            options = {"worst": eligible[-1], "second_best": eligible[0], "random": rng.choice(eligible)}
            yield Preference(fork, best, options[config.rejected])


def _is_graded(tree: Tree) -> bool:
    """Whether the tree's answers can be right or wrong. A filter on outcomes cannot judge an open-ended prompt."""
    return bool(tree.answer or tree.outcomes(tree.root))


def _has_partial_credit(tree: Tree) -> bool:
    """Whether the tree has rewards with no threshold, or any other than 0 and 1."""
    return bool(tree.open_rewards or {*tree.rewards(tree.root)} - {0, 1})


def _earns_more(tree: Tree, best: Side, other: Side) -> bool:
    """Whether the best reward after `best` is higher than that after `other`, whatever their verdicts.

    Nothing earns more than a step from the reference solution.
    """
    first, second = tree.rewards(best.node), tree.rewards(other.node)
    return bool(first and second) and not other.node.injected and max(first) > max(second)


def _was_never_graded(tree: Tree, best: Side, other: Side) -> bool:
    """Whether `best` leads only to ungraded answers whose reward was lowered, while `other` leads to a scored one.

    A commit's statistics may date from before such a reward was lowered to that of the worst answer.
    """
    ends = [node for node in tree.subtree(best.node) if node.verdict]
    lowered = bool(ends) and all(node.verdict in UNGRADED and node.reward is not None for node in ends)
    return lowered and bool(tree.outcomes(other.node))


def _ranked_forks(tree: Tree, every: bool) -> Iterator[tuple[Node, list[Side]]]:
    """Each fork's children, best first by (Q, commit probability, value, N). The committed path comes first."""
    standings = {commit.node: (commit.q, commit.probabilities, commit.visits) for commit in tree.commits}
    for node in tree.nodes if every else ():
        children = tree.children(node)
        standings.setdefault(node.id, ([c.q for c in children], [0.0] * len(children), [c.visits for c in children]))
    for fork, columns in standings.items():
        rows = list(zip(*columns, tree.children(tree.nodes[fork]), strict=True))
        rows = [row for row in rows if not tree.is_unscored(row[3])]
        if len(rows) > 1:
            rows.sort(key=lambda row: (row[0], row[1], row[3].value, row[2]), reverse=True)
            yield tree.nodes[fork], [Side(_chain(tree, child), q, visits) for q, _, visits, child in rows]


def _chain(tree: Tree, node: Node) -> list[Node]:
    """`node` and the steps after it, up to the next fork or the end of the answer."""
    chain = [node]
    while len(chain[-1].children) == 1:
        chain.extend(tree.children(chain[-1]))
    return chain


def _solved(tree: Tree) -> bool:
    """Whether the best step at the last fork of the committed path leads to a right answer."""
    forks = list(_ranked_forks(tree, every=False))
    return bool(forks and tree.leads_right(forks[-1][1][0].node))


def _objection(tree: Tree, best: Side, other: Side, config: PairsConfig) -> DropReason | None:
    """The reason why `best` cannot be preferred to `other`, or None if it can."""
    if best.node.unjudged or other.node.unjudged:
        return "unjudged"
    if best.q - other.q <= TIE or _was_never_graded(tree, best, other):
        return "tie"
    if best.chain[-1].is_broken_off and best.chain[-1].verdict in GRADED:
        return "cut_off"  # which would teach the model to break off, whatever it earned
    earns_more = _earns_more(tree, best, other)
    if best.chain[-1].verdict == other.chain[-1].verdict == "correct" and not earns_more:
        return "both_right"
    if best.q - other.q < config.min_margin:
        return "margin"
    decided = earns_more or (tree.leads_right(best.node), tree.leads_right(other.node)) == (True, False)
    return "outcome" if config.filter == "outcome" and _is_graded(tree) and not decided else None
