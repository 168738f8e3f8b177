"""Repair: decode greedily, and while the answer is wrong, change the one token that was the closest call.

That works well on short answers. In a long one, most close calls are about wording, so the search repairs it once and
then starts afresh. In code, where they are about names, it only starts afresh.
"""

import heapq
import math
import random
from itertools import count
from typing import Literal, NamedTuple

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from mcts_core.config.effects import Grows
from mcts_core.config.search import LeafSettings
from mcts_core.engine import Alternative, together
from mcts_core.search.expansion import Expander
from mcts_core.search.strategies.strategy import Strategy
from mcts_core.search.tree import Node, Tree

LONG_REPAIR_COST = 0.5  # of a whole answer, since a fork lies about halfway


class Settings(LeafSettings):
    alternatives: Grows[PositiveInt] = 3
    """How many other tokens may be tried at one position."""
    fork: Grows[Literal["likeliest", "random"]] = "likeliest"
    """Where to branch. `random` is a control for experiments."""
    repair_temperature: Grows[NonNegativeFloat] = 0
    """The temperature of the first answer, and of what follows a fork. Raise it for a model whose makers advise
    against greedy decoding."""
    long_answer: Grows[PositiveInt | None] = 100
    """If the first answer has this many tokens, or is code, the search also samples fresh answers. With null, it
    never does."""
    restart_temperature: Grows[PositiveFloat] = 0.6
    """The temperature of those."""


class _Fork(NamedTuple):
    """An untried token at a position of the answer that ends in `leaf`."""

    logprob: float
    """The answer's log-probability with this one token changed: a guess at the answer that the fork would lead to."""
    lot: int
    """Settles ties, which are common in bfloat16. It follows from the place, and not from the order of the work."""
    leaf: Node
    position: int
    """The token's place in the response."""
    alternative: Alternative
    """The untried token and its log-probability."""

    def rank(self) -> tuple[float, int]:
        return self.logprob, self.lot


