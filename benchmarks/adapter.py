"""How much of a LoRA adapter's fall in loss reaches the engine in bfloat16, at `recommended`'s rank and a low rate.

All three models are scored in float32 arithmetic, so that the figure shows what the weights hold, and not the noise of
bfloat16 activations. `engine_kept` is the same through the embedded engine in bfloat16.
"""

import asyncio
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import peft
import torch

from benchmarks.measuring import MODEL
from benchmarks.table import publish
from infra import models
from infra.engines.embedded.engine import EmbeddedEngine
from infra.trainer.job import Job
from infra.trainer.learner import train_once
from mcts_core import records
from mcts_core.config import EngineConfig, PromptConfig, TrainConfig, TrainerConfig
from mcts_core.learning.examples import ExampleGroup, Trace
from mcts_core.modelling.packing import completions
from mcts_core.modelling.scoring import Scorer

SENTENCES = (
    "The ferry to the northern island leaves twice a day, unless the wind is above six.",
    "A baker who fills six trays with fourteen rolls each has eighty-four rolls to sell.",
    "Her grandfather kept bees behind the barn, and sold the honey in small blue jars.",
)
UPDATES = (8, 48)
RANK, RATE = 32, 2e-5


@torch.no_grad()
def loss_of(model: Any, bundles: list[ExampleGroup]) -> float:
    scores = Scorer(model, packing=False)(completions(bundles))
    return float(-(scores.scores.sum(-1) / scores.mask.sum(-1)).mean())


async def served_loss(folder: Path, bundles: list[ExampleGroup]) -> float:
    engine = EmbeddedEngine(EngineConfig(precision="bfloat16"))
    await engine.load_weights(folder)
    losses = [-fmean(await engine.score(bundle.prompt, bundle.traces[0].tokens)) for bundle in bundles]
    await engine.close()
    return fmean(losses)


def main() -> None:
    base, figures = models.find_model(MODEL), {}
    encoded = map(models.load_prompter(base, PromptConfig()).encode, SENTENCES)
    bundles = [ExampleGroup("", tokens[:1], traces=[Trace([], tokens[1:])]) for tokens in encoded]
    before, served_before = (
        loss_of(models.load_model(base, "float32"), bundles),
        asyncio.run(served_loss(base, bundles)),
    )
    for updates in UPDATES:
        with tempfile.TemporaryDirectory() as work:
            records.write_lines(examples := Path(work, "examples.jsonl"), bundles)
            train = TrainConfig(
                objective="sft", epochs=updates, learning_rate=RATE, schedule="constant", lora={"rank": RANK}
            )
            job = Job(train, TrainerConfig(precision="bfloat16"), 0, Path(work), base, examples)
            train_once(job)
            adapted = peft.PeftModel.from_pretrained(models.load_model(base, "float32"), job.output / "adapter")
            fall = before - loss_of(adapted, bundles)
            figures[f"fall_{updates}"] = fall
            figures[f"kept_{updates}"] = (
                before - loss_of(models.load_model(job.output / "model", "float32"), bundles)
            ) / fall
            figures[f"engine_kept_{updates}"] = (
                served_before - asyncio.run(served_loss(job.output / "model", bundles))
            ) / fall
    publish(figures)


if __name__ == "__main__":
    main()
