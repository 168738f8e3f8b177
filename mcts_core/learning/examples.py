"""What the trainer reads. Everything is token ids, exactly as they were sampled or first encoded."""

from dataclasses import dataclass, field

from mcts_core.engine import Tokens


@dataclass(frozen=True, slots=True)
class Pair:
    """Two continuations of the prompt and `prefix`. `smoothing` is the chance that the preference is wrong."""

    prefix: Tokens
    chosen: Tokens
    rejected: Tokens
    smoothing: float = 0.0


@dataclass(frozen=True, slots=True)
class Trace:
    """One continuation. `weight` is its advantage or reward; `count` is how often it was sampled."""

    prefix: Tokens
    tokens: Tokens
    weight: float = 1.0
    count: int = 1
    logprobs: list[float] = field(default_factory=list)
    """Under the policy that sampled it."""
    forced: list[int] = field(default_factory=list)
    """Which of the tokens the search chose. They are not samples, so no importance ratio applies to them."""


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
