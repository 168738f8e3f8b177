"""The two ways that search is usually run, as engines, so that the same search code drives every side."""

import asyncio
import random
from collections.abc import Sequence
from pathlib import Path

import torch

from infra import models
from infra.engines.embedded.requests import Request, choose
from mcts_core.config.operations import Precision
from mcts_core.engine import Sample, Sampling, Tokens

JUDGE_BATCH = 8  # sorted by length, batches of this size pad little and already saturate a CPU


class OneAtATime:
    """The research code's way: one `generate` a sample, a second pass for log-probabilities, a third to judge."""

    def __init__(self, folder: Path, precision: Precision) -> None:
        self.model, self.end_tokens = models.load_model(folder, precision), models.end_tokens(folder)

    def _padded(self, rows: Sequence[Tokens]) -> dict[str, torch.Tensor]:
        width = max(map(len, rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
        return {"input_ids": ids, "attention_mask": mask}

    @torch.inference_mode()
    def generate(self, requests: list[Request]) -> list[Sample]:
        """Draws with the product's seeds, so that every side grows the same trees."""
        for request in requests:
            request.rng = random.Random(request.draw.seed)

        def force_choice(_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            logprobs = logits.float().log_softmax(-1)
            tokens = choose(logprobs, requests)
            for request, row, token in zip(requests, logprobs, tokens.tolist(), strict=True):
                if request.finish is None:
                    request.new.append(token)
                    request.logprobs.append(float(row[token]))
                    full = len(request.new) == request.draw.max_tokens
                    request.finish = "eos" if token in self.end_tokens else "length" if full else None
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        longest = max(request.draw.max_tokens for request in requests)
        inputs = self._padded([request.tokens for request in requests])
        self.model.generate(**inputs, max_new_tokens=longest, do_sample=False, logits_processor=[force_choice])
        return [Sample(request.new, request.logprobs, request.finish) for request in requests]

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        samples = []
        for draw in draws:
            [drawn] = self.generate([Request(prefix, draw)])
            with torch.inference_mode():
                logits = self.model(torch.tensor([prefix + drawn.tokens])).logits[0, len(prefix) - 1 : -1]
            logprobs = logits.float().log_softmax(-1)[range(len(drawn.tokens)), drawn.tokens].tolist()
            samples.append(Sample(drawn.tokens, logprobs, drawn.finish))
        return samples

    async def score_next(self, prefix: Tokens, candidates: Tokens, *, affinity: str = "") -> list[float]:
        with torch.inference_mode():
            return self.model(torch.tensor([prefix])).logits[0, -1].float().log_softmax(-1)[candidates].tolist()


class Lockstep(OneAtATime):
    """Waits until every tree has asked, then answers all with one batched `generate` or batched judge passes."""

    def __init__(self, folder: Path, precision: Precision) -> None:
        super().__init__(folder, precision)
        self._waiting: list[tuple[Request, asyncio.Future]] = []
        self._flusher: asyncio.Task | None = None

    def _ask(self, request: Request) -> asyncio.Future:
        self._waiting.append((request, future := asyncio.get_running_loop().create_future()))
        if self._flusher is None or self._flusher.done():
            self._flusher = asyncio.create_task(self._flush())
        return future

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        return list(await asyncio.gather(*(self._ask(Request(prefix, draw)) for draw in draws)))

    async def score_next(self, prefix: Tokens, candidates: Tokens, *, affinity: str = "") -> list[float]:
        return await self._ask(Request(prefix, targets=candidates))

    async def _flush(self) -> None:
        await asyncio.sleep(0.05)
        waiting, self._waiting = sorted(self._waiting, key=lambda item: len(item[0].tokens)), []
        if sampling := [item for item in waiting if item[0].draw]:
            for (_, future), sample in zip(sampling, self.generate([item[0] for item in sampling]), strict=True):
                future.set_result(sample)
        judging = [item for item in waiting if not item[0].draw]
        for start in range(0, len(judging), JUDGE_BATCH):
            batch = judging[start : start + JUDGE_BATCH]
            inputs = self._padded([request.tokens for request, _ in batch])
            positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            with torch.inference_mode():
                logits = self.model(**inputs, position_ids=positions, logits_to_keep=1, use_cache=False).logits
            for (request, future), row in zip(batch, logits[:, -1].float().log_softmax(-1), strict=True):
                future.set_result(row[request.targets].tolist())
