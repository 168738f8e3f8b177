"""One forward pass over many sequences, each at its own position, with no padding.

New tokens of all sequences go through the model as one flat row. Each sequence owns a slot of keys and values, which
attention writes and reads in place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from mcts_core.engine import Tokens
from mcts_core.errors import UserError
from mcts_core.learning.scoring import rounding_tolerance

NAME = "mcts_dpo_slots"
SLOT_GROUP = 16  # on a CPU, slots attend in groups of this many, each only as far as its longest sequence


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
        self.last = torch.tensor(ends, device=device) - 1
        self.prompts = [
            (slot, slice(end - len(feed.tokens), end), feed.start + len(feed.tokens))
            for slot, (feed, end) in enumerate(zip(feeds, ends, strict=True))
            if len(feed.tokens) > 1
        ]
        size = SLOT_GROUP if device.type == "cpu" and states.shape[0] > SLOT_GROUP else len(feeds)
        self.groups = []
        for first in range(0, len(feeds), size):
            group = feeds[first : first + size]
            if reach := max((feed.start + 1 for feed in group if len(feed.tokens) == 1), default=0):
                self.groups.append((slice(first, first + len(group)), reach))
        self._masks: dict[int | None, tuple[list[Tensor], list[Tensor]]] = {}

    def masks(self, window: int | None) -> tuple[list[Tensor], list[Tensor]]:
        """Additive masks for the groups and for the prompts. All layers share them."""

        def mask(positions: Tensor, reach: int) -> Tensor:
            back = positions.clamp(max=reach - 1)[:, None] - torch.arange(reach, device=positions.device)
            hidden = (back < 0) | (back >= (window or reach))
            return torch.zeros_like(back, dtype=self.states.dtype).masked_fill_(hidden, -torch.inf)

        if window not in self._masks:
            self._masks[window] = (
                [mask(self.positions[self.last[slots]], reach)[:, None, None] for slots, reach in self.groups],
                [mask(self.positions[span], reach) for _, span, reach in self.prompts],
            )
        return self._masks[window]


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
    keys[step.slots, :, step.positions] = key[0].transpose(0, 1)
    values[step.slots, :, step.positions] = value[0].transpose(0, 1)
    group_masks, prompt_masks = step.masks(sliding_window)
    flat = query[0].transpose(0, 1)
    output = torch.empty_like(flat, memory_format=torch.contiguous_format)
    # Heads that share keys act as several queries of one head, so that the keys are read once.
    last = flat[step.last].unflatten(1, (keys.shape[1], -1))
    for (slots, reach), mask in zip(step.groups, group_masks, strict=True):
        known = (keys[slots, :, :reach], values[slots, :, :reach])
        output[step.last[slots]] = scaled_dot_product_attention(last[slots], *known, mask, scale=scaling).flatten(1, 2)
    for (slot, span, reach), mask in zip(step.prompts, prompt_masks, strict=True):
        known = (keys[slot, None, :, :reach], values[slot, None, :, :reach])
        attended = scaled_dot_product_attention(query[:, :, span], *known, mask, scale=scaling, enable_gqa=True)
        output[span] = attended[0].transpose(0, 1)
    return output[None], None


AttentionInterface.register(NAME, _attend)


class _PrepackedLinear(nn.Module):
    """A CPU matrix product repacks its weights at every call, which at small batches takes longer than the product."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 64), linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")
        return result


class Runner:
    @torch.inference_mode()
    def __init__(self, model: Any, budget_bytes: int) -> None:
        self.model, self.budget_bytes = model, budget_bytes
        self.positions_run = self.logits_run = 0
        self.vocabulary = model.get_input_embeddings().num_embeddings
        config = model.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape = (config.num_hidden_layers, 2, 0, heads, 0, width)  # layer, key or value, slot, head, position, width
        self.states = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.token_bytes = config.num_hidden_layers * 2 * heads * width * self.states.element_size()

        trial = [3, 4, 5, 6, 7, 8]
        expected = model(torch.tensor([trial], device=model.device)).logits[0].float().log_softmax(-1)
        model.set_attn_implementation(NAME)
        if model.device.type == "cpu" and model.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            self._prepack()
        try:
            self.make_room(1, len(trial), 0)
            found = torch.cat([self.forward([Feed(trial[:5], 0, 5)]), self.forward([Feed(trial[5:], 5, 1)])])
            faithful = float((found.log_softmax(-1) - expected).abs().mean()) <= rounding_tolerance(model.dtype)
        except (TypeError, RuntimeError, AttributeError, IndexError):
            faithful = False
        if not faithful or getattr(config, "attn_logit_softcapping", None):
            raise UserError(f"the embedded engine cannot run {config.model_type} models; set engine.kind=sglang")
        self.positions_run = self.logits_run = 0

    def _prepack(self) -> None:
        for parent in list(self.model.modules()):
            for name, child in list(parent.named_children()):
                if type(child) is nn.Linear and child.weight.numel() >= 1 << 16:
                    setattr(parent, name, _PrepackedLinear(child))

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
        # Zeros, because attention multiplies unused positions by zero, which would keep a stray NaN.
        self.states, kept = old.new_zeros(shape), min(length, old.shape[4])
        self.states[:, :, :live, :, :kept] = old[:, :, :live, :, :kept]
        return True

    def slot(self, index: int) -> Tensor:
        return self.states[:, :, index]

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """The wanted logits of all feeds, in order."""
        step, device = _Step(feeds, self.states), self.states.device
        self.positions_run += len(step.positions)
        self.logits_run += len(step.outputs)
        logits: Tensor = self.model(
            input_ids=torch.tensor([[token for feed in feeds for token in feed.tokens]], device=device),
            position_ids=step.positions[None],
            use_cache=False,
            logits_to_keep=torch.tensor(step.outputs, device=device),
            slot_step=step,
        ).logits[0]
        return logits.float()
