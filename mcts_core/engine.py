"""The model as search and evaluation see it: token ids in, token ids and log-probabilities out."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from mcts_core.errors import EngineError

Tokens = list[int]
Alternative = tuple[int, float]  # a token and its log-probability
Finish = Literal["eos", "stop", "length"]
Item = TypeVar("Item")
# The mean difference in log-probability that rounding alone can cause.
FLOAT32_TOLERANCE = 2e-3
BFLOAT16_TOLERANCE = 0.15
CLEAR_UPDATE = 1e-3  # nats a token. Weights that moved less may score a short text as they did before.
USUAL_CAPACITY = 128  # sequences at once
FIXED_TEXT = list(range(2, 34))  # ids that every vocabulary has


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to draw one sample. Temperature 0 is greedy. A sample keeps the whole token that completes a stop string."""

    seed: int
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    alternatives: int = 0
    """How many of the likeliest tokens to report at each position."""


@dataclass(frozen=True, slots=True)
class Sample:
    """New tokens, EOS included, each with its log-probability before temperature and truncation."""

    tokens: Tokens
    logprobs: list[float]
    finish: Finish
    alternatives: list[list[Alternative]] = field(default_factory=list)
    """If they were asked for: each position's likeliest tokens, likeliest first. The one taken may be among them."""


class Stopwatch:
    """Adds up the time in which at least one `with` block of it was open."""

    def __init__(self) -> None:
        self.seconds, self._open, self._since = 0.0, 0, 0.0

    def __enter__(self) -> None:
        self._open += 1
        if self._open == 1:
            self._since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._open -= 1
        if not self._open:
            self.seconds += time.monotonic() - self._since


@dataclass(slots=True)
class Usage:
    """Since the engine started: tokens asked about, found in its cache, and generated; and its time with work to do."""

    prompt: int = 0
    cached: int = 0
    sampled: int = 0
    busy: Stopwatch = field(default_factory=Stopwatch)


@dataclass(frozen=True, slots=True)
class Probe:
    """A few tokens with the trainer's log-probabilities, which show whether an engine serves the trained weights."""

    tokens: Tokens
    """The tokens. All but the first are scored."""
    logprobs: list[float]
    """Their log-probabilities under the new weights."""
    previous: list[float] | None = None
    """The same under the weights that the round began with."""
    exact: bool = True
    """Whether the trainer computed them in float32."""

    def agrees_with(self, other: "Probe") -> bool:
        """Whether two probes are of the same weights, rounding aside."""
        tolerance = FLOAT32_TOLERANCE if self.exact and other.exact else BFLOAT16_TOLERANCE
        return self.tokens == other.tokens and _distance(self.logprobs, other.logprobs) <= tolerance


class Engine(Protocol):
    """What samples from a model, and scores tokens with it.

    Requests that share an `affinity` share prefixes, and go to the same cache.
    """

    usage: Usage

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        """One continuation of `prefix` for each draw."""

    async def score(self, prefix: Tokens, tokens: Tokens, *, affinity: str = "") -> list[float]:
        """The log-probability of each of `tokens`, following `prefix`."""

    async def score_next(self, prefix: Tokens, candidates: Tokens, *, affinity: str = "") -> list[float]:
        """The log-probability of each candidate as the next token."""

    async def load_weights(self, folder: Path, probe: Probe | None = None, adapter: Path | None = None) -> None:
        """Serve this model, under a LoRA adapter if one is given. Raises `EngineError` if it fails the probe."""

    async def release(self) -> None:
        """Give up memory for a trainer, until weights are loaded again."""

    async def close(self) -> None:
        """Stop whatever the engine started."""


def shared_length(first: Tokens, second: Tokens) -> int:
    """The length of the common prefix."""
    limit = min(len(first), len(second))
    if first[:limit] == second[:limit]:
        return limit
    return next(i for i in range(limit) if first[i] != second[i])


def check_tokens(prefix: Tokens, others: Tokens, vocabulary: int) -> None:
    """Raise `ValueError` for an empty prefix or an unknown id, either of which would bring an SGLang server down."""
    if not prefix or min(prefix + others) < 0 or max(prefix + others) >= vocabulary:
        raise ValueError(f"a request needs at least one token, and ids from 0 to {vocabulary - 1}")


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return sum(abs(a - b) for a, b in zip(first, second, strict=True)) / len(first)


class Prover:
    """Proves, after each load, that one copy of a model serves the trainer's weights.

    A server can report a reload that changed nothing. In bfloat16, the trainer's kernels and the engine's differ by
    more than a round changes, so the engine is also compared with itself: new weights must score a fixed text anew.
    """

    def __init__(self, tolerance: float | None) -> None:
        self._tolerance = tolerance
        self._loaded: dict[tuple[float, ...], Probe | None] = {}
        """For each way that the engine has scored the fixed text: the probe of the weights that it then had."""

    async def check(
        self, score: Callable[[Tokens, Tokens], Awaitable[list[float]]], probe: Probe | None, folder: Path, exact: bool
    ) -> None:
        """Raise `EngineError` unless `score`, which is the engine's, fits the probe. `exact` is for float32."""
        scores = tuple(await score(FIXED_TEXT[:1], FIXED_TEXT[1:]))
        earlier = self._loaded.setdefault(scores, probe)
        if not probe:
            return
        served = await score(probe.tokens[:1], probe.tokens[1:])
        error, stale = _distance(served, probe.logprobs), False
        if probe.previous is not None:
            is_unchanged = earlier != probe and _distance(probe.previous, probe.logprobs) >= CLEAR_UPDATE
            # This needs no earlier load, but only float32 is exact enough for it.
            stale = is_unchanged or _distance(served, probe.previous) < (error - 1e-5) / 4
        tolerance = self._tolerance or (FLOAT32_TOLERANCE if exact and probe.exact else BFLOAT16_TOLERANCE)
        if stale or not error <= tolerance:
            raise EngineError(
                f"the engine does not serve the weights in {folder}: its probe log-probabilities differ from the "
                f"trainer's by {error:.2g} on average" + (" and match the previous weights" if stale else "")
            )


async def for_each(items: Iterable[Item], handle: Callable[[Item], Awaitable[None]], in_flight: int) -> None:
    """Handle a stream of items, a bounded number at a time. The first failure stops the rest."""
    remaining = iter(items)

    async def drain() -> None:
        for item in remaining:
            await handle(item)

    await together(drain() for _ in range(in_flight))


async def together(awaitables: Iterable[Awaitable[Item]]) -> list[Item]:
    """Like `asyncio.gather`, but a failure leaves nothing running."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
