"""What the embedded engine is asked for, and drawing each request's next token."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mcts_core.engine import Alternative, Finish, Sampling, Tokens

FinishOf = Callable[[Tokens, Sampling], Finish | None]


@dataclass(eq=False, slots=True)
class Request:
    """With `draw`, samples after `tokens`. Else scores `targets`: as a sequence, or as candidates for one token."""

    tokens: Tokens
    draw: Sampling | None = None
    targets: Tokens = field(default_factory=list)
    outputs: int = 1
    new: Tokens = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: Finish | None = None
    cancelled: bool = False
    done: int = 0
    """Positions whose keys and values are in its slot."""
    rng: random.Random | None = None
    alternatives: list[list[Alternative]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rng = random.Random(self.draw.seed) if self.draw and self.draw.temperature else None

    @property
    def reusable(self) -> Tokens:
        """The tokens whose logits are not wanted, and so may come from the cache."""
        return self.tokens[: len(self.tokens) - self.outputs]

    @property
    def reach(self) -> int:
        return len(self.tokens) + (self.draw.max_tokens if self.draw else 0)


def extend(requests: list[Request], logprobs: Tensor, finish_of: FinishOf) -> None:
    """Add one token to each request, drawn from its row."""
    _note_alternatives(logprobs, requests)
    tokens = choose(logprobs, requests)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    for request, token, logprob in zip(requests, tokens.tolist(), chosen, strict=True):
        assert request.draw is not None
        request.new.append(token)
        request.logprobs.append(logprob)
        request.finish = finish_of(request.new, request.draw)


def _note_alternatives(logprobs: Tensor, requests: list[Request]) -> None:
    wanted = [request.draw.alternatives if request.draw else 0 for request in requests]
    if most := min(max(wanted), logprobs.shape[1]):
        values, tokens = (part.tolist() for part in logprobs.topk(most))
        for request, count, row_tokens, row_values in zip(requests, wanted, tokens, values, strict=True):
            if count:
                request.alternatives.append(list(zip(row_tokens[:count], row_values, strict=False)))


def choose(logprobs: Tensor, requests: list[Request]) -> Tensor:
    """Invert each row's distribution at one uniform number from its own seed, so that the batch does not matter."""
    draws = [request.draw for request in requests if request.draw]
    greedy = [row for row, draw in enumerate(draws) if draw.temperature == 0]
    if len(greedy) == len(draws):
        return logprobs.argmax(-1)
    if all(draw.temperature in (0, 1) for draw in draws):
        weights = logprobs.exp()
    else:
        weights = (logprobs / logprobs.new_tensor([draw.temperature or 1 for draw in draws])[:, None]).softmax(-1)
    for row, draw in enumerate(draws):
        if draw.top_k or draw.top_p < 1:
            ranked = weights[row].topk(min(draw.top_k or weights.shape[1], weights.shape[1])).values
            kept = ranked[ranked.cumsum(0) - ranked < draw.top_p]
            weights[row].masked_fill_(weights[row] < kept[-1], 0)
    cumulative = weights.cumsum_(-1)
    uniform = logprobs.new_tensor([1 - request.rng.random() if request.rng else 1 for request in requests])
    tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])[:, 0].clamp_(
        max=weights.shape[1] - 1
    )
    if greedy:
        tokens[greedy] = logprobs[greedy].argmax(-1)
    return tokens
