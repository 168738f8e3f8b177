"""Attention over a packed row, in time linear in the row's length.

A dense ancestor mask would cost the square of it. In depth-first order, a block of queries sees only itself and the
ancestors of its first token, so each block attends to that short list of keys with an ordinary fused kernel.
"""

from dataclasses import dataclass
from typing import Any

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


def layout(row: Packed, device: torch.device) -> Layout:
    ends, positions = torch.tensor(row.ends), torch.tensor(row.positions)
    places = torch.arange(len(ends))
    all_keys, visible, distance = [], [], []
    for queries in places.split(BLOCK_TOKENS.get(device.type, 512)):
        keys = places[(places <= queries[-1]) & (ends > queries[0])]
        all_keys.append(keys)
        visible.append(((keys <= queries[:, None]) & (queries[:, None] < ends[keys])).to(device))
        distance.append((positions[queries, None] - positions[keys]).to(device))
    return Layout(torch.cat(all_keys).to(device), visible, distance)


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
    key, value = key.index_select(2, tree_layout.keys), value.index_select(2, tree_layout.keys)
    if query.is_cuda:  # with a mask, CUDA's fused kernel does not take grouped heads
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    query_counts, key_counts = ([mask.shape[axis] for mask in tree_layout.visible] for axis in (0, 1))
    blocks = zip(query.split(query_counts, 2), key.split(key_counts, 2), value.split(key_counts, 2), strict=True)
    outputs = []
    for (q, k, v), visible, distance in zip(blocks, tree_layout.visible, tree_layout.distance, strict=True):
        mask = visible if sliding_window is None else visible & (distance < sliding_window)
        output = scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=q.shape[1] != k.shape[1])
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1), None


AttentionInterface.register(NAME, attend)
