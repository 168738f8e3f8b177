"""Continuous batching: requests join and leave the batch at every step."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from infra.engines.prefix_cache import PrefixCache
from infra.engines.runner import Feed, Runner
from mcts_core.config import EngineConfig
from mcts_core.engine import Alternative, Finish, Sampling, Tokens, Usage
from mcts_core.learning.examples import shared_length

WORTH_WAITING = 4  # tokens that a request must stand to save before it waits a step for another's prefix


@dataclass(eq=False, slots=True)
class Request:
    """With `draw`, samples after `tokens`. Else scores `targets`: as a sequence, or as candidates for one token."""

    tokens: Tokens
    draw: Sampling | None = None
    targets: Tokens = field(default_factory=list)
    outputs: int = 1
    new: Tokens = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[list[Alternative]] = field(default_factory=list)
    finish: Finish | None = None
    cancelled: bool = False
    done: int = 0
    """Positions whose keys and values are in its slot."""
    rng: random.Random | None = None

    @property
    def reusable(self) -> Tokens:
        """The tokens whose logits are not wanted, and so may come from the cache."""
        return self.tokens[: len(self.tokens) - self.outputs]

    @property
    def reach(self) -> int:
        return len(self.tokens) + (self.draw.max_tokens if self.draw else 0)


class Batcher:
    """Running request `i` owns slot `i`. `waiting` may be added to from any thread."""

    def __init__(
        self, runner: Runner, config: EngineConfig, usage: Usage, finish_of: Callable[[Tokens, Sampling], Finish | None]
    ) -> None:
        self.runner, self.config, self.usage, self.finish_of = runner, config, usage, finish_of
        self.cache = PrefixCache(config.cache_mb << 20)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """One forward pass. Returns the requests that it finished."""
        decoding = len(self.running)
        self._admit()
        if not self.running:
            return []
        feeds = [Feed(r.new[-1:] or r.tokens[r.done :], r.done, r.outputs) for r in self.running]
        self._read_out(self.runner.forward(feeds).log_softmax(-1))
        finished = []
        for slot in reversed(range(len(self.running))):
            request = self.running[slot]
            request.done += len(feeds[slot].tokens)
            leaving = request.finish is not None or request.cancelled
            if leaving or slot >= decoding:
                self.cache.add((request.tokens + request.new)[: request.done], self.runner.slot(slot))
            if leaving:
                finished.append(request)
                self._vacate(slot)
        return finished

    def _admit(self) -> None:
        budget, deferred = self.config.batch_tokens, []
        reach = max((request.reach for request in self.running), default=0)
        # Requests admitted in this step, by where they leave the cache, and with which token.
        departures: dict[tuple[int, ...], list[Tokens]] = {}
        while self.waiting and budget > 0 and len(self.running) < self.config.max_requests:
            request = self.waiting.popleft()
            if request.cancelled:
                continue
            reusable, slot = request.reusable, len(self.running)
            known = self.cache.known(reusable)
            rivals = departures.setdefault((known, *reusable[known : known + WORTH_WAITING]), [])
            if self.config.cache_mb and any(shared_length(r, reusable) >= known + WORTH_WAITING for r in rivals):
                deferred.append(request)
                continue
            if not self.runner.make_room(slot + 1, max(reach, request.reach), slot):
                deferred.append(request)
                break
            rivals.append(reusable)
            reach = max(reach, request.reach)
            request.done = self.cache.restore(reusable, self.runner.slot(slot))
            request.rng = random.Random(request.draw.seed) if request.draw and request.draw.temperature else None
            self.running.append(request)
            self.usage.prompt += len(request.tokens)
            self.usage.cached += request.done
            budget -= len(request.tokens) - request.done
        self.waiting.extendleft(reversed(deferred))

    def _vacate(self, slot: int) -> None:
        last = self.running.pop()
        if slot < len(self.running):
            self.running[slot] = last
            self.runner.slot(slot)[..., : last.done, :] = self.runner.slot(len(self.running))[..., : last.done, :]

    def _read_out(self, logprobs: Tensor) -> None:
        sampling, rows, row = [], [], 0
        for request in self.running:
            if request.draw:
                sampling.append(request)
                rows.append(row)
            else:
                places = torch.arange(row, row + request.outputs, device=logprobs.device)
                request.logprobs, request.finish = logprobs[places, request.targets].tolist(), "length"
            row += request.outputs
        if not sampling:
            return
        logprobs = logprobs if len(rows) == len(logprobs) else logprobs[rows]
        _note_alternatives(logprobs, sampling)
        tokens = choose(logprobs, sampling)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
        for request, token, logprob in zip(sampling, tokens.tolist(), chosen, strict=True):
            assert request.draw is not None
            request.new.append(token)
            request.logprobs.append(logprob)
            request.finish = self.finish_of(request.new, request.draw)
        self.usage.sampled += len(sampling)


def _note_alternatives(logprobs: Tensor, requests: list[Request]) -> None:
    wanted = [request.draw.alternatives if request.draw else 0 for request in requests]
    if most := min(max(wanted), logprobs.shape[1]):
        values, tokens = (part.tolist() for part in logprobs.topk(most))
        for request, count, row_tokens, row_values in zip(requests, wanted, tokens, values, strict=True):
            if count:
                request.alternatives.append(list(zip(row_tokens[:count], row_values, strict=False)))


def choose(logprobs: Tensor, requests: list[Request]) -> Tensor:
    """Invert each row's distribution at one uniform number from its own seed, so that the batch does not matter."""
    draws = [request.draw for request in requests if request.draw]
    greedy = [row for row, draw in enumerate(draws) if draw.temperature == 0]
    if len(greedy) == len(draws):
        return logprobs.argmax(-1)
    if all(draw.temperature in (0, 1) for draw in draws):
        weights = logprobs.exp()
    else:
        weights = (logprobs / logprobs.new_tensor([draw.temperature or 1 for draw in draws])[:, None]).softmax(-1)
    for row, draw in enumerate(draws):
        if draw.top_k or draw.top_p < 1:
            ranked = weights[row].topk(min(draw.top_k or weights.shape[1], weights.shape[1])).values
            kept = ranked[ranked.cumsum(0) - ranked < draw.top_p]
            weights[row].masked_fill_(weights[row] < kept[-1], 0)
    cumulative = weights.cumsum_(-1)
    uniform = logprobs.new_tensor([1 - request.rng.random() if request.rng else 1 for request in requests])
    tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])[:, 0].clamp_(
        max=weights.shape[1] - 1
    )
    if greedy:
        tokens[greedy] = logprobs[greedy].argmax(-1)
    return tokens
