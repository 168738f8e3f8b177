"""Memory: `doctor`'s estimates against measured peaks, and what the reference model costs a rank under ZeRO-3."""

import argparse
import asyncio
import random
import shutil
import tempfile
import threading
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

import psutil

from benchmarks.measuring import MODEL, in_own_process
from benchmarks.table import publish
from flows.recipes.configuring import load_config
from infra import models
from infra.machine import footprint
from infra.machine.devices import memory_bytes
from infra.machine.placement import with_cpu_budgets
from infra.trainer import launch
from infra.trainer.job import Job
from infra.trainer.learner import train_once
from mcts_core import records
from mcts_core.config import Config, TinyModelConfig
from mcts_core.engine import Sampling, together
from mcts_core.learning.examples import ExampleGroup, Pair

MEGABYTE = 1 << 20
BASE = ["train.objective=dpo", "train.epochs=2", "train.keep_optimizer=false", "prompt.max_tokens=512"]
BASE += ["trainer.row_tokens=512", "trainer.precision=float32", "engine.precision=float32"]
TRAINING = {
    "whole": [],
    "lora": ["train.lora.rank=16", "trainer.gradient_checkpointing=true"],
}
TWO_RANKS = ["trainer.ranks=2", "train.lora.rank=2", "trainer.row_tokens=16", "train.epochs=1"]
SEARCH = ["engine.batch_mb=512", "engine.cache_mb=128", "engine.max_requests=32"]


def configured(model: str, overrides: list[str]) -> Config:
    return load_config(None, [f"model={model}", *BASE, *overrides])


def text(rng: random.Random, length: int) -> list[int]:
    return rng.choices(range(2, 250), k=length)


def job_for(config: Config, work: Path, reference: Path) -> Job:
    """Each rank gets one full row."""
    rng, side = random.Random(0), config.trainer.row_tokens // 2 - 4
    bundles = [
        ExampleGroup("", text(rng, 8), [Pair([], text(rng, side), text(rng, side))])
        for _ in range(config.trainer.ranks or 1)
    ]
    records.write_lines(work / "examples.jsonl", bundles)
    return Job(
        config.train, config.trainer, 0, work, models.find_model(config.model), work / "examples.jsonl", reference
    )


def train(model: str, overrides: list[str]) -> dict[str, float]:
    config, folder = configured(model, overrides), models.find_model(model)
    with tempfile.TemporaryDirectory() as work:
        train_once(job_for(config, Path(work), folder))
    launch.shut_down()  # only a process that has ended counts towards peak memory
    parts = footprint.training(footprint.Shape.of(folder), config, "cpu", 1, config.trainer.precision == "bfloat16")
    return {"estimate_mb": footprint.total(parts) / MEGABYTE}


def search(model: str) -> dict[str, float]:
    """Enough sequences of the full length to fill the batch and the cache."""
    from infra.engines.embedded.engine import EmbeddedEngine

    config, folder, rng = configured(model, SEARCH), models.find_model(model), random.Random(0)

    async def work() -> None:
        engine = EmbeddedEngine(config.engine)
        await engine.load_weights(folder)
        await together(engine.sample(text(rng, 480), [Sampling(n, 32) for n in range(4)]) for _ in range(8))
        await engine.close()

    asyncio.run(work())
    sized = config.model_copy(update={"engine": with_cpu_budgets(config.engine, memory_bytes())})
    parts = footprint.searching(footprint.Shape.of(folder), sized, "cpu", False)
    return {"estimate_mb": footprint.total(parts) / MEGABYTE}


def rank_peak(folder: Path, overrides: list[str]) -> float:
    """The most memory of its own that any rank holds until the first update is done, with a reference apart."""
    config, peaks, updated = configured(str(folder), [*TWO_RANKS, *overrides]), [0], threading.Event()

    def watch() -> None:
        ranks: list[psutil.Process] = []
        for tick in takewhile(lambda _: not updated.wait(0.01), count()):
            ranks = ranks if tick % 30 else psutil.Process().children(recursive=True)  # listing them is slow
            for process in ranks:
                with suppress(psutil.Error):
                    peaks.append((held := process.memory_info()).rss - held.shared)

    with tempfile.TemporaryDirectory() as work:
        reference = shutil.copytree(folder, Path(work, "reference"))
        threading.Thread(target=watch, daemon=True).start()
        train_once(job_for(config, Path(work), reference), lambda _: updated.set())
    return max(peaks) / MEGABYTE


def sharded() -> dict[str, float]:
    """In models, above the peak with a tiny one. Under LoRA, weights are all that takes room, so below 1 means that
    no rank ever held a whole model, policy or reference."""
    with tempfile.TemporaryDirectory() as scratch:
        tiny, large = Path(scratch, "tiny"), Path(scratch, "large")
        models.build_tiny_model(tiny, TinyModelConfig(), 0)
        models.build_tiny_model(large, TinyModelConfig(layers=12, heads=16, head_width=64), 0)
        models.load_model(large, "bfloat16").save_pretrained(large)  # so that loading must copy, and not only map
        size = 4 * footprint.Shape.of(large).parameters / MEGABYTE
        figures = {"model_mb": size}
        for zero in (0, 3):
            empty, full = (rank_peak(folder, [f"trainer.zero={zero}"]) for folder in (tiny, large))
            figures[f"zero_{zero}_models_a_rank"] = (full - empty) / size
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    runs = {f"train_{name}": ("train", model, overrides) for name, overrides in TRAINING.items()}
    figures: dict[str, float] = {}
    for name, arguments in (runs | {"search": ("search", model)}).items():
        found = in_own_process("benchmarks.memory", *arguments)
        found["error"] = found["estimate_mb"] / found["peak_mb"] - 1
        figures |= {f"{name}_{key}": figure for key, figure in found.items()}
    publish(figures | sharded())


if __name__ == "__main__":
    main()
