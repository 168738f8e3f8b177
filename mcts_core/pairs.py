"""Preference pairs, read off a stored tree."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from mcts_core.config import PairsConfig
from mcts_core.learning.examples import Pair
from mcts_core.search.tree import Node, Tree
from mcts_core.seeds import derive_seed

DropReason = Literal["unsolved", "unjudged", "tie", "both_right", "margin", "outcome", "too_long", "over_limit"]
TIE = 1e-9


@dataclass(frozen=True, slots=True)
class Side:
    """A child of a fork, with its statistics as of the commit. `chain` follows it through only children."""

    chain: list[Node]
    q: float
    visits: int

    @property
    def node(self) -> Node:
        return self.chain[0]


@dataclass(frozen=True, slots=True)
class Preference:
    fork: Node
    chosen: Side
    rejected: Side

    @property
    def smoothing(self) -> float:
        return min(0.5, self.rejected.visits / (max(1, self.chosen.visits) + self.rejected.visits))

    def as_pair(self, tree: Tree) -> Pair:
        chosen, rejected = ([t for node in side.chain for t in node.tokens] for side in (self.chosen, self.rejected))
        return Pair(tree.response(self.fork), chosen, rejected, self.smoothing)


def select_pairs(
    tree: Tree, config: PairsConfig, max_tokens: int, seed: int
) -> tuple[list[Preference], Counter[DropReason]]:
    """At most one pair a fork. Every fork is either kept or counted under one reason."""
    kept: list[Preference] = []
    dropped: Counter[DropReason] = Counter()
    rng = random.Random(derive_seed(seed, tree.problem))
    unsolved = config.filter == "solved" and bool(tree.answer or tree.outcomes(tree.root)) and not _solved(tree)
    for fork, (best, *others) in _ranked_forks(tree, config.forks == "all"):
        # The top step competes with every sibling that it could fairly be preferred to.
        reasons = [_objection(tree, best, other, config) for other in others]
        eligible = [other for other, reason in zip(others, reasons, strict=True) if reason is None]
        if unsolved or not eligible:
            dropped["unsolved" if unsolved else reasons[-1] or "tie"] += 1
            continue
        rejected = {"worst": eligible[-1], "second_best": eligible[0], "random": rng.choice(eligible)}[config.rejected]
        preference = Preference(fork, best, rejected)
        pair = preference.as_pair(tree)
        if len(tree.prompt) + len(pair.prefix) + max(len(pair.chosen), len(pair.rejected)) > max_tokens:
            dropped["too_long"] += 1
        elif len(kept) >= config.max_per_problem:
            dropped["over_limit"] += 1
        else:
            kept.append(preference)
    return kept, dropped


def _ranked_forks(tree: Tree, every: bool) -> Iterator[tuple[Node, list[Side]]]:
    """Each fork's children, best first by (Q, commit probability, value, N). The committed path comes first."""
    standings = {commit.node: (commit.q, commit.probabilities, commit.visits) for commit in tree.commits}
    for node in tree.nodes if every else ():
        children = tree.children(node)
        standings.setdefault(node.id, ([c.q for c in children], [0.0] * len(children), [c.visits for c in children]))
    for fork, columns in standings.items():
        rows = list(zip(*columns, tree.children(tree.nodes[fork]), strict=True))
        if len(rows) > 1:
            rows.sort(key=lambda row: (row[0], row[1], row[3].value, row[2]), reverse=True)
            yield tree.nodes[fork], [Side(_chain(tree, child), q, visits) for q, _, visits, child in rows]


def _chain(tree: Tree, node: Node) -> list[Node]:
    chain = [node]
    while len(chain[-1].children) == 1:
        chain.extend(tree.children(chain[-1]))
    return chain


def _solved(tree: Tree) -> bool:
    forks = list(_ranked_forks(tree, every=False))
    return bool(forks and tree.leads_right(forks[-1][1][0].node))


def _objection(tree: Tree, best: Side, other: Side, config: PairsConfig) -> DropReason | None:
    if best.node.unjudged or other.node.unjudged:
        return "unjudged"
    if best.q - other.q <= TIE:
        return "tie"
    if best.chain[-1].verdict == other.chain[-1].verdict == "correct":
        return "both_right"
    if best.q - other.q < config.min_margin:
        return "margin"
    if config.filter == "outcome" and (tree.leads_right(best.node), tree.leads_right(other.node)) != (True, False):
        return "outcome"
    return None
