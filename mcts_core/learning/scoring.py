"""Running completions through a model, as one packed row or as plain padded rows, with the same result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from mcts_core import onednn
from mcts_core.engine import BFLOAT16_TOLERANCE, FLOAT32_TOLERANCE
from mcts_core.learning import tree_attention
from mcts_core.learning.packing import Completion, pack


def rounding_tolerance(dtype: torch.dtype) -> float:
    return FLOAT32_TOLERANCE if dtype == torch.float32 else BFLOAT16_TOLERANCE


def trial_tokens(model: Any, count: int) -> list[int]:
    """Ordinary tokens for a self-check. The lowest ids are often untrained, and in bfloat16 they amplify rounding."""
    vocabulary = model.get_input_embeddings().num_embeddings
    return [(vocabulary // 50 + 3 + step) % vocabulary for step in range(count)]


class Scores(NamedTuple):
    """[completions, longest] tensors that are zero where `mask` is false. A reward model fills only column 0."""

    scores: Tensor
    mask: Tensor
    values: Tensor | None = None


class _LogSoftmaxAt(torch.autograd.Function):
    """`logits.log_softmax(-1)[rows, targets]`, in the logits' own memory. Autograd would take four times as much."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        shifted = logits.detach().sub_(logits.amax(-1, keepdim=True))
        picked, totals = shifted[rows, targets], shifted.exp_().sum(-1)
        context.save_for_backward(shifted, totals, rows, targets)
        return picked - totals.log()[rows]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights, totals, rows, targets = context.saved_tensors
        weights *= (torch.zeros_like(totals).index_add_(0, rows, -gradient) / totals)[:, None]
        return weights.index_put_((rows, targets), gradient, accumulate=True), None, None


