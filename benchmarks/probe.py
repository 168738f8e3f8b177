"""Whether the probe tells stale weights from fresh ones in bfloat16, after updates that are barely there."""

import argparse
import asyncio
import copy
import json
import shutil
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.measuring import MODEL
from benchmarks.table import publish
from infra import models
from infra.engines import create_engine
from infra.machine.devices import Machine
from infra.machine.placement import Placement
from mcts_core.config import Config, EngineConfig
from mcts_core.engine import Engine, Probe
from mcts_core.errors import EngineError
from mcts_core.modelling.rounding import dithered

TEXT = "Ada has 12 apples and gives 5 away, so she has 12 - 5 = 7. Then she finds 9 more. The answer is 16."
MOVEMENT = 0.002  # nats a token


class Trainer:
    """Keeps float32 weights and serves them rounded, as ours does. Each update goes the way of the first gradient."""

    def __init__(self, folder: Path) -> None:
        self.tokens = models.load_tokenizer(folder).encode(TEXT)
        self._exact = models.load_model(folder, "float32")
        self.rounded = copy.deepcopy(self._exact).to(torch.bfloat16)
        self.logprobs(self._exact).sum().backward()
        self._exact.requires_grad_(False)
        for name, weights in self._exact.named_parameters():
            weights.copy_(dithered(weights, name, 0))
        self._rate = 1e-7
        for _ in range(3):
            self.update()

    def logprobs(self, model: torch.nn.Module) -> torch.Tensor:
        ids = torch.tensor([self.tokens])
        return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

    @torch.no_grad()
    def update(self) -> float:
        """Returns how far it has moved the float32 model."""
        before = self.logprobs(self._exact)
        for weights, rounded in zip(self._exact.parameters(), self.rounded.parameters(), strict=True):
            rounded.copy_(weights.add_(weights.grad, alpha=self._rate))
        moved = float((self.logprobs(self._exact) - before).abs().mean())
        self._rate *= MOVEMENT / moved
        return moved


async def is_accepted(engine: Engine, folder: Path, probe: Probe) -> bool:
    try:
        await engine.load_weights(folder, probe)
    except EngineError:
        return False
    return True


async def measure(config: EngineConfig, start: Path, trials: int, scratch: Path) -> dict[str, float]:
    """In each trial the engine is first left with the weights from before an update, and then given the new ones."""
    trainer, refused, passed, movements = Trainer(start), 0, 0, []
    engine = create_engine(Placement(Config(model=str(start), engine=config), Machine.here(), start))

    def saved(number: int) -> tuple[Path, list[float]]:
        trainer.rounded.save_pretrained(folder := scratch / str(number))
        models.load_tokenizer(start).save_pretrained(folder)
        with torch.no_grad():
            return folder, trainer.logprobs(trainer.rounded).tolist()

    try:
        old, previous = saved(0)
        await engine.load_weights(old)
        for number in range(1, trials + 1):
            movements.append(trainer.update())
            new, logprobs = saved(number)
            probe = Probe(trainer.tokens, logprobs, previous, exact=False)
            refused += not await is_accepted(engine, old, probe)
            passed += await is_accepted(engine, new, probe)
            shutil.rmtree(old)
            old, previous = new, logprobs
    finally:
        await engine.close()
    return {"trials": trials, "movement": fmean(movements), "stale_refused": refused, "fresh_passed": passed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument(
        "--engine", type=json.loads, default={}, help='its settings as JSON, such as {"kind": "sglang"}'
    )
    options = parser.parse_args()
    config = EngineConfig(**options.engine | {"precision": "bfloat16"})
    with tempfile.TemporaryDirectory() as scratch:
        publish(asyncio.run(measure(config, models.find_model(options.model), options.trials, Path(scratch))))


if __name__ == "__main__":
    main()
