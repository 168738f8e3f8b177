"""Attention under a mask, in memory that grows with a sequence's length and not with its square."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

# The most pairs of a query and a key that one block of the slow path covers.
_block_scores = ContextVar("block_scores", default=1 << 22)
# For each of Transformers' attention implementations, the name under which its blockwise form is registered.
IN_BLOCKS = {"sdpa": "mcts_dpo_fused_blocks", "eager": "mcts_dpo_plain_blocks"}


def avoid_cudnn() -> None:
    """Keep PyTorch from using cuDNN for attention.

    On Hopper and later PyTorch prefers cuDNN, which plans anew for each shape, and our shapes seldom repeat.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextmanager
def blocks_of(scores: int) -> Iterator[None]:
    """A context in which a block covers at most `scores` query-key pairs, so that a short self-check meets several."""
    token = _block_scores.set(scores)
    try:
        yield
    finally:
        _block_scores.reset(token)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Scaled dot-product attention under `mask`, or with none, causal attention.

    `query`, `key` and `value` are [rows, heads, tokens, width], with perhaps fewer heads of keys and values.
    """
    groups = query.shape[1] // key.shape[1]
    if query.is_cuda and groups > 1:  # CUDA's fused kernel for masks takes no grouped heads, and the other is dense
        key, value = (states.repeat_interleave(groups, 1) for states in (key, value))
    is_grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=is_grouped
    )


@dataclass(frozen=True)
class _LateMask:
    """Transformers' description of a mask, from which any of its rows can be made when they are needed."""

    make: Callable[..., Tensor | None]
    arguments: dict[str, Any]
    size: int
    """How many queries one block has."""

    def rows(self, start: int, count: int, keys: int) -> Tensor | None:
        """The mask of `count` queries from `start`, over the first `keys` keys."""
        span = {"q_offset": self.arguments.get("q_offset", 0) + start, "q_length": count, "kv_length": keys}
        return self.make(**self.arguments | span | {"allow_is_causal_skip": False})


def _describe(make: Callable[..., Tensor | None], **arguments: Any) -> Tensor | _LateMask | None:
    """The mask itself if all queries fit into one block, and else a description to make its rows from."""
    size = max(1, _block_scores.get() // (arguments["batch_size"] * arguments["kv_length"]))
    return make(**arguments) if arguments["q_length"] <= size else _LateMask(make, arguments, size)


def _in_blocks(
    fused: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    """Run the model's own attention under its own mask, for a block of queries at a time."""
    attend: Any = sdpa_attention_forward if fused else sys.modules[type(module).__module__].eager_attention_forward
    if not isinstance(attention_mask, _LateMask):
        return attend(module, query, key, value, attention_mask, **options)
    count, keys = query.shape[2], key.shape[2]

    def block(start: int, queries: Tensor) -> Tensor:
        seen = keys - (count - start - queries.shape[2])  # later keys are hidden from all of these queries
        mask = attention_mask.rows(start, queries.shape[2], seen)
        output: Tensor = attend(module, queries, key[:, :, :seen], value[:, :, :seen], mask, **options)[0]
        return output

    parts = zip(range(0, count, attention_mask.size), query.split(attention_mask.size, 2), strict=True)
    return torch.cat([checkpoint(block, *part, use_reentrant=False) for part in parts], 1), None


for _plain, _make in (("sdpa", sdpa_mask), ("eager", eager_mask)):
    AttentionInterface.register(IN_BLOCKS[_plain], partial(_in_blocks, _plain == "sdpa"))
    AttentionMaskInterface.register(IN_BLOCKS[_plain], partial(_describe, _make))
