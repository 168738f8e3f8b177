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
    """The steps' tokens in one list, and the places in it of those that tools answered."""
    flags = [step.observed for step in steps for _ in step.tokens]
    return [token for step in steps for token in step.tokens], [place for place, flag in enumerate(flags) if flag]


@dataclass(frozen=True, slots=True)
class Pair:
    """A preference between two continuations of the same beginning."""

    prefix: Tokens
    """The tokens after the prompt that both sides follow. They are read and not scored."""
    chosen: Tokens
    """The better continuation."""
    rejected: Tokens
    """The worse continuation."""
    smoothing: float = 0.0
    """The chance that the preference is wrong."""
    chosen_observed: Observed = field(default_factory=list, metadata=_STORED_IF_ANY)
    """The places in `chosen` of what tools answered."""
    rejected_observed: Observed = field(default_factory=list, metadata=_STORED_IF_ANY)
    """The places in `rejected` of what tools answered."""

    @property
    def shared(self) -> int:
        """How many scored tokens both sides begin with."""
        length = shared_length(self.chosen, self.rejected)
        return length - sum(place < length for place in self.chosen_observed)


@dataclass(frozen=True, slots=True)
class Trace:
    """One continuation to train on, with the weight of its loss."""

    prefix: Tokens
    """The tokens after the prompt that it follows. They are read and not scored."""
    tokens: Tokens
    """The continuation."""
    weight: float = 1.0
    """Its advantage or reward."""
    count: int = 1
    """How often it was sampled."""
    logprobs: list[float] = field(default_factory=list)
    """The log-probabilities of its scored tokens, under the policy that sampled them."""
    forced: list[int] = field(default_factory=list)
    """The places, among its scored tokens, of those that the search chose. No importance ratio applies to them."""
    observed: Observed = field(default_factory=list, metadata=_STORED_IF_ANY)
    """The places in `tokens` of what tools answered."""

    @property
    def scored(self) -> int:
        """How many of its tokens the loss covers."""
        return len(self.tokens) - len(self.observed)

    @classmethod
    def sampled(cls, prefix: Tokens, steps: Sequence["Node"], weight: float, count: int) -> "Trace":
        """The trace of steps that the model sampled, with what a policy gradient needs to know of them."""
        own = [step for step in steps if not step.observed]
        starts = accumulate((len(step.tokens) for step in own), initial=0)
        forced = [start for start, step in zip(starts, own, strict=False) if step.forced]
        tokens, observed = joined(steps)
        return cls(prefix, tokens, weight, count, [p for step in own for p in step.logprobs], forced, observed)


@dataclass(frozen=True, slots=True)
class ExampleGroup:
    """One problem's examples, which share prefixes and so train together.

    A source's `count` draws groups by their stored bytes, so renaming a field would change the data of ongoing runs.
    """

    problem: str
    """The problem's key."""
    prompt: Tokens
    """The tokens that all its examples follow."""
    pairs: list[Pair] = field(default_factory=list)
    """The preferences. Beside traces, they are contrasts at those traces' forks, and no examples of their own."""
    traces: list[Trace] = field(default_factory=list)
    """The continuations for the round's objective."""
    lessons: list[Trace] = field(default_factory=list)
    """Supervised continuations that are mixed into that objective (PTX)."""

    @property
    def size(self) -> int:
        """How many examples it counts for in a batch."""
        return len(self.traces) or len(self.pairs)
