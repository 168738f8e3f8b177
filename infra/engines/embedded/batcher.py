"""Continuous batching: requests join and leave the batch at every step."""

from collections import deque
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from infra.engines.embedded.prefix_cache import PrefixCache
from infra.engines.embedded.requests import FinishOf, Request, extend
from infra.engines.embedded.runner import Feed, Runner
from mcts_core.engine import USUAL_CAPACITY, Tokens, Usage, shared_length

if TYPE_CHECKING:
    from mcts_core.config import EngineConfig

WORTH_WAITING = 4  # tokens that a request must stand to save before it waits a step for another's prefix


class Batcher:
    """Running request `i` owns slot `i`. `waiting` may be added to from any thread."""

    def __init__(self, runner: Runner, config: "EngineConfig", usage: Usage, finish_of: FinishOf) -> None:
        self.runner, self.config, self.usage, self.finish_of = runner, config, usage, finish_of
        self.cache = PrefixCache((config.cache_mb or 0) << 20)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.model = runner.model

    def clear(self) -> None:
        self.cache.clear()

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """One forward pass. Returns the requests that it finished."""
        self._admit()
        if not self.running:
            return []
        feeds = [Feed(r.new[-1:], r.done, 1) if r.new else self._prompt_feed(r) for r in self.running]
        self._read_out(feeds, self.runner.forward(feeds).log_softmax(-1))
        finished = []
        for slot in reversed(range(len(self.running))):
            request = self.running[slot]
            request.done += len(feeds[slot].tokens)
            leaving = request.finish is not None or request.cancelled
            if leaving or request.done == len(request.tokens):
                self.cache.add((request.tokens + request.new)[: request.done], self.runner.slot(slot))
            if leaving:
                finished.append(request)
                self._vacate(slot)
        return finished

    def _prompt_feed(self, request: Request) -> Feed:
        """A long prompt goes in pieces, so that neither its mask nor its logits are ever whole."""
        start, end = request.done, min(request.done + self.config.batch_tokens, len(request.tokens))
        return Feed(request.tokens[start:end], start, max(0, end - max(start, len(request.tokens) - request.outputs)))

    def _admit(self) -> None:
        budget, deferred = self.config.batch_tokens, []
        budget -= sum(len(request.tokens) - request.done for request in self.running if not request.new)
        reach = max((request.reach for request in self.running), default=0)
        # Requests admitted in this step, by where they leave the cache, and with which token.
        departures: dict[tuple[int, ...], list[Tokens]] = {}
        while self.waiting and budget > 0 and len(self.running) < (self.config.max_requests or USUAL_CAPACITY):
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

    def _read_out(self, feeds: list[Feed], logprobs: Tensor) -> None:
        sampling, rows, row = [], [], 0
        for request, feed in zip(self.running, feeds, strict=True):
            if feed.outputs and request.draw:
                sampling.append(request)
                rows.append(row)
            elif feed.outputs:
                targets = request.targets[len(request.logprobs) :][: feed.outputs if request.outputs > 1 else None]
                places = torch.arange(row, row + feed.outputs, device=logprobs.device)
                request.logprobs += logprobs[places, targets].tolist()
                request.finish = "length" if len(request.logprobs) == len(request.targets) else None
            row += feed.outputs
        if sampling:
            extend(sampling, logprobs if len(rows) == len(logprobs) else logprobs[rows], self.finish_of)
            self.usage.sampled += len(sampling)
