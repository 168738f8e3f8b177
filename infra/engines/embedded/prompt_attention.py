"""Attention for the sequences that get several tokens in one pass, such as new prompts."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from infra.engines.embedded.last_token import position_mask
from mcts_core.modelling.attention import masked_attention


class Prompt(NamedTuple):
    """One sequence's new tokens."""

    slot: int
    """Where its keys and values are."""
    places: range
    """Where its tokens are in the pass's flat row."""
    reach: int
    """Its length, with those tokens."""


def of_like_size(prompts: Iterable[Prompt]) -> list[list[Prompt]]:
    """Groups in which padding at most doubles the new tokens, and the length."""
    groups = defaultdict[tuple[int, int], list[Prompt]](list)
    for prompt in prompts:
        groups[len(prompt.places).bit_length(), prompt.reach.bit_length()].append(prompt)
    return list(groups.values())


class PromptAttention:
    """One call for a group of prompts. On a GPU, starting a call for each would take far longer than its work."""

    def __init__(self, prompts: list[Prompt], positions: Tensor, window: int | None, dtype: torch.dtype) -> None:
        width = max(len(prompt.places) for prompt in prompts)
        self.reach = max(prompt.reach for prompt in prompts)
        self.slots = positions.new_tensor([prompt.slot for prompt in prompts])
        # A short prompt is padded with its own last token, whose result is then written more than once.
        padded = [[*prompt.places, *[prompt.places[-1]] * (width - len(prompt.places))] for prompt in prompts]
        self.places = positions.new_tensor(padded)
        mask = position_mask(positions[self.places].flatten(), self.reach, window, dtype)
        self.mask = mask.view(len(prompts), 1, width, self.reach)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """From the whole row's [tokens, heads, width], the results that belong at `places`."""
        keys, values = (states[self.slots, :, : self.reach] for states in (keys, values))
        return masked_attention(queries[self.places].transpose(1, 2), keys, values, self.mask, scale).transpose(1, 2)
