"""Rounding weights to bfloat16 without losing what training has changed."""

import torch
from torch import Tensor

from mcts_core.seeds import derive_seed

DROPPED_BITS = 16
PIECE = 1 << 24  # elements at a time, so that the noise takes little memory


def unbiased_bfloat16(weights: Tensor, name: str, seed: int) -> Tensor:
    """Each weight goes to one of its two neighbours, the nearer one more often, so that its mean is the true value.

    An update is mostly smaller than half the gap between neighbours, and rounding to the nearest would undo it. A
    weight that has not changed stays as it is.
    """
    generator = torch.Generator().manual_seed(derive_seed(seed, name) % 2**63)
    bits, rounded = weights.detach().to("cpu", torch.float32).flatten().view(torch.int32), []
    for piece in bits.split(PIECE):
        noise = torch.randint(1 << DROPPED_BITS, piece.shape, generator=generator, dtype=torch.int32)
        rounded.append(noise.add_(piece).bitwise_right_shift_(DROPPED_BITS).to(torch.int16))
    return torch.cat(rounded).view(torch.bfloat16).view(weights.shape)
