"""A moving average of a model's weights. It has less of the last updates' noise than the latest weights have."""

from typing import Any

import torch
import torch.distributed as dist

from infra.trainer import distributed

Weights = dict[str, torch.Tensor]


def fold_in(average: Weights, engine: Any, share: float, adapter_only: bool) -> None:
    """Move the average this share of the way to the engine's weights. It is kept in float32, in main memory.

    Every rank must call this, and only the first keeps an average. An empty one becomes a copy of the weights.
    """
    state = distributed.unrounded_state(engine, adapter_only)
    if dist.get_rank():
        average.clear()
        return
    for name, tensor in state.items():
        tensor = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
        if name in average and tensor.is_floating_point():
            average[name].lerp_(tensor, share)
        else:
            average[name] = tensor.clone()


def as_served(average: Weights, engine: Any) -> Weights:
    """The average, in the precision of the model that is trained."""
    if not engine.bfloat16_enabled():
        return average
    return {name: mean.bfloat16() if mean.is_floating_point() else mean for name, mean in average.items()}
