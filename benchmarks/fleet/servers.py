"""Simulated SGLang servers, each like Qwen3-4B on an H100. The costs are estimates from the hardware's data sheet."""

import asyncio
import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass
from typing import Any

STEP_SECONDS = 4e-3  # reading 8 GB of weights, and launching the kernels
TOKEN_SECONDS = 15e-6  # 8 GFLOP for each token of a step, a prompt's too
CONTEXT_SECONDS = 147e3 / 2.5e12  # reading one earlier token's keys and values
CACHE_TOKENS = 400_000


class Model:
    """Its answers have long-tailed lengths, with a median of about 600 tokens. Longer ones are more often wrong."""

    def __init__(self, prompt_length: int, letters: list[int], right: list[int], wrong: list[int]) -> None:
        self.prompt_length, self._letters, self._endings = prompt_length, letters, (wrong, right)

    def answer(self, body: dict[str, Any]) -> dict[str, Any]:
        """The `meta_info` of a request's reply. It follows from the request alone."""
        tokens, asked = body["input_ids"], body["sampling_params"]
        problem = random.Random(str(tokens[: self.prompt_length]))
        hardness = problem.gauss(0, 1)
        rng = random.Random(hash((*tokens, asked.get("sampling_seed", 0))))
        whole = int(600 * 2.2**hardness * rng.lognormvariate(0, 0.4))
        ending = self._endings[rng.gauss(0.5, 0.6) > hardness]
        written = rng.choices(self._letters, k=max(8, whole - len(tokens) + self.prompt_length)) + ending
        kept = written[: asked["max_new_tokens"]]
        meta = {
            "output_token_logprobs": [(-0.3, token) for token in kept],
            "finish_reason": {"type": "stop" if kept == written else "length"},
        }
        others = [other for token in kept for other in (token, self._letters[token == self._letters[0]])]
        return meta | {
            "output_top_logprobs_idx_flat": others,
            "output_top_logprobs_val_flat": [each for _ in kept for each in (-0.3, -1.4 - 5 * rng.random())],
            "output_top_logprobs_shape": [len(kept), 2],
        }


@dataclass(eq=False)
class _Sequence:
    prefix: int
    cached: int
    """How much of its prefix an earlier request has left in the cache."""
    length: int
    """How many tokens it will write."""
    done: asyncio.Future[None]
    began: int = 0
    """The server's step at which it joined the batch."""


class Server:
    """Each step gives every running sequence a token. Waiting ones join between steps, while their keys will fit."""

    def __init__(self) -> None:
        self.now = 0.0
        self.tokens = 0
        """All that it has sampled, for requests that were dropped too."""
        self._waiting, self._running = deque[_Sequence](), set[_Sequence]()
        self._ends: list[tuple[int, int, _Sequence]] = []
        self._order = itertools.count()
        self._steps = self._context = self._reserved = 0

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    async def run(self, prefix: int, cached: int, length: int, now: float) -> None:
        if not self.has_work:
            self.now = max(self.now, now)
        self._waiting.append(sequence := _Sequence(prefix, cached, length, asyncio.Future()))
        try:
            await sequence.done
        except asyncio.CancelledError:
            if sequence in self._waiting:
                self._waiting.remove(sequence)
            self._leave(sequence)
            raise

    def step(self) -> bool:
        """Returns whether a sequence has ended."""
        while self._waiting and self._reserved + self._waiting[0].prefix + self._waiting[0].length <= CACHE_TOKENS:
            new = self._waiting.popleft()
            new.began = self._steps
            self._running.add(new)
            heapq.heappush(self._ends, (self._steps + new.length, next(self._order), new))
            self._reserved += new.prefix + new.length
            self._context += new.prefix
            self.now += (new.prefix - new.cached) * TOKEN_SECONDS
        self.now += STEP_SECONDS + len(self._running) * TOKEN_SECONDS + self._context * CONTEXT_SECONDS
        self._steps += 1
        self._context += len(self._running)
        self.tokens += len(self._running)
        has_ended = False
        while self._ends and self._ends[0][0] <= self._steps:
            ended = heapq.heappop(self._ends)[2]
            if self._leave(ended):
                ended.done.set_result(None)
                has_ended = True
        return has_ended

    def _leave(self, sequence: _Sequence) -> bool:
        if sequence not in self._running:
            return False
        self._running.remove(sequence)
        self._reserved -= sequence.prefix + sequence.length
        self._context -= sequence.prefix + self._steps - sequence.began
        return True


class Simulation:
    """Stands in for the HTTP connection. Time passes only in the servers, so the client's own work costs none."""

    def __init__(self, urls: list[str], model: Model) -> None:
        self.servers, self.now = {url: Server() for url in urls}, 0.0
        self._model, self._version = model, ""
        self._clock: asyncio.Task[None] | None = None

    async def request(self, url: str, route: str, body: Any = None, admin: bool = False) -> Any:
        if route == "/update_weights_from_disk":
            self._version = body["weight_version"]
        if route != "/generate":
            about = {"dp_size": 1, "device": "cuda", "enable_deterministic_inference": True}
            return about | {"weight_version": self._version, "max_total_num_tokens": CACHE_TOKENS}
        tokens = len(body["input_ids"])
        meta = {"weight_version": self._version, "prompt_tokens": tokens, "cached_tokens": 0}
        if tokens < self._model.prompt_length:  # the client's checks, when it loads weights
            scores = {"input_token_logprobs": [(-1.0, 2)] * (tokens - body.get("logprob_start_len", 0))}
            scores["output_token_logprobs"] = [(-1.0, 2)]
            return {"meta_info": meta | scores | {"finish_reason": {"type": "length"}}}
        meta |= self._model.answer(body)
        if not self._clock or self._clock.done():
            self._clock = asyncio.ensure_future(self._pass_time())
        is_first = tokens == self._model.prompt_length and not body["sampling_params"]["temperature"]
        await self.servers[url].run(tokens, 0 if is_first else tokens - 1, len(meta["output_token_logprobs"]), self.now)
        return {"meta_info": meta}

    async def _pass_time(self) -> None:
        """Step the server that is furthest behind, whenever the search has nothing left to do."""
        loop: Any = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(0)
            if loop._ready:
                continue
            busy = [server for server in self.servers.values() if server.has_work]
            if not busy:
                return
            while not (server := min(busy, key=lambda each: each.now)).step():
                pass
            self.now = max(self.now, server.now)
