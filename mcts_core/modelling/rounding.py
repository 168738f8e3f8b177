"""Rounding weights to bfloat16 without losing what training has changed."""

from typing import Any, cast

import torch
from torch import Tensor

from mcts_core.seeds import derive_seed

HALF_GAP = 1 << 15  # between two neighbouring bfloat16 numbers, in float32's last bits
PIECE = 1 << 24  # elements at a time, so that the noise takes little memory


def dithered(weights: Tensor, name: str, seed: int) -> Tensor:
    """A float32 copy, with each weight moved at random by less than half the gap between its bfloat16 neighbours.

    An update is mostly smaller than that, and rounding to the nearest would undo it. Of dithered weights, a share in
    proportion to the update goes over to the next number, so that the rounded ones are right on average. It makes no
    difference whether the update comes before the dither or after it. A weight that has not changed rounds to itself.
    """
    generator = torch.Generator(weights.device).manual_seed(derive_seed(seed, name) % 2**63)
    copy = weights.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    for piece in copy.view(-1).split(PIECE):
        noise = torch.empty_like(piece, dtype=torch.int32).random_(1 - HALF_GAP, HALF_GAP, generator=generator)
        has_room = piece.abs() >= torch.finfo(torch.float32).tiny  # the bits below those of zero are NaN's
        piece.view(torch.int32).add_(noise.mul_(has_room))
    return copy


def round_anew(model: Any, exact: Any) -> None:
    """Give a bfloat16 model the dithered weights of its float32 twin, since loading rounds them to the nearest."""
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = dithered(exact.get_parameter(name), name, 0).bfloat16()


def merged(model: Any) -> Any:
    """Merge a PEFT model's adapter into its base, and return the base.

    The sum is made in float32 and dithered. PEFT would add in the base's type, and round most of the adapter away.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, layer in model.named_modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        halves = {key: p for key, p in layer.get_base_layer().named_parameters() if p.dtype == torch.bfloat16}
        cast(Any, layer).float().merge()
        for key, parameter in halves.items():  # with one seed, so that an engine's merge equals the stored one
            parameter.data = dithered(parameter, f"{name}.{key}", 0).bfloat16()
    return model.unload()
