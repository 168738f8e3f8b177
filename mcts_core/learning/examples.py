"""What the trainer reads. Everything is token ids, exactly as they were sampled or first encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

from mcts_core.engine import Tokens, shared_length

if TYPE_CHECKING:  # so that `benchmarks.gpu` runs without pydantic
    from mcts_core.search.tree import Node

# The places among some tokens of those that tools answered. They are read and never scored, and scores leave no gap.
Observed = list[int]
_STORED_IF_ANY = {"exclude_if": lambda places: not places}  # pydantic reads this, and need not be imported


def joined(steps: Sequence["Node"]) -> tuple[Tokens, list[int]]:
    """Their tokens, and the places of the observed ones."""
    flags = [step.observed for step in steps for _ in step.tokens]
    return [token for step in steps for token in step.tokens], [place for place, flag in enumerate(flags) if flag]


@dataclass(frozen=True, slots=True)
class Pair:
    """Two continuations of the prompt and `prefix`. `smoothing` is the chance that the preference is wrong."""

    prefix: Tokens
    chosen: Tokens
    rejected: Tokens
    smoothing: float = 0.0
    chosen_observed: Observed = field(default_factory=list, metadata=_STORED_IF_ANY)
    rejected_observed: Observed = field(default_factory=list, metadata=_STORED_IF_ANY)

    @property
    def shared(self) -> int:
        """How many scored tokens both sides begin with."""
        length = shared_length(self.chosen, self.rejected)
        return length - sum(place < length for place in self.chosen_observed)


@dataclass(frozen=True, slots=True)
class Trace:
    """One continuation. `weight` is its advantage or reward; `count` is how often it was sampled."""

    prefix: Tokens
    tokens: Tokens
    weight: float = 1.0
    count: int = 1
    logprobs: list[float] = field(default_factory=list)
    """Of its scored tokens, under the policy that sampled them."""
    forced: list[int] = field(default_factory=list)
    """Which of those the search chose. They are not samples, so no importance ratio applies to them."""
    observed: Observed = field(default_factory=list, metadata=_STORED_IF_ANY)

    @property
    def scored(self) -> int:
        return len(self.tokens) - len(self.observed)

    @classmethod
    def sampled(cls, prefix: Tokens, steps: Sequence["Node"], weight: float, count: int) -> "Trace":
        own = [step for step in steps if not step.observed]
        starts = accumulate((len(step.tokens) for step in own), initial=0)
        forced = [start for start, step in zip(starts, own, strict=False) if step.forced]
        tokens, observed = joined(steps)
        return cls(prefix, tokens, weight, count, [p for step in own for p in step.logprobs], forced, observed)


@dataclass(frozen=True, slots=True)
class Bundle:
    """One problem's examples, which share prefixes and so train together.

    `traces` are for the round's objective; `lessons` are the supervised traces that are mixed into it (PTX). Pairs that
    come with traces are contrasts at their forks, and do not count as examples of their own.
    """

    problem: str
    prompt: Tokens
    pairs: list[Pair] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    lessons: list[Trace] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.traces) or len(self.pairs)
