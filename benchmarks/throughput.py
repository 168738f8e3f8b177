"""How busy a GPU is kept: search against SGLang alone, and tree training against plain Transformers.

Each pair has the same work. SGLang alone gets the search's prompts, and writes as many answers of the same lengths, all
asked for at once. Transformers trains on the same answers, sorted by length, in batches of as many tokens as a row.
"""

import argparse
import json
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import GSM8K, in_own_process
from benchmarks.table import publish
from flows.recipes.configuring import load_config
from flows.scheduling.table import Stage, perform
from infra import models
from infra.machine.footprint import CPU_ROW_TOKENS
from infra.run import Run
from infra.runs.manifest import EXAMPLES
from mcts_core import records
from mcts_core.learning.examples import ExampleGroup
from mcts_core.modelling.packing import Completion, completions

SETTINGS = ["model=HuggingFaceTB/SmolLM2-360M-Instruct", "engine.kind=sglang", "engine.servers=1", "trainer.ranks=1"]
SETTINGS += ["search.problems=512", "train.updates=8"]
SETTINGS += ["prompt.response_tokens=256", "data.validation_size=0", "data.test_size=0"]


def _post(url: str, body: object) -> bytes:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return reply.read()


def sglang_alone(run: Run) -> float:
    """Tokens a second. A branch is asked for with all that comes before it, which the server may find in its cache."""
    asked = []
    for tree in run.record.trees(1):
        for leaf in tree.leaves():
            last_branch = max((place for place, step in enumerate(tree.path(leaf)) if step.forced), default=0)
            before = [token for step in tree.path(leaf)[:last_branch] for token in step.tokens]
            asked.append((tree.prompt + before, len(tree.response(leaf)) - len(before)))
    run.bench.release()  # so that its cache is empty again
    [url] = run.engine(0).urls
    draws = [{"max_new_tokens": length, "temperature": 0, "ignore_eos": True} for _, length in asked]
    started = time.perf_counter()
    _post(f"{url}/generate", {"input_ids": [prefix for prefix, _ in asked], "sampling_params": draws})
    return sum(length for _, length in asked) / (time.perf_counter() - started)


def _batches(items: list[Completion], budget: int) -> Iterator[list[Completion]]:
    batch: list[Completion] = []
    for item in sorted(items, key=lambda item: len(item.tokens)):
        if batch and (len(batch) + 1) * len(item.tokens) > budget:
            yield batch
            batch = []
        batch.append(item)
    yield batch


def plain_training(model: str, examples: str, budget: int, updates: int) -> dict[str, float]:
    import torch

    device = models.default_device()
    policy = models.load_model(Path(model), "float32").to(device).train()
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-6, fused=True)
    bundles, started = list(records.read_lines(ExampleGroup, Path(examples))), time.perf_counter()
    for update in range(updates):
        for batch in _batches(completions(bundles[update::updates]), budget):
            rows = [torch.tensor(item.tokens) for item in batch]
            labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).to(device)
            ids = labels.clamp(min=0)
            for row, item in zip(labels, batch, strict=True):
                row[: item.start] = -100
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = policy(ids, labels=labels, use_cache=False).loss
            loss.backward()
        float(torch.nn.utils.clip_grad_norm_(policy.parameters(), 1))  # which waits for the device
        optimizer.step()
        optimizer.zero_grad()
    return {"seconds": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=GSM8K)
    parser.add_argument("settings", nargs="*", help="changes, each as key=value")
    options = parser.parse_args()
    config = load_config(None, [*SETTINGS, f"data.train={options.data}", *options.settings])
    with tempfile.TemporaryDirectory() as out:
        with Run(out, config) as run, run.writer.advancing():
            for stage in (Stage("prepare"), Stage("train"), Stage("search", 1), Stage("pairs", 1)):
                perform(run, stage)
            alone = sglang_alone(run)
            perform(run, Stage("train", 1))
            budget = run.placement.trainer.row_tokens or CPU_ROW_TOKENS
        search, trained = run.record.require(1, "search"), run.record.summary(1, "train")
        if not trained["updates"]:
            raise SystemExit("the search found nothing to train on; give it easier problems")
        files = str(run.record.model(0)), str(run.record.fetch(run.record.require(1, "pairs"), EXAMPLES))
        plain = in_own_process("benchmarks.throughput", "plain_training", *files, budget, trained["updates"])
    ours = search.summary["sampled_tokens"] / sum(end - start for start, end, _ in search.details["busy"])
    figures = {"search_tokens_per_second": ours, "sglang_tokens_per_second": alone, "search_share": ours / alone}
    figures |= {"train_seconds": trained["update_seconds"], "plain_train_seconds": plain["seconds"]}
    publish(figures | {"train_speedup": plain["seconds"] / trained["update_seconds"]})


if __name__ == "__main__":
    main()
