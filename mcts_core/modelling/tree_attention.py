"""Attention over a packed row, in which each token sees only its ancestors.

A dense mask would cost the square of the row's length. In depth-first order, a block of queries sees only itself and
the ancestors of its first token, so each block attends to that short list of keys with an ordinary fused kernel.

A mask rules out the fastest kernel, though. So where a row's sequences share little, each runs as a *chain*: whole,
with what it shares, through the causal kernel, which needs none.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from mcts_core.modelling.attention import masked_attention
from mcts_core.modelling.packing import Packed

NAME = "mcts_dpo_tree"
BLOCK_TOKENS = {"cpu": 128, "cuda": 512}
# A row keeps its masks and its copies of keys while its blocks have at most this many keys a query. In a longer
# response every block sees all that came before, and what it needs is made twice instead, once for each pass.
KEPT_KEYS = 6
MASK_COST = 2  # of a query and a key under a mask, against a pair in the causal kernel


@dataclass(frozen=True, slots=True)
class Chains:
    """A row as its whole sequences, from the root to each leaf."""

    places: Tensor
    """The tokens of all sequences, one sequence after another."""
    lengths: list[int]
    shared: list[int]
    """How many tokens each has in common with those before it."""


@dataclass(frozen=True, slots=True)
class Layout:
    """How attention over one packed row is split into blocks of queries, and which keys each block needs."""

    keys: Tensor
    """The keys of all blocks, one block after another."""
    blocks: list[tuple[Tensor, Tensor]]
    """Each block's queries, as a column, and its keys."""
    ends: Tensor
    """`Packed.ends`, as a tensor."""
    positions: Tensor
    """`Packed.positions`, as a tensor."""
    chains: Chains | None
    """The row's sequences, if they cost less than its blocks."""
    _masks: dict[int | None, list[Tensor]] = field(default_factory=dict, init=False)

    def mask(self, block: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """One block's mask, additive as the kernels want it: 0 where the key is an ancestor within the window."""
        queries, keys = self.blocks[block]
        visible = (keys <= queries) & (queries < self.ends[keys])
        if window is not None:
            visible &= self.positions[queries] - self.positions[keys] < window
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """The masks of all blocks. They are made once, and all layers share them, also for the backward pass."""
        if window not in self._masks:
            self._masks[window] = [self.mask(block, window, dtype) for block in range(len(self.blocks))]
        return self._masks[window]


def layout(row: Packed, device: torch.device) -> Layout:
    """Split a packed row into blocks of queries, and find the keys that each block can see."""
    last = numpy.array(row.ends)
    size = BLOCK_TOKENS.get(device.type, 512)
    seen = [numpy.flatnonzero(last[: first + size] > first) for first in range(0, len(last), size)]
    ends, positions, keys = (
        torch.as_tensor(part, device=device) for part in (last, row.positions, numpy.concatenate(seen))
    )
    queries = torch.arange(len(last), device=device)[:, None].split(size)
    blocks = list(zip(queries, keys.split([len(block) for block in seen]), strict=True))
    # A call of the kernel costs about as much as one square block.
    cost = sum(MASK_COST * len(own) * len(visible) + size**2 for own, visible in blocks)
    return Layout(keys, blocks, ends, positions, _chains(last, numpy.array(row.positions), device, cost, size**2))


def _chains(ends: Any, positions: Any, device: torch.device, most: float, call_cost: int) -> Chains | None:
    """The row's sequences, unless they would cost more than `most`, or their copies would double the row."""
    leaves = numpy.flatnonzero(ends == numpy.arange(1, len(ends) + 1))
    lengths = positions[leaves] + 1
    if lengths.sum() > 2 * len(ends) or (lengths**2 / 2 + call_cost).sum() > most:
        return None
    places = numpy.concatenate([numpy.flatnonzero(ends[: leaf + 1] > leaf) for leaf in leaves])
    shared = lengths - numpy.diff(leaves, prepend=-1)
    return Chains(torch.as_tensor(places, device=device), lengths.tolist(), shared.tolist())


def _gather(states: Tensor, places: Tensor) -> Tensor:
    """The keys or values of the tokens at `places`.

    It selects along tokens as they lie in memory, so that whole rows are copied, here and in the backward pass.
    """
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
    """Attention over a packed row, in the form that Transformers calls.

    It takes [1, heads, tokens, width] and returns [1, tokens, heads, width].
    """
    chains = tree_layout.chains
    if chains and (sliding_window is None or sliding_window >= max(chains.lengths)):
        sequences = (_gather(states, chains.places).split(chains.lengths, 2) for states in (query, key, value))
        own = (
            masked_attention(q, k, v, None, scaling)[:, :, shared:]
            for shared, q, k, v in zip(chains.shared, *sequences, strict=True)
        )
        return torch.cat([output.transpose(1, 2) for output in own], 1), None

    def afresh(queries: Tensor, block: int, keys: Tensor) -> Tensor:
        mask = tree_layout.mask(block, sliding_window, query.dtype)
        return masked_attention(queries, _gather(key, keys), _gather(value, keys), mask, scaling)

    query_counts, key_counts = zip(*((len(queries), len(keys)) for queries, keys in tree_layout.blocks), strict=True)
    queries = query.split(query_counts, 2)
    if len(tree_layout.keys) > KEPT_KEYS * query.shape[2]:
        blocks = zip(queries, enumerate(tree_layout.keys.split(key_counts)), strict=True)
        outputs = [checkpoint(afresh, part, *block, use_reentrant=False) for part, block in blocks]
    else:
        keys, values = (_gather(states, tree_layout.keys).split(key_counts, 2) for states in (key, value))
        parts = zip(queries, keys, values, tree_layout.masks(sliding_window, query.dtype), strict=True)
        outputs = [masked_attention(q, k, v, mask, scaling) for q, k, v, mask in parts]
    return torch.cat([output.transpose(1, 2) for output in outputs], 1), None


AttentionInterface.register(NAME, attend)
