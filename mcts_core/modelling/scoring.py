"""Running completions through a model, as one packed row or as plain padded rows, with the same result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mcts_core.errors import UserError
from mcts_core.modelling import attention, families, tree_attention
from mcts_core.modelling.families import rounding_tolerance
from mcts_core.modelling.head import ChunkedHead
from mcts_core.modelling.packing import Completion, pack
from mcts_core.stretches import NEW_STRETCH, without_marks

FILLER = Completion([3, 4], 1)  # what a rank runs when it has nothing to run, because the others wait for it
# What a model raises when it is given a shortcut that does not suit it.
UNSUITED = (TypeError, ValueError, AttributeError, IndexError, KeyError, RuntimeError)


class Scores(NamedTuple):
    """What the model gives for some completions, as [completions, longest] tensors that are 0 where `mask` is false."""

    scores: Tensor
    """The log-probability of each scored token. A reward model gives one score instead, in column 0."""
    mask: Tensor
    """True where a completion has a scored token."""
    values: Tensor | None = None
    """The output of the critic or the value head at each token, if there is one."""
    candidates: Tensor | None = None
    """Several token ids at each position, in a third dimension, if they were asked for."""
    candidate_scores: Tensor | None = None
    """The log-probabilities of those tokens."""


def _temperatures(batch: Sequence[Completion], device: torch.device) -> Tensor | None:
    """The temperature of each scored token. None if all are 1."""
    if all(item.temperature == 1 for item in batch):
        return None
    return torch.tensor([item.temperature for item in batch for _ in item.scored], device=device)


def _mask_of(batch: Sequence[Completion], device: torch.device) -> Tensor:
    """The `Scores.mask` of these completions."""
    lengths = [len(item.scored) for item in batch]
    return torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]


def _regrouped(values: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """The values that stand where the mask `old` is true, put in the same order where `new` is."""
    result = values.new_zeros((*new.shape, *values.shape[2:]))
    result[new] = values[:, : old.shape[1]][old]
    return result


class Scorer(nn.Module):
    """Scores completions: each token with a language model, or each whole one with a sequence classifier.

    Dropout is off for good: with it, policy and reference would differ before any update.
    """

    def __init__(
        self, model: Any, *, packing: bool = True, logit_chunk: int = 1024, critic: bool = False, choose: bool = True
    ) -> None:
        """Wrap `model`, with a linear value head if `critic` is set.

        Without `choose`, call `choose_path` once the model can run, which under ZeRO-3 is later.
        """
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
        self.head = None if head is None else ChunkedHead(head, logit_chunk, model.config.get_text_config())
        self.critic = None
        if critic:
            self.critic = nn.Linear(head.in_features, 1, dtype=head.weight.dtype, device=head.weight.device)
            nn.init.zeros_(self.critic.weight)
            nn.init.zeros_(self.critic.bias)
        self.positions_run = 0
        self.packed = self.chunked = False
        self.obstacle = families.obstacle(self._inner.config) if packing else "trainer.packing is off"
        """Why trees are not packed."""
        attention.avoid_cudnn()
        if choose:
            self.choose_path()

    @property
    def _inner(self) -> Any:
        """The Transformers model, without any PEFT wrapper."""
        return self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model

    @property
    def _body(self) -> Any:
        """The layers that read text."""
        body = self._inner.base_model if self.is_reward_model else self._inner.get_decoder()
        return getattr(body, "model", body) if body is self._inner else body

    def train(self, mode: bool = True) -> "Scorer":
        """Set the training mode, but only on the modules that need it for gradient checkpointing.

        The others stay in evaluation mode, since in training some routers draw their experts at random.
        """
        super().train(mode)
        for module in self.model.modules():
            module.training = mode and hasattr(module, "gradient_checkpointing")
        return self

    @torch.no_grad()
    def choose_path(self) -> None:
        """Keep each shortcut that applies, if it also gives the plain result on a small tree."""
        inner = self._inner
        ids = families.trial_tokens(self._inner, 11)
        trial = [Completion(ids[:6], 2), Completion(ids[:3] + ids[6:8], 3), Completion(ids[8:], 1)]
        expected = self(trial).scores
        plain = inner.config.get_text_config()._attn_implementation

        def agrees() -> bool:
            try:
                error = (self(trial).scores - expected).abs().sum() / expected.count_nonzero().clamp(min=1)
            except torch.OutOfMemoryError:
                raise
            except UNSUITED:
                return False
            return float(error) <= rounding_tolerance(inner.dtype)

        self.chunked = not self.is_reward_model
        self.chunked = self.chunked and agrees()
        if not self.obstacle:
            inner.set_attn_implementation(tree_attention.NAME)
            self.packed = hasattr(inner, "score") if self.is_reward_model else self.chunked
            self.packed = self.packed and agrees()
            self.obstacle = None if self.packed else "the fast one failed its self-check"
        if not self.packed and plain in attention.IN_BLOCKS and inner.is_backend_compatible():
            inner.set_attn_implementation(attention.IN_BLOCKS[plain])
            with attention.blocks_of(2 * len(trial) * len(ids[:6])):
                if not agrees():
                    inner.set_attn_implementation(plain)
        self.positions_run = 0

    def forward(self, batch: Sequence[Completion], candidates: Tensor | int = 0) -> Scores:
        """Score each completion of the batch.

        `candidates` are further tokens to score at each position: given ones, or that many of the likeliest.
        """
        if not any(NEW_STRETCH in item.tokens for item in batch):
            return self._score_by_length(batch, candidates)
        if self.is_reward_model:
            return self._score_by_length([Completion(without_marks(item.tokens), item.start) for item in batch], 0)
        # Each stretch runs by itself, and its scores then go back into the row of its completion.
        parts = [part for item in batch for part in item.stretches()]
        device = self._inner.get_input_embeddings().weight.device
        whole, apart = _mask_of(batch, device), _mask_of(parts, device)
        wanted = candidates if isinstance(candidates, int) else _regrouped(candidates, whole, apart)
        found = self._score_by_length(parts, wanted)
        regrouped: list[Any] = [None if each is None else _regrouped(each, apart, whole) for each in found]
        return Scores(*regrouped)

    def _score_by_length(self, batch: Sequence[Completion], candidates: Tensor | int) -> Scores:
        """Score completions of one stretch each, in two passes if the model encodes long ones differently."""
        limit = families.rescales_at(self._inner.config)
        if not limit:
            return self._score(batch, candidates)
        # A long sequence would change how its short neighbours are encoded. Both groups always run, on every rank.
        groups = [[i for i, item in enumerate(batch) if (len(item.tokens) > limit) == long] for long in (False, True)]
        wanted = [candidates if isinstance(candidates, int) else candidates[group or [0]] for group in groups]
        parts = [self._score([batch[i] for i in g] or [FILLER], w) for g, w in zip(groups, wanted, strict=True)]
        order = sorted((i, side, row) for side, group in enumerate(groups) for row, i in enumerate(group))
        width = max(part.mask.shape[1] for part in parts)

        def joined(tensors: Sequence[Any]) -> Any:
            if tensors[0] is None:
                return None
            whole = torch.cat([nn.functional.pad(t, (0, 0) * (t.ndim - 2) + (0, width - t.shape[1])) for t in tensors])
            return whole[[side * len(tensors[0]) + row for _, side, row in order]]

        return Scores(*map(joined, zip(*parts, strict=True)))

    def _score(self, batch: Sequence[Completion], candidates: Tensor | int) -> Scores:
        """Score completions that can all run in one pass."""
        device = self._inner.get_input_embeddings().weight.device
        if self.is_reward_model:
            rewards = (self._packed_rewards if self.packed else self._plain_rewards)(batch, device).float()[:, None]
            return Scores(rewards, torch.ones_like(rewards, dtype=torch.bool))
        logprobs, hidden = (self._packed_logprobs if self.packed else self._plain_logprobs)(batch, device)
        mask = _mask_of(batch, device)
        blank = torch.zeros(mask.shape, device=device)
        values = None if self.critic is None else blank.masked_scatter(mask, self.critic(hidden)[:, 0].float())
        others = (
            (None, None) if isinstance(candidates, int) and not candidates else self._among(hidden, mask, candidates)
        )
        return Scores(blank.masked_scatter(mask, logprobs), mask, values, *others)

    def _among(self, hidden: Tensor | None, mask: Tensor, wanted: Tensor | int) -> tuple[Tensor, Tensor]:
        """The ids and log-probabilities of the candidates at each position: given ones, or the `wanted` likeliest."""
        if self.head is None or hidden is None or not self.chunked:
            raise UserError(f"{type(self._inner).__name__} has an unusual head, so it can neither teach nor be taught")
        rows = torch.arange(len(hidden), device=hidden.device)
        ids = self.head(hidden, rows, wanted) if isinstance(wanted, int) else wanted[:, : mask.shape[1]][mask]
        scores = self.head(hidden, rows.repeat_interleave(ids.shape[1]), ids.flatten())
        shape = (*mask.shape, ids.shape[1])
        where = mask[..., None]
        return ids.new_zeros(shape).masked_scatter(where, ids), scores.new_zeros(shape).masked_scatter(where, scores)

    def _run_packed(self, sequences: list[list[int]], device: torch.device) -> tuple[Tensor, list[list[int]]]:
        """Run sequences as one packed row. Returns its hidden states, and the places of each sequence's tokens."""
        row = pack(sequences)
        self.positions_run += len(row.tokens)
        output = self._body(
            input_ids=torch.tensor([row.tokens], device=device),
            position_ids=torch.tensor([row.positions], device=device),
            use_cache=False,
            tree_layout=tree_attention.layout(row, device),
        )
        return output.last_hidden_state[0], row.places

    def _packed_logprobs(self, batch: Sequence[Completion], device: torch.device) -> tuple[Tensor, Tensor]:
        """The scored tokens' log-probabilities, and the hidden states that predict them, from one packed row."""
        assert self.head is not None
        hidden, places = self._run_packed([item.tokens[:-1] for item in batch], device)
        predictors = torch.tensor([at[p - 1] for item, at in zip(batch, places, strict=True) for p in item.scored])
        targets = torch.tensor([item.tokens[place] for item in batch for place in item.scored])
        needed, rows = predictors.unique(return_inverse=True)
        temperatures = _temperatures(batch, device)
        if temperatures is not None:
            # A position that is scored at two temperatures needs a row for each.
            both = torch.stack([predictors.double(), temperatures.cpu().double()])
            distinct, rows = both.unique(dim=1, return_inverse=True)
            needed, temperatures = distinct[0].long(), distinct[1].float().to(device)
        order = rows.argsort()
        logprobs = self.head(hidden[needed.to(device)], rows[order].to(device), targets[order].to(device), temperatures)
        return logprobs[order.argsort().to(device)], hidden[predictors.to(device)]

    def _packed_rewards(self, batch: Sequence[Completion], device: torch.device) -> Tensor:
        """A reward model's score for each completion, from one packed row."""
        hidden, places = self._run_packed([item.tokens for item in batch], device)
        rewards: Tensor = self._inner.score(hidden[[at[-1] for at in places]])[:, 0]
        return rewards

    def _pad(self, sequences: list[list[int]], device: torch.device, filler: int = 0) -> dict[str, Tensor]:
        """The model's inputs for the sequences, padded on the right with `filler`.

        The mask comes from lengths, never from the pad id, which is often EOS.
        """
        ids = pad_sequence([torch.tensor(tokens) for tokens in sequences], batch_first=True, padding_value=filler)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(tokens) for tokens in sequences])[:, None]
        self.positions_run += ids.numel()
        return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}

    def _plain_logprobs(self, batch: Sequence[Completion], device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The scored tokens' log-probabilities from padded rows, and any hidden states that predict them."""
        ids = self._pad([item.tokens for item in batch], device)["input_ids"]
        scored = torch.zeros(ids.shape, dtype=torch.bool)
        for row, item in zip(scored, batch, strict=True):
            row[list(item.scored)] = True
        scored = scored[:, 1:].to(device)
        targets = ids[:, 1:][scored]
        temperatures = _temperatures(batch, device)
        # Padding follows the text, so a causal model needs no mask for it.
        if self.head is not None and self.chunked:
            hidden = self._body(input_ids=ids, use_cache=False).last_hidden_state[:, :-1][scored]
            return self.head(hidden, torch.arange(len(hidden), device=device), targets, temperatures), hidden
        output = self._inner(input_ids=ids, use_cache=False, output_hidden_states=self.critic is not None)
        hidden = None if self.critic is None else output.hidden_states[-1][:, :-1][scored]
        logits = output.logits[:, :-1][scored].float()
        logits = logits if temperatures is None else logits / temperatures[:, None]
        return -nn.functional.cross_entropy(logits, targets, reduction="none"), hidden

    def _plain_rewards(self, batch: Sequence[Completion], device: torch.device) -> Tensor:
        """A reward model's score for each completion, from padded rows."""
        # The head pools at the last token that is not the pad id, so pad with an id that ends no sequence.
        config = self._inner.config.get_text_config()
        stored = config.pad_token_id
        last = {item.tokens[-1] for item in batch}
        config.pad_token_id = (
            stored if stored is not None and stored not in last else min({*range(len(last) + 1)} - last)
        )
        try:
            inputs = self._pad([item.tokens for item in batch], device, config.pad_token_id)
            rewards: Tensor = self._inner(**inputs).logits[:, 0]
        finally:
            config.pad_token_id = stored
        return rewards