class _ChunkedHead(nn.Module):
    """The language head and log-softmax, for a chunk of positions at a time.

    It is one module because ZeRO-3 gathers weights at each module call, and ranks differ in their number of chunks.
    """

    def __init__(self, head: nn.Linear, chunk: int) -> None:
        super().__init__()
        self.weight, self.bias, self.chunk = head.weight, head.bias, chunk

    def forward(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        """log p(targets[i] | hidden[rows[i]]), for sorted `rows`."""
        if len(hidden) <= self.chunk:
            return self._pick(hidden, rows, targets)
        parts = []
        for start in range(0, len(hidden), self.chunk):
            inside = (rows >= start) & (rows < start + self.chunk)
            arguments = (hidden[start : start + self.chunk], rows[inside] - start, targets[inside])
            parts.append(checkpoint(self._pick, *arguments, use_reentrant=False))
        return torch.cat(parts)

    def _pick(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        picked: Tensor = _LogSoftmaxAt.apply(onednn.linear(hidden, self.weight, self.bias).float(), rows, targets)
        return picked


class Scorer(nn.Module):
    """Token log-probabilities from a language model, or one score a completion from a sequence classifier.

    Dropout is off for good: with it, policy and reference would differ before any update.
    """

    def __init__(self, model: Any, *, packing: bool = True, logit_chunk: int = 1024, critic: bool = False) -> None:
        super().__init__()
        self.model = model
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for name, rate in list(vars(module).items()):
                if "dropout" in name and isinstance(rate, float):
                    setattr(module, name, 0.0)
        head = model.get_output_embeddings()
        self.is_reward_model = head is None
        self.head = None if head is None else _ChunkedHead(head, logit_chunk)
        self.critic = None
        if critic:
            self.critic = nn.Linear(head.weight.shape[1], 1, dtype=head.weight.dtype, device=head.weight.device)
            nn.init.zeros_(self.critic.weight)
            nn.init.zeros_(self.critic.bias)
        self.positions_run = 0
        self.packed = False
        if packing:
            self._pack_if_faithful()

    @property
    def _inner(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model

    def _pack_if_faithful(self) -> None:
        """Try a small tree both ways. Recurrent layers, capped logits and the like give different results."""
        inner = self._inner
        if not inner.is_backend_compatible() or (self.is_reward_model and not hasattr(inner, "score")):
            return
        if any(
            "attention" not in kind or "linear" in kind for kind in getattr(inner.config, "layer_types", None) or ()
        ):
            return
        if getattr(inner.config, "attn_logit_softcapping", None) or getattr(inner.config, "attention_chunk_size", None):
            return
        ids = trial_tokens(inner, 11)
        trial = [Completion(ids[:6], 2), Completion(ids[:3] + ids[6:8], 3), Completion(ids[8:], 1)]
        plain_attention = inner.config._attn_implementation
        with torch.no_grad():
            expected = self(trial).scores
            inner.set_attn_implementation(tree_attention.NAME)
            self.packed = True
            try:
                error = float((self(trial).scores - expected).abs().sum() / expected.count_nonzero().clamp(min=1))
            except TypeError:  # the model does not hand extra arguments to its attention
                error = float("inf")
        if not error <= rounding_tolerance(inner.dtype):
            inner.set_attn_implementation(plain_attention)
            self.packed = False
        self.positions_run = 0

    def forward(self, batch: Sequence[Completion]) -> Scores:
        device = self._inner.get_input_embeddings().weight.device
        if self.is_reward_model:
            rewards = (self._packed_rewards if self.packed else self._plain_rewards)(batch, device).float()[:, None]
            return Scores(rewards, torch.ones_like(rewards, dtype=torch.bool))
        logprobs, hidden = (self._packed_logprobs if self.packed else self._plain_logprobs)(batch, device)
        lengths = torch.tensor([len(item.tokens) - item.start for item in batch], device=device)
        mask = torch.arange(int(lengths.max()), device=device) < lengths[:, None]
        blank = torch.zeros(mask.shape, device=device)
        values = None if self.critic is None else blank.masked_scatter(mask, self.critic(hidden)[:, 0].float())
        return Scores(blank.masked_scatter(mask, logprobs), mask, values)

    def _run_packed(self, sequences: list[list[int]], device: torch.device) -> tuple[Tensor, list[list[int]]]:
        row = pack(sequences)
        self.positions_run += len(row.tokens)
        output = self._inner.base_model(
            input_ids=torch.tensor([row.tokens], device=device),
            position_ids=torch.tensor([row.positions], device=device),
            use_cache=False,
            tree_layout=tree_attention.layout(row, device),
        )
        return output.last_hidden_state[0], row.places

    def _packed_logprobs(self, batch: Sequence[Completion], device: torch.device) -> tuple[Tensor, Tensor]:
        assert self.head is not None
        hidden, places = self._run_packed([item.tokens[:-1] for item in batch], device)
        predictors = torch.tensor([p for item, at in zip(batch, places, strict=True) for p in at[item.start - 1 :]])
        targets = torch.tensor([token for item in batch for token in item.tokens[item.start :]])
        needed, rows = predictors.unique(return_inverse=True)
        order = rows.argsort()
        logprobs = self.head(hidden[needed.to(device)], rows[order].to(device), targets[order].to(device))
        return logprobs[order.argsort().to(device)], hidden[predictors.to(device)]

    def _packed_rewards(self, batch: Sequence[Completion], device: torch.device) -> Tensor:
        hidden, places = self._run_packed([item.tokens for item in batch], device)
        rewards: Tensor = self._inner.score(hidden[[at[-1] for at in places]])[:, 0]
        return rewards

    def _pad(self, sequences: list[list[int]], device: torch.device, filler: int = 0) -> dict[str, Tensor]:
        """The mask comes from lengths, never from the pad id, which is often EOS."""
        ids = pad_sequence([torch.tensor(tokens) for tokens in sequences], batch_first=True, padding_value=filler)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(tokens) for tokens in sequences])[:, None]
        self.positions_run += ids.numel()
        return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}

    def _plain_logprobs(self, batch: Sequence[Completion], device: torch.device) -> tuple[Tensor, Tensor | None]:
        inputs = self._pad([item.tokens for item in batch], device)
        output = self._inner(**inputs, use_cache=False, output_hidden_states=self.critic is not None)
        starts = torch.tensor([item.start for item in batch], device=device)
        columns = torch.arange(1, inputs["input_ids"].shape[1], device=device)
        scored = inputs["attention_mask"][:, 1:].bool() & (columns >= starts[:, None])
        logits, targets = output.logits[:, :-1][scored].float(), inputs["input_ids"][:, 1:][scored]
        hidden = None if self.critic is None else output.hidden_states[-1][:, :-1][scored]
        return -nn.functional.cross_entropy(logits, targets, reduction="none"), hidden

    def _plain_rewards(self, batch: Sequence[Completion], device: torch.device) -> Tensor:
        # The head pools at the last token that is not the pad id, so pad with an id that ends no sequence.
        config = self._inner.config
        stored, last = config.pad_token_id, {item.tokens[-1] for item in batch}
        config.pad_token_id = (
            stored if stored is not None and stored not in last else min({*range(len(last) + 1)} - last)
        )
        try:
            inputs = self._pad([item.tokens for item in batch], device, config.pad_token_id)
            rewards: Tensor = self._inner(**inputs).logits[:, 0]
        finally:
            config.pad_token_id = stored
        return rewards
