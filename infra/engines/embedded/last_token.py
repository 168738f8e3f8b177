"""Attention for the one new token of each decoding sequence, over the keys and values in its slot.

Queries are [sequences, heads, width]. Keys and values are [slots, key heads, positions, width].
"""

import warnings

import numpy
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention


def position_mask(positions: Tensor, reach: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """Additive, [positions, reach]: a token sees itself and what came before, as far back as the window goes."""
    back = positions[:, None] - torch.arange(reach, device=positions.device)
    hidden = (back < 0) | (back >= (window or reach))
    return torch.zeros_like(back, dtype=dtype).masked_fill_(hidden, -torch.inf)


class PaddedAttention:
    """For a GPU: one fused call over all slots up to the last that decodes, as far as the longest sequence."""

    def __init__(self, slots: list[int], positions: list[int], window: int | None, heads: int, keys: Tensor) -> None:
        self.slots, self.count, self.reach = torch.tensor(slots, device=keys.device), max(slots) + 1, max(positions) + 1
        spread = self.slots.new_zeros(self.count).index_copy_(0, self.slots, self.slots.new_tensor(positions))
        self.mask = position_mask(spread, self.reach, window, keys.dtype)[:, None, None]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        spread = queries.new_zeros(self.count, *queries.shape[1:]).index_copy_(0, self.slots, queries)
        # Heads that share keys act as several queries of one head, so that the keys are read once.
        grouped = spread.unflatten(1, (keys.shape[1], -1))
        keys, values = (states[: self.count, :, : self.reach] for states in (keys, values))
        return scaled_dot_product_attention(grouped, keys, values, self.mask, scale=scale).flatten(1, 2)[self.slots]


class SparseAttention:
    """For a CPU, whose fused kernel is slow on so few queries: sparse products that touch no padding. float32 only."""

    def __init__(self, slots: list[int], positions: list[int], window: int | None, heads: int, keys: Tensor) -> None:
        _, key_heads, capacity, _ = keys.shape
        ends = numpy.array(positions) + 1
        lengths = numpy.minimum(ends, window or capacity)
        # One row for each head of each sequence. Its columns are the keys that it sees, counted through all slots.
        key_head = numpy.array(slots)[:, None] * key_heads + numpy.arange(heads) // (heads // key_heads)
        firsts = (key_head * capacity + (ends - lengths)[:, None]).ravel()
        self.lengths = lengths.repeat(heads)
        bounds = numpy.concatenate([[0], self.lengths.cumsum()])
        self.starts = bounds[:-1]
        self.columns = torch.from_numpy(numpy.arange(bounds[-1]) + (firsts - self.starts).repeat(self.lengths))
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            self.seen = torch.sparse_csr_tensor(
                torch.from_numpy(bounds),
                self.columns,
                torch.zeros(len(self.columns)),
                (len(firsts), keys.shape[:-1].numel()),
                check_invariants=False,
            )

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        products = torch.sparse.sampled_addmm(self.seen, queries.flatten(0, 1), keys.flatten(0, 2).T, alpha=scale)
        scores = products.values().numpy()  # NumPy reduces rows of unequal length far faster
        scores -= numpy.maximum.reduceat(scores, self.starts).repeat(self.lengths)
        weights = torch.from_numpy(numpy.exp(scores, out=scores))
        totals, starts = torch.from_numpy(numpy.add.reduceat(scores, self.starts)), torch.from_numpy(self.starts)
        summed = embedding_bag(self.columns, values.flatten(0, 2), starts, mode="sum", per_sample_weights=weights)
        return summed.div_(totals[:, None]).view(queries.shape)
