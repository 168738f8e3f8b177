"""Repair: decode greedily, and while the answer is wrong, change the one token that was the closest call."""

import heapq
import math
import random
from itertools import count
from operator import itemgetter
from typing import Literal, NamedTuple, cast

from pydantic import PositiveInt

from mcts_core.config.effects import Grows
from mcts_core.config.search import LeafSettings
from mcts_core.config.section import Fraction
from mcts_core.engine import Alternative
from mcts_core.search.expansion import Expander
from mcts_core.search.strategies.strategy import Strategy
from mcts_core.search.tree import Node, Tree


class Settings(LeafSettings):
    alternatives: Grows[PositiveInt] = 3
    """How many other tokens may be tried at one position."""
    min_promise: Grows[Fraction] = 0
    """Give up when the best untried branch is less likely than this share of the first answer."""
    fork: Grows[Literal["likeliest", "random"]] = "likeliest"
    """Where to branch. `random` is a control for experiments."""


class _Fork(NamedTuple):
    """An untried token at a position of the answer that ends in `leaf`."""

    logprob: float
    """Of that answer with this one token changed: a guess at the answer that the fork would lead to."""
    leaf: Node
    position: int
    alternative: Alternative


async def search(tree: Tree, expander: Expander) -> None:
    config, rng = cast(Settings, expander.config), random.Random(expander.seed)
    wanted = config.alternatives + 1  # the greedy token is one of the likeliest
    [leaf] = await expander.finish(tree, tree.root, alternatives=wanted)
    first, forks = _logprob(tree, leaf), _forks(tree, leaf, 0, expander)
    for _ in range(config.leaves - 1):
        if expander.is_done(tree) or not forks:
            break
        fork = max(forks, key=lambda fork: fork.logprob)
        if _promise(fork, first) < config.min_promise:
            break
        if config.fork == "random":
            place = rng.choice(forks)
            fork = next(other for other in forks if other.leaf is place.leaf and other.position == place.position)
        forks = [other for other in forks if other is not fork]
        node = tree.split(fork.leaf, fork.position, expander.prompter.decode)
        for leaf in await expander.finish(tree, node, forced=fork.alternative, alternatives=wanted):
            leaf.promise = _promise(fork, first)
            forks += _forks(tree, leaf, fork.position, expander)


def _promise(fork: _Fork, first: float) -> float:
    return math.exp(min(fork.logprob - first, 0))


def _logprob(tree: Tree, leaf: Node) -> float:
    return sum(sum(step.logprobs) for step in tree.path(leaf))


def _forks(tree: Tree, leaf: Node, since: int, expander: Expander) -> list[_Fork]:
    """Those from where a new leaf has branched off. The ones before were listed with the leaf that it branched from."""
    config, whole, before = cast(Settings, expander.config), _logprob(tree, leaf), list[int]()
    found: list[tuple[float, int, Alternative]] = []
    for step in tree.path(leaf):
        if len(before) >= since and expander.can_branch_after(before):
            rows = zip(count(len(before)), step.tokens, step.logprobs, step.alternatives)
            found += [(whole - own + a[1], place, a) for place, token, own, row in rows for a in row if a[0] != token]
        before += step.tokens
    if config.fork == "likeliest":  # the rest could never be tried
        found = heapq.nlargest(config.leaves, found, key=itemgetter(0))
    return [_Fork(logprob, leaf, place, alternative) for logprob, place, alternative in found]


repair = Strategy(search, Settings)
