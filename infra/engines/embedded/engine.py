"""The embedded engine: a Transformers model in this process, on the CPU or one GPU."""

import asyncio
import gc
import logging
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from infra import models
from infra.engines.embedded.batcher import Batcher
from infra.engines.embedded.cohorts import Cohorts
from infra.engines.embedded.requests import Request
from infra.engines.embedded.runner import Runner
from infra.machine import allocator, processor
from infra.machine.devices import memory_bytes
from infra.machine.placement import with_cpu_budgets
from mcts_core.config import EngineConfig
from mcts_core.engine import Finish, Probe, Prover, Sample, Sampling, Tokens, Usage, check_tokens
from mcts_core.errors import EngineError, UserError
from mcts_core.modelling.families import obstacle
from mcts_core.modelling.rounding import merged, round_anew

log = logging.getLogger("mcts_dpo")
SETTLE_TURNS = 8  # turns of the event loop in which a finished request's follow-up can join the very next step


class EmbeddedEngine:
    def __init__(self, config: EngineConfig, core_sharers: int = 1) -> None:
        self.config, self.usage = with_cpu_budgets(config, memory_bytes()), Usage()
        self.capacity = self.config.max_requests
        self._core_sharers, self._prover = core_sharers, Prover(config.probe_tolerance)
        self.batcher: Batcher | Cohorts | None = None
        self._thread = ThreadPoolExecutor(1, "engine")
        self._futures: dict[Request, asyncio.Future[None]] = {}
        self._pump: asyncio.Task[None] | None = None
        self._tokenizer: Any = None
        self._end_tokens: set[int] = set()
        self._pieces: dict[int, str] = {}
        self._vocabulary, self._announced = 0, ""

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        requests = [Request(prefix, draw) for draw in draws]
        await self._run(requests)
        return [Sample(r.new, r.logprobs, r.finish or "length", r.alternatives) for r in requests]

    async def score(self, prefix: Tokens, tokens: Tokens, *, affinity: str = "") -> list[float]:
        request = Request(prefix + tokens[:-1], targets=tokens, outputs=len(tokens))
        await self._run([request])
        return request.logprobs

    async def score_next(self, prefix: Tokens, candidates: Tokens, *, affinity: str = "") -> list[float]:
        request = Request(prefix, targets=candidates)
        await self._run([request])
        return request.logprobs

    async def load_weights(self, folder: Path, probe: Probe | None = None, adapter: Path | None = None) -> None:
        await self._drop_model()
        trained_in_float32 = bool(probe and probe.exact and not adapter)
        try:
            await asyncio.wrap_future(self._thread.submit(self._load, folder, adapter, trained_in_float32))
        except (UserError, OSError) as error:
            raise (EngineError(str(error)) if probe else error) from None
        exact = self.batcher is not None and self.batcher.model.dtype == torch.float32
        await self._prover.check(self.score, probe, adapter or folder, exact)

    def _load(self, folder: Path, adapter: Path | None, trained_in_float32: bool) -> None:
        allocator.keep_freed_memory()
        torch.set_num_threads(processor.thread_count(folder, self._core_sharers))
        precision = processor.with_cpu_precision(self.config, folder).precision
        self._tokenizer = self._tokenizer or models.load_tokenizer(folder)  # a run's rounds all have the same
        self._end_tokens = models.end_tokens(folder) | {self._tokenizer.eos_token_id}

        def load() -> Any:
            model = models.load_model(folder, precision)
            if trained_in_float32 and model.dtype == torch.bfloat16:
                round_anew(model, models.load_model(folder, "float32"))
            if adapter:
                import peft

                model = merged(peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu"))
            return model.to(models.default_device())

        model = load()
        self._vocabulary, reason = model.get_input_embeddings().num_embeddings, obstacle(model.config)
        if not reason:
            try:
                self.batcher = Batcher(
                    Runner(model, (self.config.batch_mb or 0) << 20), self.config, self.usage, self._finish_of
                )
            except UserError as unfaithful:
                reason, model = str(unfaithful), load()  # the attempt has changed its layers
        if reason:
            self.batcher = Cohorts(model, self.config, self.usage, self._finish_of)
        path = f"the slow path, with no shared prefixes: {reason}" if reason else "the fast path"
        if path != self._announced:
            self._announced = path
            log.info("The embedded engine runs %s on %s", model.config.model_type, path)

    async def release(self) -> None:
        await self._drop_model()
        allocator.return_freed_memory()

    async def _drop_model(self) -> None:
        if self._pump:
            await self._pump
        if self.batcher:
            model = weakref.ref(self.batcher.model)
            self.batcher.clear()
            self.batcher = None
            if model() is not None:  # some models hold cycles
                gc.collect()
            torch.cuda.empty_cache()

    async def close(self) -> None:
        for request in self._futures:
            request.cancelled = True
        await self.release()
        self._thread.shutdown()

    async def _run(self, requests: list[Request]) -> None:
        if self.batcher is None:
            raise EngineError("the engine has no weights loaded")
        check_tokens(requests[0].tokens, requests[0].targets, self._vocabulary)
        futures = {request: asyncio.get_running_loop().create_future() for request in requests}
        self._futures |= futures
        self.batcher.waiting.extend(requests)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._keep_stepping(self.batcher))
        try:
            for future in futures.values():
                await future
        finally:
            for request, future in futures.items():
                request.cancelled = True
                del self._futures[request]
                if future.done() and not future.cancelled():
                    future.exception()  # seen, so that asyncio does not report it again

    async def _keep_stepping(self, batcher: Batcher | Cohorts) -> None:
        while batcher.waiting or batcher.running:
            try:
                with self.usage.busy:
                    finished, failure = await asyncio.wrap_future(self._thread.submit(_step_until_news, batcher)), None
            except Exception as error:
                finished, failure = list(self._futures), error
                batcher.waiting.clear()
                batcher.running.clear()
            for request in finished:
                if (future := self._futures.get(request)) and not future.done():
                    future.set_exception(failure) if failure else future.set_result(None)
            for _ in range(SETTLE_TURNS):
                await asyncio.sleep(0)

    def _finish_of(self, tokens: Tokens, draw: Sampling) -> Finish | None:
        token = tokens[-1]
        if token in self._end_tokens:
            return "eos"
        if draw.stop:
            if token not in self._pieces:
                self._pieces[token] = self._tokenizer.decode([token])
            piece = self._pieces[token]
            # Decoding is slow, and only a token that holds a stop string's last character can complete it.
            if any(stop[-1] in piece or not stop[-1].isascii() or stop[-1] == " " for stop in draw.stop):
                tail = self._tokenizer.decode(tokens[-4 * max(map(len, draw.stop)) :])
                if any(stop in tail for stop in draw.stop):
                    return "stop"
        return "length" if len(tokens) >= draw.max_tokens else None


def _step_until_news(batcher: Batcher | Cohorts) -> list[Request]:
    while not (finished := batcher.step()) and (batcher.running or batcher.waiting):
        pass
    return finished
