"""From hidden states to the log-probabilities of given tokens, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mcts_core.modelling import onednn

ENTROPY_ROWS = 32  # at a time, so that no second copy of the logits is held


class _LogSoftmaxAt(torch.autograd.Function):
    """Computes `logits.log_softmax(-1)[rows, targets]` in the logits' own memory, which it overwrites.

    Autograd would take four times as much memory.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        shifted = logits.detach().sub_(logits.amax(-1, keepdim=True))
        picked = shifted[rows, targets]
        totals = shifted.exp_().sum(-1)
        context.save_for_backward(shifted, totals, rows, targets)
        return picked - totals.log()[rows]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights, totals, rows, targets = context.saved_tensors
        weights *= (torch.zeros_like(totals).index_add_(0, rows, -gradient) / totals)[:, None]
        return weights.index_put_((rows, targets), gradient, accumulate=True), None, None


class ChunkedHead(nn.Module):
    """The language head and log-softmax, for a chunk of positions at a time.

    It is one module because ZeRO-3 gathers weights at each module call, and ranks differ in their number of chunks.
    """

    def __init__(self, head: nn.Linear, chunk: int, config: Any) -> None:
        super().__init__()
        self.weight = head.weight
        self.bias = head.bias
        self.chunk = chunk
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.cap = getattr(config, "final_logit_softcapping", None)
        self.entropies: list[Tensor] | None = None
        """While this is a list, the entropy at each scored position is added to it."""

    def forward(
        self, hidden: Tensor, rows: Tensor, targets: Tensor | int, temperatures: Tensor | None = None
    ) -> Tensor:
        """The log-probability of each `targets[i]` after `hidden[rows[i]]`. `rows` must be sorted.

        If `targets` is a number, the result is instead the ids of that many likeliest tokens for each row.
        `temperatures` has one entry for each row of `hidden`.
        """
        if isinstance(targets, int):
            chunks = (self._logits(chunk) for chunk in hidden[rows].split(self.chunk))
            return torch.cat([logits.topk(targets).indices for logits in chunks])
        if len(hidden) <= self.chunk:
            return self._pick(hidden, rows, targets, temperatures)
        parts = []
        for start in range(0, len(hidden), self.chunk):
            inside = (rows >= start) & (rows < start + self.chunk)
            arguments = (hidden[start : start + self.chunk], rows[inside] - start, targets[inside])
            own = None if temperatures is None else temperatures[start : start + self.chunk]
            parts.append(checkpoint(self._pick, *arguments, own, use_reentrant=False))
        return torch.cat(parts)

    def _logits(self, hidden: Tensor) -> Tensor:
        """The logits in float32, scaled and capped as the model's config says."""
        logits = onednn.linear(hidden, self.weight, self.bias).float()
        logits = logits if self.scale == 1 else logits * self.scale
        capped: Tensor = (logits / self.cap).tanh() * self.cap if self.cap else logits
        return capped

    def _pick(self, hidden: Tensor, rows: Tensor, targets: Tensor, temperatures: Tensor | None) -> Tensor:
        """The log-probabilities of the targets in one chunk."""
        logits = self._logits(hidden)
        if temperatures is not None:
            logits = logits / temperatures[:, None]
        if self.entropies is not None:
            each = [torch.special.entr(few.softmax(-1)).sum(-1) for few in logits.detach().split(ENTROPY_ROWS)]
            self.entropies.append(torch.cat(each)[rows])
        picked: Tensor = _LogSoftmaxAt.apply(logits, rows, targets)
        return picked
