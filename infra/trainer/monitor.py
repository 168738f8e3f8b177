"""Watching how far a round moves the model, on a few of the round's own examples."""

import random
from typing import Any

import torch

from infra.trainer.batches import ExampleFile
from mcts_core.learning.schedule import movement
from mcts_core.modelling.head import ChunkedHead
from mcts_core.modelling.packing import Completion, completions

TOKENS, FEWEST, MOST = 400, 4, 32  # tokens to watch, in about this many problems
MOST_FOR_ONE_UPDATE = 2  # problems; to watch more would cost a good part of what so small a round does


class MovementMonitor:
    """Measures how far the model has moved since it was made, on a sample of the round's examples.

    Every rank scores the same rows, so all of them steer alike, and none waits for another under ZeRO-3.
    """

    def __init__(self, examples: ExampleFile, seed: int, row_tokens: int, model: Any, updates: int) -> None:
        most = MOST if updates > 1 else MOST_FOR_ONE_UPDATE
        places = random.Random(seed).sample(range(len(examples.sizes)), min(most, len(examples.sizes)))
        self.rows: list[list[Completion]] = [[]]
        watched = 0
        for count, group in enumerate(examples.read(places), 1):
            item = completions([group])[0]
            if self.rows[-1] and sum(len(other.tokens) for other in (*self.rows[-1], item)) > row_tokens:
                self.rows.append([])
            self.rows[-1].append(item)
            watched += len(item.scored)
            if watched >= TOKENS and count >= FEWEST:
                break
        self.before = self._logprobs(model)

    def movement(self, model: Any) -> float:
        return movement(self.before, self._logprobs(model))

    def finish(self, model: Any, head: ChunkedHead | None) -> tuple[float, float | None]:
        """The movement, and the mean entropy at the watched tokens, unless the model does without our head."""
        found: list[torch.Tensor] = []
        if head:
            head.entropies = found
        moved = self.movement(model)
        if head:
            head.entropies = None
        return moved, float(torch.cat(found).mean()) if found else None

    @torch.no_grad()
    def _logprobs(self, model: Any) -> list[float]:
        return [logprob for scores in map(model, self.rows) for logprob in scores.scores[scores.mask].tolist()]
