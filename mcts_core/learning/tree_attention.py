"""Attention over a packed row, in which each token sees only its ancestors.

A dense mask would cost the square of the row's length. In depth-first order, a block of queries sees only itself and
the ancestors of its first token, so each block attends to that short list of keys with an ordinary fused kernel.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from mcts_core.attention import masked_attention
from mcts_core.learning.packing import Packed

NAME = "mcts_dpo_tree"
BLOCK_TOKENS = {"cpu": 128, "cuda": 512}
# A row keeps its masks and its copies of keys while its blocks have at most this many keys a query. In a longer
# response every block sees all that came before, and what it needs is made twice instead, once for each pass.
KEPT_KEYS = 6


@dataclass(frozen=True, slots=True)
class Layout:
    ends: Tensor
    positions: Tensor
    size: int
    """Queries a block."""
    keys: Tensor
    """The keys of all blocks, one block after another."""
    key_counts: list[int]
    _masks: dict[int | None, list[Tensor]] = field(default_factory=dict, init=False)

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Where each block begins, and its keys."""
        return zip(range(0, len(self.ends), self.size), self.keys.split(self.key_counts), strict=True)

    def mask(self, first: int, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
        """Additive, as the kernels want it: [queries, keys], 0 where the key is an ancestor within the window."""
        queries = torch.arange(first, min(first + self.size, len(self.ends)), device=keys.device)[:, None]
        visible = (keys <= queries) & (queries < self.ends[keys])
        if window is not None:
            visible &= self.positions[keys] > self.positions[queries] - window
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Those of all blocks. All layers share them, also for the backward pass."""
        if window not in self._masks:
            self._masks[window] = [self.mask(*block, window, dtype) for block in self.blocks()]
        return self._masks[window]


def layout(row: Packed, device: torch.device) -> Layout:
    ends, size = numpy.array(row.ends), BLOCK_TOKENS.get(device.type, 512)
    keys = [numpy.flatnonzero(ends[: first + size] > first) for first in range(0, len(ends), size)]
    moved = [torch.as_tensor(column, device=device) for column in (ends, row.positions, numpy.concatenate(keys))]
    return Layout(moved[0], moved[1], size, moved[2], [len(block) for block in keys])


def _gather(states: Tensor, places: Tensor) -> Tensor:
    """Along tokens as they lie in memory, so that whole rows are copied, here and in the backward pass."""
    return states[0].transpose(0, 1).index_select(0, places).transpose(0, 1)[None]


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

    def afresh(queries: Tensor, first: int, keys: Tensor) -> Tensor:
        mask = tree_layout.mask(first, keys, sliding_window, query.dtype)
        return masked_attention(queries, _gather(key, keys), _gather(value, keys), mask, scaling)

    queries = query.split(tree_layout.size, 2)
    if len(tree_layout.keys) > KEPT_KEYS * query.shape[2]:
        blocks = zip(queries, tree_layout.blocks(), strict=True)
        outputs = [checkpoint(afresh, part, *block, use_reentrant=False) for part, block in blocks]
    else:
        keys, values = (_gather(states, tree_layout.keys).split(tree_layout.key_counts, 2) for states in (key, value))
        parts = zip(queries, keys, values, tree_layout.masks(sliding_window, query.dtype), strict=True)
        outputs = [masked_attention(q, k, v, mask, scaling) for q, k, v, mask in parts]
    return torch.cat([output.transpose(1, 2) for output in outputs], 1), None


AttentionInterface.register(NAME, attend)