class _Repair:
    """The state of the repair search of one tree."""

    def __init__(self, tree: Tree, expander: Expander) -> None:
        self.tree = tree
        self.expander = expander
        self.config = expander.config.narrowed_to(Settings)
        self.rng = random.Random(expander.seed)
        self.wanted = self.config.alternatives + 1  # the token that was taken is one of the likeliest
        self.temperature = self.config.repair_temperature

    async def run(self) -> None:
        """Draw the first answer, and go on in the way that suits its kind and length."""
        [first] = await self._afresh(self.temperature)
        written = sum(len(step.tokens) for step in self.tree.path(first) if not step.observed)
        limit = self.config.long_answer
        if limit and self.expander.splitter.is_code:
            self._look_ahead(with_repairs=False)
            await self._only_restart()
        elif limit and written >= limit:
            self._look_ahead(with_repairs=True)
            await self._repair_and_restart(first)
        else:
            await self._only_repair(first)

    async def _only_repair(self, first: Node) -> None:
        """Take the best fork of any answer so far, again and again."""
        forks = self._forks(first, since=0)
        for _ in range(self.config.leaves - 1):
            if self.expander.is_done(self.tree) or not forks:
                return
            fork = self._choose(forks)
            forks = [other for other in forks if other is not fork]
            for leaf in await self._branch(fork, first):
                forks += self._forks(leaf, since=fork.position)

    async def _repair_and_restart(self, first: Node) -> None:
        """Repair each answer once, and then sample a fresh one, until `leaves` whole answers are paid for."""
        self._avoid_looping(first)
        left = self.config.leaves - 1.0
        latest = [first]
        while not self.expander.is_done(self.tree):
            forks = [fork for leaf in latest if not leaf.is_broken_off for fork in self._forks(leaf, since=0)]
            if forks and left >= LONG_REPAIR_COST:
                await self._branch(self._choose(forks), first)
                left -= LONG_REPAIR_COST
                latest = []
            elif left >= 1:
                left -= 1
                latest = await self._afresh(self.config.restart_temperature)
            else:
                return

    async def _only_restart(self) -> None:
        """Sample fresh answers, until one cannot be beaten or `leaves` are spent."""
        for _ in range(self.config.leaves - 1):
            if not self.expander.is_done(self.tree):
                await self._afresh(self.config.restart_temperature)

    def _avoid_looping(self, first: Node) -> None:
        """An answer that was cut off has most likely looped, and decoding in the same way after a fork would too."""
        if first.is_broken_off:
            self.temperature = max(self.temperature, self.config.restart_temperature)

    def _look_ahead(self, with_repairs: bool) -> None:
        """Have the tries that would follow in turn sampled side by side, if the engine has time to spare."""
        if not self.expander.is_done(self.tree):
            self.expander.rehearse(lambda tree, expander: _Repair(tree, expander)._rehearse(with_repairs))

    async def _rehearse(self, with_repairs: bool) -> None:
        """Make the requests of a search that never finds a right answer, with all its fresh answers at once."""
        [first] = await self._afresh(self.temperature)
        self._avoid_looping(first)

        async def restart() -> None:
            for leaf in await self._afresh(self.config.restart_temperature):
                forks = self._forks(leaf, since=0) if with_repairs and not leaf.is_broken_off else []
                if forks:
                    await self._branch(self._choose(forks), first)

        cost = 1 + LONG_REPAIR_COST * with_repairs
        await together(restart() for _ in range(int((self.config.leaves - 1) / cost)))

    async def _afresh(self, temperature: float) -> list[Node]:
        """The leaf of an answer from the start, or nothing if the tree already has that answer."""
        return await self.expander.finish(self.tree, self.tree.root, [temperature], alternatives=self.wanted)

    async def _branch(self, fork: _Fork, first: Node) -> list[Node]:
        """The leaf of the answer that goes on from a fork, or nothing if the tree already has that answer."""
        node = self.tree.split(fork.leaf, fork.position, self.expander.prompter.decode)
        leaves = await self.expander.finish(self.tree, node, [self.temperature], fork.alternative, self.wanted)
        for leaf in leaves:
            leaf.promise = math.exp(min(fork.logprob - self._logprob(first), 0))
        return leaves

    def _choose(self, forks: list[_Fork]) -> _Fork:
        """The fork to try next: the likeliest, or with `fork=random`, the likeliest token at a random position."""
        if self.config.fork == "likeliest":
            return max(forks, key=_Fork.rank)
        place = self.rng.choice(forks)
        return next(fork for fork in forks if fork.leaf is place.leaf and fork.position == place.position)

    def _forks(self, leaf: Node, since: int) -> list[_Fork]:
        """The answer's forks from the position `since` on. Earlier ones belong to the answer that it branched from."""
        whole = self._logprob(leaf)
        before = list[int]()
        found = list[_Fork]()
        path = self.tree.path(leaf)
        for depth, step in enumerate(path):
            if len(before) >= since and self.expander.episodes.can_branch_after(path[:depth]):
                for place, token, own, row in zip(count(len(before)), step.tokens, step.logprobs, step.alternatives):
                    for other in (other for other in row if other[0] != token):
                        lot = hash((self.expander.seed, place, other[0]))
                        found.append(_Fork(whole + (other[1] - own), lot, leaf, place, other))
            before += step.tokens
        if self.config.fork == "random":
            return found
        return heapq.nlargest(self.config.leaves, found, key=_Fork.rank)  # the rest could never be tried

    def _logprob(self, leaf: Node) -> float:
        """The log-probability of the whole answer that ends in `leaf`."""
        return sum(sum(step.logprobs) for step in self.tree.path(leaf))


async def search(tree: Tree, expander: Expander) -> None:
    """Grow the tree by repair."""
    await _Repair(tree, expander).run()


repair = Strategy(search, Settings)
