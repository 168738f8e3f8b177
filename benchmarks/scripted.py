"""An engine that answers at once, to measure everything around it."""

import random
from collections.abc import Sequence
from pathlib import Path

from mcts_core.engine import Probe, Sample, Sampling, Tokens, Usage
from mcts_core.text.prompts import Prompter


class InstantEngine:
    """Writes lines of arithmetic, and when it may run to the end, an answer."""

    def __init__(self, prompter: Prompter) -> None:
        self.usage, self.expansions = Usage(), 0
        self._lines = [prompter.encode(f"We add {n} and {n % 7}, and get {n + n % 7}.\n") for n in range(100)]
        self._answers = [prompter.response(f"####{n}") for n in range(100)]

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        self.expansions += 1
        samples = []
        for draw in draws:
            one_line = "\n" in draw.stop
            tokens = (self._lines if one_line else self._answers)[draw.seed % 100]
            samples.append(Sample(tokens, [-0.5] * len(tokens), "stop" if one_line else "eos"))
        return samples

    async def score_next(self, prefix: Tokens, candidates: Tokens, *, affinity: str = "") -> list[float]:
        return [-1 - random.Random(sum(prefix)).random()] * len(candidates)

    async def load_weights(self, folder: Path, probe: Probe | None = None, adapter: Path | None = None) -> None:
        """It has none."""

    async def close(self) -> None:
        """It holds nothing."""
