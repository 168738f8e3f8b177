"""Repair: decode greedily, and while the answer is wrong, change it where that was the closest call.

A change is one other token, or the known answer in the place where the response arrived at a wrong one. Either way
the model writes the rest, and the grader has the last word.
"""

import math
import random
from typing import Literal, NamedTuple, cast

from pydantic import PositiveInt

from mcts_core.config.effects import Grows, Searches
from mcts_core.config.search import LeafSettings
from mcts_core.config.section import Fraction
from mcts_core.engine import Alternative, together
from mcts_core.search.expansion import Expander
from mcts_core.search.mending import mentions
from mcts_core.search.strategies.strategy import Strategy
from mcts_core.search.tree import Node, Tree


class Settings(LeafSettings):
    alternatives: Grows[PositiveInt] = 3
    """How many other tokens may be tried at one position."""
    min_promise: Grows[Fraction] = 0
    """Give up when the best untried branch is less likely than this share of the first answer."""
    mend_odds: Searches[Fraction | None] = None
    """On the last try, put a maths problem's known answer in the place where the working arrived at a wrong one, if the
    model gave it at least this share of the wrong one's probability. By default, never."""
    fork: Grows[Literal["likeliest", "random"]] = "likeliest"
    """Where to branch. `random` is a control for experiments."""


class _Fork(NamedTuple):
    """Untried tokens at a position of the answer that ends in `leaf`."""

    logprob: float
    """Of that answer with only this changed: a guess at the answer that the fork would lead to."""
    leaf: Node
    position: int
    tokens: list[Alternative]
    mends: bool = False


async def search(tree: Tree, expander: Expander) -> None:
    config, rng = cast(Settings, expander.config), random.Random(expander.seed)
    wanted = config.alternatives + 1  # the greedy token is one of the likeliest
    leaves = await expander.finish(tree, tree.root, alternatives=wanted)
    first, forks = _logprob(tree, leaves[0]), list[_Fork]()
    for left in reversed(range(config.leaves - 1)):
        if tree.solved:
            break
        for leaf in leaves:
            forks += await _forks(tree, leaf, expander)
        if not forks:
            break
        # The known answer fits wrong working too, so it waits for the last try, and then takes the likeliest place.
        fork = max(forks, key=lambda fork: (fork.mends == (not left), fork.logprob))
        if _promise(fork, first) < config.min_promise:
            break
        if config.fork == "random":
            place = rng.choice(forks)
            fork = next(other for other in forks if other.leaf is place.leaf and other.position == place.position)
        forks = [other for other in forks if other is not fork]
        node = tree.split(fork.leaf, fork.position, expander.prompter.decode)
        *lead, last = fork.tokens
        for token, logprob in lead:
            node = tree.attach(node, Node([token], [logprob], expander.prompter.decode([token]), forced=True))
        leaves = await expander.finish(tree, node, forced=last, alternatives=wanted)
        for leaf in leaves:
            leaf.promise, leaf.mended = _promise(fork, first), fork.mends


def _promise(fork: _Fork, first: float) -> float:
    return math.exp(min(fork.logprob - first, 0))


def _logprob(tree: Tree, leaf: Node) -> float:
    return sum(sum(step.logprobs) for step in tree.path(leaf))


async def _forks(tree: Tree, leaf: Node, expander: Expander) -> list[_Fork]:
    """Those within a new leaf's own tokens. The ones before it were listed with the leaf that it branched from."""
    whole, start = _logprob(tree, leaf), len(tree.response(leaf)) - len(leaf.tokens)
    forks, settled = await _mends(tree, leaf, expander)
    for offset, alternatives in enumerate(leaf.alternatives):
        for token, logprob in alternatives:
            if token != leaf.tokens[offset] and start + offset not in settled:
                forks.append(_Fork(whole - leaf.logprobs[offset] + logprob, leaf, start + offset, [(token, logprob)]))
    return forks


async def _mends(tree: Tree, leaf: Node, expander: Expander) -> tuple[list[_Fork], set[int]]:
    """The forks that put the known answer in, and the positions at which there is then no need to guess."""
    least, labels = cast(Settings, expander.config).mend_odds, expander.labels
    if least is None or not labels or not labels.answer or expander.question.kind != "math" or leaf.verdict != "wrong":
        return [], set()
    response, logprobs = tree.response(leaf), [logprob for step in tree.path(leaf) for logprob in step.logprobs]
    found = mentions(response, labels.answer, expander.prompter)
    # The last mention only repeats what the working arrived at. To change that alone would be to teach a lie.
    places = [
        mention
        for mention in found[:-1]
        if mention.start >= len(response) - len(leaf.tokens) and mention.start + len(mention.mended) < expander.room
    ]
    scores = await together(expander.score(tree, response[: place.start], place.mended) for place in places)
    forks = []
    for place, scored in zip(places, scores, strict=True):
        odds = sum(scored) - sum(logprobs[place.start : place.end])
        if math.exp(min(odds, 0)) >= least:
            forks.append(
                _Fork(sum(logprobs) + odds, leaf, place.start, list(zip(place.mended, scored, strict=True)), True)
            )
    settled = found if len(found) > 1 else []
    return forks, {position for mention in settled for position in range(mention.start, mention.end)}


repair = Strategy(search, Settings)
