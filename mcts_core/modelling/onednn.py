"""Linear layers on oneDNN, which PyTorch ships. By default it multiplies with MKL, which is slower on many CPUs."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

MIN_WEIGHTS = 1 << 16  # below this, oneDNN's cost a call outweighs its speed
GATED_MLPS = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP")  # known to compute what `_FusedMlp` does


def supports(dtype: torch.dtype) -> bool:
    """Whether oneDNN can multiply in this type on this machine."""
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@functools.cache
def _outruns_mkl() -> bool:
    """Whether oneDNN is faster than MKL in training, where weights cannot be packed ahead.

    MKL takes its fast kernels only on Intel's CPUs.
    """
    return not torch.cpu.get_capabilities().get("cpu_name", "").startswith("Intel")


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
    """A linear layer on oneDNN, with no gradients. `then` names an activation to apply in the same call."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, then, [], "")
    return result


class _Product(torch.autograd.Function):
    """`inputs @ weight.T` on oneDNN, in both the forward and the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = context.saved_tensors
        to_inputs = _product(gradient, weight.T) if context.needs_input_grad[0] else None
        if inputs is None:
            return to_inputs, None
        inputs, gradient = inputs.flatten(0, -2), gradient.flatten(0, -2)
        # oneDNN copies a transposed left side, so the narrower one goes there.
        if inputs.shape[1] < gradient.shape[1]:
            return to_inputs, _product(inputs.T, gradient.T).T
        return to_inputs, _product(gradient.T, inputs.T)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, with gradients, on oneDNN where that is faster.

    Only float32 needs this, since bfloat16 goes to oneDNN by itself.
    """
    suits = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS and inputs.numel()
    if not (suits and supports(weight.dtype) and _outruns_mkl()):
        return nn.functional.linear(inputs, weight, bias)
    product: Tensor = _Product.apply(inputs, weight)
    return product if bias is None else product + bias


class _TrainableLinear(nn.Linear):
    """An `nn.Linear` that multiplies with `linear`."""

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class _PrepackedLinear(nn.Module):
    """A linear layer for inference, whose weights are put into oneDNN's layout once.

    A CPU matrix product repacks its weights at every call, which at small batches takes longer than the product.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 64), layer.bias

    def forward(self, inputs: Tensor, then: str = "none") -> Tensor:
        return _product(inputs, self.packed, self.bias, then)


class _FusedMlp(nn.Module):
    """A gated MLP for inference: down(silu(gate(x)) * up(x)), in two wide tensors where the plain form makes four."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = map(_PrepackedLinear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))

    def forward(self, inputs: Tensor) -> Tensor:
        result: Tensor = self.down(self.gate(inputs, "swish").mul_(self.up(inputs)))
        return result


def _is_large_linear(layer: object) -> bool:
    return type(layer) is nn.Linear and layer.in_features * layer.out_features >= MIN_WEIGHTS


def accelerate(model: nn.Module) -> None:
    """Move a model's large linear layers to oneDNN, for training. They keep their parameters and their names."""
    for layer in filter(_is_large_linear, model.modules()):
        layer.__class__ = _TrainableLinear


def prepack(module: Any) -> None:
    """Replace a module's large linear layers and gated MLPs with prepacked ones.

    This is for inference only, since the new layers no longer follow changes to the weights.
    """
    for name, child in list(module.named_children()):
        if type(child).__name__ in GATED_MLPS and child.config.hidden_act == "silu" and _is_large_linear(child.up_proj):
            setattr(module, name, _FusedMlp(child))
        elif _is_large_linear(child):
            setattr(module, name, _PrepackedLinear(child))
        else:
            prepack(child)
