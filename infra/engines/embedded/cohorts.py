"""The embedded engine's slow path, for any causal model: its own attention, and Transformers' own cache.

Nothing is padded, since what padding does to recurrent layers, windows and position encodings differs from model to
model. A cohort of requests is read up to the length of its shortest, and then moves on one position a step, in which
some requests are still given their prompt while the others already sample.
"""

from collections import deque
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import Cache

from infra.engines.embedded.requests import FinishOf, Request, extend
from mcts_core.engine import USUAL_CAPACITY, Tokens, Usage
from mcts_core.modelling import families
from mcts_core.modelling.packing import Completion
from mcts_core.modelling.scoring import UNSUITED, Scorer

if TYPE_CHECKING:
    from mcts_core.config import EngineConfig

LENGTH_SPREAD = 64  # how much longer than the shortest a prompt in a cohort may be
PROMPT_BATCHES = 16  # a cohort's first pass may read this many times `engine.batch_tokens`


class Cohorts:
    """Has the interface of `Batcher`."""

    def __init__(self, model: Any, config: "EngineConfig", usage: Usage, finish_of: FinishOf) -> None:
        self.model, self.config, self.usage, self.finish_of = model, config, usage, finish_of
        self.scorer = Scorer(model, packing=False)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._rescales_at = families.rescales_at(model.config)
        self._state: dict[str, Cache] = {}  # the model's cache, under the name of the argument that takes it
        self._length = 0
        self.cached = True
        self.cached = self._cache_works()

    def clear(self) -> None:
        self._state = {}

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """One forward pass. Returns the requests that it finished."""
        if not self.running:
            self._admit()
        if not (cohort := self.running):
            return []
        if cohort[0].outputs > 1:
            whole = Completion(cohort[0].tokens + cohort[0].targets[-1:], len(cohort[0].reusable) + 1)
            cohort[0].logprobs, self.running = self.scorer([whole]).scores[0].tolist(), []
            return cohort
        logprobs = self._next_logprobs([request.tokens + request.new for request in cohort])
        due = [row for row, request in enumerate(cohort) if len(request.tokens) <= self._length]
        for row in due:
            request = cohort[row]
            if not request.draw:
                request.logprobs, request.finish = logprobs[row, request.targets].tolist(), "length"
        if rows := [row for row in due if cohort[row].draw]:
            extend([cohort[row] for row in rows], logprobs[rows], self.finish_of)
            self.usage.sampled += len(rows)
        staying = [row for row, request in enumerate(cohort) if not (request.finish or request.cancelled)]
        self.running, self._length = [cohort[row] for row in staying], self._length + 1
        if len(staying) < len(cohort):
            self._keep(staying)
        return [request for request in cohort if request.finish or request.cancelled]

    def _admit(self) -> None:
        """The oldest request, and those of about its length that fit beside it."""
        queue = [self.waiting.popleft() for _ in range(len(self.waiting))]
        if not (queue := [request for request in queue if not request.cancelled]):
            return
        first, config = queue[0], self.model.config.get_text_config()
        near = [r for r in queue if r.outputs == 1 and abs(len(r.tokens) - len(first.tokens)) <= LENGTH_SPREAD // 2]
        token_bytes = 2 * config.num_hidden_layers * config.hidden_size * self.model.dtype.itemsize  # an upper bound
        affordable = ((self.config.batch_mb or 0) << 20) // (
            token_bytes * max(request.reach for request in [first, *near])
        )
        most = min(
            self.config.max_requests or USUAL_CAPACITY,
            affordable,
            PROMPT_BATCHES * self.config.batch_tokens // len(first.tokens),
        )
        self.running = near[: max(1, most)] if first.outputs == 1 else [first]
        self.waiting.extendleft(request for request in reversed(queue) if request not in self.running)
        self._state, self._length = {}, min(len(request.tokens) for request in self.running)
        self.usage.prompt += sum(len(request.tokens) for request in self.running)

    def _next_logprobs(self, sequences: list[Tokens]) -> Tensor:
        """After the first `_length` tokens of each sequence. The cache, if there is one, holds all but the last."""
        if self._length - 1 == self._rescales_at:
            self._state = {}
        start = self._length - 1 if self._state else 0
        ids = torch.tensor([tokens[start : self._length] for tokens in sequences], device=self.model.device)
        output = self.model(input_ids=ids, use_cache=self.cached, logits_to_keep=1, **self._state)
        self._state = dict([item for item in output.items() if isinstance(item[1], Cache) and self.cached][:1])
        logprobs: Tensor = output.logits[:, -1].float().log_softmax(-1)
        return logprobs

    def _keep(self, rows: list[int]) -> None:
        for cache in self._state.values() if rows else ():
            cache.reorder_cache(torch.tensor(rows, device=self.model.device))
        self._state = self._state if rows else {}

    @torch.inference_mode()
    def _cache_works(self) -> bool:
        """If it does not, or cannot drop a row, every step reads the whole sequence again."""
        ids = families.trial_tokens(self.model, 7)
        expected = self.model(input_ids=torch.tensor([ids[1:]], device=self.model.device), use_cache=False).logits
        try:
            self._length = 5
            self._next_logprobs([ids[:-1], ids[1:]])
            self._keep([1])
            self._length = 6
            error = (self._next_logprobs([ids[1:]]) - expected[:, -1].float().log_softmax(-1)).abs().mean()
        except UNSUITED:
            return False
        return bool(self._state) and float(error) <= families.rounding_tolerance(self.model.dtype)
