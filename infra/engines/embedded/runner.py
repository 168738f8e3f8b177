"""One forward pass over many sequences, each at its own position, with no padding.

New tokens of all sequences go through the model as one flat row. Each sequence owns a slot of keys and values, which
attention writes and reads in place.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers import AttentionInterface

from infra.engines.embedded.last_token import PaddedAttention, SparseAttention
from infra.engines.embedded.prompt_attention import Prompt, PromptAttention, of_like_size
from mcts_core.engine import Tokens
from mcts_core.errors import UserError
from mcts_core.modelling import onednn
from mcts_core.modelling.attention import avoid_cudnn
from mcts_core.modelling.families import obstacle, rounding_tolerance, trial_tokens

NAME = "mcts_dpo_slots"


@dataclass(frozen=True, slots=True)
class Feed:
    """New tokens for a slot that already holds `start` positions. Logits are wanted after the last `outputs`."""

    tokens: Tokens
    start: int
    outputs: int


class _Step:
    """Where the tokens of one pass belong. Feed `i` is for slot `i`."""

    def __init__(self, feeds: Sequence[Feed], states: Tensor) -> None:
        device = states.device
        self.states = states
        counts = torch.tensor([len(feed.tokens) for feed in feeds])
        self.slots = torch.repeat_interleave(counts).to(device)
        self.positions = torch.tensor(
            [p for f in feeds for p in range(f.start, f.start + len(f.tokens))], device=device
        )
        ends = counts.cumsum(0).tolist()
        self.outputs = [i for feed, end in zip(feeds, ends, strict=True) for i in range(end - feed.outputs, end)]
        self.prompts = [
            Prompt(slot, range(end - len(feed.tokens), end), feed.start + len(feed.tokens))
            for slot, (feed, end) in enumerate(zip(feeds, ends, strict=True))
            if len(feed.tokens) > 1
        ]
        self.decoding = {slot: feed.start for slot, feed in enumerate(feeds) if len(feed.tokens) == 1}
        self.last = torch.tensor([ends[slot] - 1 for slot in self.decoding], device=device, dtype=torch.long)
        self._plans: dict[tuple[int | None, int], tuple[Any, list[PromptAttention]]] = {}

    def plan(self, window: int | None, heads: int) -> tuple[Any, list[PromptAttention]]:
        """The attention of the decoding sequences, if any, and that of the prompts. Layers share them."""
        if (window, heads) not in self._plans:
            keys, slots, positions = self.states[0, 0], list(self.decoding), list(self.decoding.values())
            kind = SparseAttention if keys.is_cpu else PaddedAttention
            self._plans[window, heads] = (
                kind(slots, positions, window, heads, keys) if slots else None,
                [PromptAttention(group, self.positions, window, keys.dtype) for group in of_like_size(self.prompts)],
            )
        return self._plans[window, heads]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    slot_step: _Step,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and returns [1, tokens, heads, width]."""
    step, (keys, values) = slot_step, slot_step.states[module.layer_idx]
    keys[step.slots, :, step.positions] = key[0].transpose(0, 1).to(keys.dtype)
    values[step.slots, :, step.positions] = value[0].transpose(0, 1).to(keys.dtype)
    attend_last, prompt_groups = step.plan(sliding_window, query.shape[1])
    flat, scale = query[0].transpose(0, 1).to(keys.dtype), scaling or query.shape[-1] ** -0.5
    if not step.prompts:
        return attend_last(flat, keys, values, scale).to(query.dtype)[None], None
    output = torch.empty_like(flat, memory_format=torch.contiguous_format)
    if attend_last:
        output[step.last] = attend_last(flat[step.last], keys, values, scale)
    for attend in prompt_groups:
        output[attend.places] = attend(flat, keys, values, scale)
    return output.to(query.dtype)[None], None


AttentionInterface.register(NAME, _attend)


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Zeros, because attention multiplies unused positions by zero, which would keep a stray NaN."""
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    untouched = numpy.zeros(math.prod(shape) * like.element_size(), numpy.uint8)  # takes no memory until it is written
    return torch.from_numpy(untouched).view(like.dtype).view(shape)


class Runner:
    @torch.inference_mode()
    def __init__(self, model: Any, budget_bytes: int) -> None:
        """Raises `UserError`, with the reason, for a model that it might get wrong."""
        if reason := obstacle(model.config):
            raise UserError(reason)
        avoid_cudnn()
        self.model, self.budget_bytes = model, budget_bytes
        self.positions_run = 0
        self.vocabulary = model.get_input_embeddings().num_embeddings
        config = model.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape = (config.num_hidden_layers, 2, 0, heads, 0, width)  # layer, key or value, slot, head, position, width
        dtype = torch.float32 if model.device.type == "cpu" else model.dtype  # as `SparseAttention` needs
        self.states = torch.zeros(shape, dtype=dtype, device=model.device)
        self._memory = self.states.flatten(2)
        self.token_bytes = config.num_hidden_layers * 2 * heads * width * self.states.element_size()

        trial = trial_tokens(model, 6)
        expected = model(torch.tensor([trial], device=model.device)).logits[0].float().log_softmax(-1)
        model.set_attn_implementation(NAME)
        if model.device.type == "cpu" and onednn.supports(model.dtype):
            onednn.prepack(model)
        try:
            self.make_room(1, len(trial), 0)
            found = torch.cat([self.forward([Feed(trial[:5], 0, 5)]), self.forward([Feed(trial[5:], 5, 1)])])
            faithful = float((found.log_softmax(-1) - expected).abs().mean()) <= rounding_tolerance(model.dtype)
        except (TypeError, RuntimeError, AttributeError, IndexError):
            faithful = False
        if not faithful:
            raise UserError("the fast one failed its self-check")
        self.positions_run = 0

    def make_room(self, slots: int, length: int, live: int) -> bool:
        """Whether `slots` sequences of `length` fit the budget; if so, they now have room. One always does."""
        if slots <= self.states.shape[2] and length <= self.states.shape[4]:
            return True
        affordable = self.budget_bytes // self.token_bytes
        length = -(-length // 64) * 64
        if slots > 1 and slots * length > affordable:
            return False
        slots = max(slots, min(max(2 * slots, self.states.shape[2]), affordable // length))
        old, shape = self.states, list(self.states.shape)
        shape[2], shape[4] = slots, length
        if (size := math.prod(shape[2:])) > self._memory.shape[2]:
            self._memory = _zeros((*shape[:2], max(size, affordable * shape[3] * shape[5])), old)
        # The new layout lies over the old, since fresh memory costs far more in page faults than a copy does.
        self.states, kept = self._memory[:, :, :size].unflatten(2, shape[2:]), min(length, old.shape[4])
        for new_layer, old_layer in zip(self.states, old, strict=True):
            new_layer[:, :live, :, :kept] = old_layer[:, :live, :, :kept].clone()
        return True

    def slot(self, index: int) -> Tensor:
        return self.states[:, :, index]

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """The wanted logits of all feeds, in order."""
        step, device = _Step(feeds, self.states), self.states.device
        self.positions_run += len(step.positions)
        logits: Tensor = self.model(
            input_ids=torch.tensor([[token for feed in feeds for token in feed.tokens]], device=device),
            position_ids=step.positions[None],
            use_cache=False,
            logits_to_keep=torch.tensor(step.outputs or [0], device=device),  # some kernels take no empty input
            slot_step=step,
        ).logits[0]
        return logits[: len(step.outputs)].float()
