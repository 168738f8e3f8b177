"""Training speed: packed trees under DeepSpeed against TRL's DPOTrainer, on the same pairs."""

import argparse
import asyncio
import math
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks import search
from benchmarks.measuring import GSM8K, MODEL, add_precision_option, by_precision, in_own_process
from benchmarks.table import publish
from infra import models
from infra.engines.embedded.engine import EmbeddedEngine
from infra.machine import allocator
from infra.trainer import launch
from infra.trainer.job import Job
from infra.trainer.learner import train_once
from mcts_core import records
from mcts_core.config import TrainConfig, TrainerConfig
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.pairs import PairRule

RATE = 1e-5
LOSS_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.03}


async def search_pairs(folder: Path, data: str, count: int) -> list[ExampleGroup]:
    config, engine = search.CONFIG, EmbeddedEngine(search.CONFIG.engine)
    await engine.load_weights(folder)
    trees, _ = await search.grow(engine, folder, search.load_problems(data, count), count)
    await engine.close()
    found = [(tree, PairRule(config.pairs, config.prompt.max_tokens)(tree, 0)[0]) for tree in trees]
    return [
        ExampleGroup(tree.problem, tree.prompt, [pair.as_pair(tree) for pair in pairs])
        for tree, pairs in found
        if pairs
    ]


def make_examples(examples: str, data: str, count: int) -> dict[str, float]:
    bundles = asyncio.run(search_pairs(models.find_model(MODEL), data, count))
    records.write_lines(Path(examples), bundles)
    # With the policy equal to the reference every loss is ln 2, which would make the comparison of losses empty.
    reference = models.load_model(models.find_model(MODEL), "float32")
    torch.manual_seed(0)
    for parameter in reference.parameters():
        parameter.data *= 1 + 0.02 * torch.randn_like(parameter)
    reference.save_pretrained(Path(examples).with_name("reference"))
    return {"pairs": sum(bundle.size for bundle in bundles)}


def ours(examples: str, pairs: int, precision: str) -> dict[str, float]:
    """All the pairs in one update, timed from the reference pass to the optimizer's step."""
    train = TrainConfig(objective="dpo", batch_size=pairs, learning_rate=RATE, keep_optimizer=False)
    with tempfile.TemporaryDirectory() as work:
        file, trainer = Path(examples), TrainerConfig(precision=precision)
        result = train_once(
            Job(train, trainer, 0, Path(work), models.find_model(MODEL), file, file.with_name("reference"))
        )
    launch.shut_down()  # only a process that has ended counts towards peak memory
    return {"seconds": result.seconds, "loss": result.curve[0]["loss"], "positions": result.positions}


def trl(examples: str, pairs: int, micro_batch: int, precision: str) -> dict[str, float]:
    """The same update. No checkpointing, a fused optimizer, and pairs sorted by length so that they pad little."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    allocator.keep_freed_memory()  # as our side does

    class OnTokens(DPOTrainer):
        def _prepare_dataset(self, dataset, *_):  # its own would encode text again, and add EOS to every step
            return dataset

    rows = [
        {"prompt_ids": bundle.prompt + pair.prefix, "chosen_ids": pair.chosen, "rejected_ids": pair.rejected}
        for bundle in records.read_lines(ExampleGroup, Path(examples))
        for pair in bundle.pairs
    ]
    rows.sort(key=lambda row: len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"])))
    folder = models.find_model(MODEL)
    with tempfile.TemporaryDirectory() as work:
        settings = DPOConfig(
            work,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=math.ceil(pairs / micro_batch),
            train_sampling_strategy="sequential",
            max_steps=1,
            learning_rate=RATE,
            optim="adamw_torch_fused",
            gradient_checkpointing=False,
            bf16=False,  # that is autocast; weights in bfloat16 are faster
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        policy, reference = (
            models.load_model(path, precision) for path in (folder, Path(examples).with_name("reference"))
        )
        trainer = OnTokens(
            policy,
            reference,
            settings,
            train_dataset=Dataset.from_list(rows),
            processing_class=models.load_tokenizer(folder),
        )
        started = time.perf_counter()
        loss = trainer.train().training_loss
        return {"seconds": time.perf_counter() - started, "loss": loss}


def compare(examples: str, pairs: int, micro_batches: list[int], precision: str) -> dict[str, float]:
    own = in_own_process("benchmarks.train", "ours", examples, pairs, precision)
    peers = {
        size: in_own_process("benchmarks.train", "trl", examples, pairs, size, precision) for size in micro_batches
    }
    # TRL averages the means of micro-batches, which is the mean over pairs only when they are equal in size.
    differences = [abs(peer["loss"] - own["loss"]) for size, peer in peers.items() if pairs % size == 0]
    if not differences or max(differences) > LOSS_TOLERANCE[precision]:
        raise SystemExit(f"the two sides do not give the same loss in {precision}: ours {own}, TRL {peers}")
    fastest = min(peers.values(), key=lambda peer: peer["seconds"])
    figures = {"loss": own["loss"], "loss_difference": max(differences), "pairs_per_second": pairs / own["seconds"]}
    figures |= {f"trl_pairs_per_second_at_{size}": pairs / peer["seconds"] for size, peer in peers.items()}
    figures |= {"peak_mb": own["peak_mb"], "trl_peak_mb": fastest["peak_mb"]}
    return figures | {"speedup": fastest["seconds"] / own["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=GSM8K)
    parser.add_argument("--problems", type=int, default=12)
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", default=[1, 2, 4], help="the fastest counts")
    add_precision_option(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        examples = f"{scratch}/examples.jsonl"
        pairs = in_own_process("benchmarks.train", "make_examples", examples, options.data, options.problems)["pairs"]
        figures = by_precision(options.precision, partial(compare, examples, pairs, options.trl_micro_batches))
    publish({"pairs": pairs} | figures)


if __name__ == "__main__":
    main()
