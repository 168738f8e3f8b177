"""Rounding weights to bfloat16 without losing what training has changed."""

from typing import Any, cast

import torch
from torch import Tensor

from mcts_core.seeds import derive_seed

DROPPED_BITS = 16
PIECE = 1 << 24  # elements at a time, so that the noise takes little memory


def unbiased_bfloat16(weights: Tensor, name: str, seed: int) -> Tensor:
    """Each weight goes to one of its two neighbours, the nearer one more often, so that its mean is the true value.

    An update is mostly smaller than half the gap between neighbours, and rounding to the nearest would undo it. A
    weight that has not changed stays as it is. The work is done where the weights lie, and the result is on the CPU.
    """
    generator = torch.Generator(weights.device).manual_seed(derive_seed(seed, name) % 2**63)
    bits, rounded = weights.detach().float().flatten().view(torch.int32), []
    for piece in bits.split(PIECE):
        noise = torch.randint(
            1 << DROPPED_BITS, piece.shape, generator=generator, dtype=torch.int32, device=piece.device
        )
        rounded.append(noise.add_(piece).bitwise_right_shift_(DROPPED_BITS).to(torch.int16).cpu())
    return torch.cat(rounded).view(torch.bfloat16).view(weights.shape)


def merged(model: Any) -> Any:
    """A PEFT model's base, with the adapter in it. PEFT would add in the base's type, and round most of it away."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, layer in model.named_modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        halves = {key: p for key, p in layer.get_base_layer().named_parameters() if p.dtype == torch.bfloat16}
        cast(Any, layer).float().merge()
        for key, parameter in halves.items():  # with one seed, so that an engine's merge equals the stored one
            parameter.data = unbiased_bfloat16(parameter, f"{name}.{key}", 0)
    return model.unload()
