"""Attention over a packed row, in time linear in the row's length.

A dense ancestor mask would cost the square of it. In depth-first order, a block of queries sees only itself and the
ancestors of its first token, so each block attends to that short list of keys with an ordinary fused kernel.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from mcts_core.learning.packing import Packed

NAME = "mcts_dpo_tree"
BLOCK_TOKENS = {"cpu": 128, "cuda": 512}


@dataclass(frozen=True, slots=True)
class Layout:
    keys: Tensor
    """The keys of all blocks, one block after another."""
    visible: list[Tensor]
    """For each block, [queries, keys]: whether the key is an ancestor of the query."""
    distance: list[Tensor]
    """Likewise, how many positions back it is."""
    _masks: dict[int | None, list[Tensor]] = field(default_factory=dict, init=False)

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Additive, as the kernels want them. All layers share them, also for the backward pass."""
        if window not in self._masks:
            near = (
                self.visible
                if window is None
                else [v & (d < window) for v, d in zip(self.visible, self.distance, strict=True)]
            )
            self._masks[window] = [torch.where(mask, 0.0, -torch.inf).to(dtype) for mask in near]
        return self._masks[window]


def layout(row: Packed, device: torch.device) -> Layout:
    ends, positions = (numpy.array(column, "int32") for column in (row.ends, row.positions))
    size, all_keys, visible, distance = BLOCK_TOKENS.get(device.type, 512), [], [], []
    for first in range(0, len(ends), size):
        queries = numpy.arange(first, min(first + size, len(ends)))[:, None]
        all_keys.append(keys := numpy.flatnonzero(ends[: first + size] > first))
        visible.append(torch.as_tensor((keys <= queries) & (queries < ends[keys]), device=device))
        distance.append(torch.as_tensor(positions[queries] - positions[keys], device=device))
    return Layout(torch.as_tensor(numpy.concatenate(all_keys), device=device), visible, distance)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and returns [1, tokens, heads, width]."""
    # Gathered along tokens as they lie in memory, so that whole rows are copied, here and in the backward pass.
    key, value = (
        states[0].transpose(0, 1).index_select(0, tree_layout.keys).transpose(0, 1)[None] for states in (key, value)
    )
    if query.is_cuda:  # with a mask, CUDA's fused kernel does not take grouped heads
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    query_counts, key_counts = ([mask.shape[axis] for mask in tree_layout.visible] for axis in (0, 1))
    blocks = zip(query.split(query_counts, 2), key.split(key_counts, 2), value.split(key_counts, 2), strict=True)
    outputs = []
    for (q, k, v), mask in zip(blocks, tree_layout.masks(sliding_window, query.dtype), strict=True):
        output = scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=q.shape[1] != k.shape[1])
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1), None


AttentionInterface.register(NAME, attend)
