"""Search speed: the embedded engine against the research code's way and against lockstep `generate`."""

import argparse
import asyncio
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch

from benchmarks.baselines import Lockstep, OneAtATime
from benchmarks.measuring import GSM8K, MODEL, publish
from infra import models, sources
from infra.engines.embedded import EmbeddedEngine
from mcts_core.config import Config, Source, validate
from mcts_core.engine import Engine, Sample, Sampling, Tokens, for_each
from mcts_core.grading.grader import Grader
from mcts_core.learning.packing import pack
from mcts_core.problems.types import Problem
from mcts_core.search.judges import SelfJudge
from mcts_core.search.merging import Merger
from mcts_core.search.searcher import Searcher
from mcts_core.search.tree import Tree

STEPS = {"root_breadth": 2, "breadth": 2, "depth": 3, "step_tokens": 32, "step_slack": 0, "min_step_share": 1}
CONFIG = validate(
    Config,
    {
        "model": MODEL,
        "prompt": {"response_tokens": 96, "stop": []},
        "search": STEPS | {"min_fill": 1, "judge": {"kind": "self"}},
        "pairs": {"filter": "none"},
        "engine": {"precision": "float32"},
    },
)
MERGER = Merger(CONFIG.search.merge)


class Recording:
    """Notes every sequence that an engine was asked about."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.sequences, self.logits = engine, [], 0

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        samples = await self.engine.sample(prefix, draws, affinity=affinity)
        self.sequences += [prefix + sample.tokens[:-1] for sample in samples]
        self.logits += 1 + sum(len(sample.tokens) - 1 for sample in samples)
        return samples

    async def score_next(self, prefix: Tokens, candidates: Tokens, *, affinity: str = "") -> list[float]:
        self.sequences.append(prefix)
        self.logits += 1
        return await self.engine.score_next(prefix, candidates, affinity=affinity)


def load_problems(data: str, count: int) -> list[Problem]:
    return list(islice(sources.problems(Source(source=data)), count))


async def grow(engine: Engine, folder: Path, problems: list[Problem], in_flight: int) -> tuple[list[Tree], float]:
    prompter, trees = models.load_prompter(folder, CONFIG.prompt), {}
    judge = SelfJudge(engine, prompter, CONFIG.search.judge)
    searcher = Searcher(engine, prompter, judge, MERGER, CONFIG.search)
    with Grader(CONFIG.grading) as grader:

        async def search(problem: Problem) -> None:
            trees[problem.key] = await searcher.for_training(problem, grader, seed=0)

        started = time.perf_counter()
        await for_each(problems, search, in_flight)
        return [trees[problem.key] for problem in problems], time.perf_counter() - started


def kept_tokens(trees: list[Tree]) -> int:
    return sum(len(node.tokens) for tree in trees for node in tree.nodes)


def matrix_limit() -> float:
    """The best of several large float32 products, in FLOPS."""
    matrix, times = torch.randn(2048, 2048), []
    for _ in range(12):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


async def measure(data: str, count: int, baseline_count: int, baselines: bool) -> dict[str, object]:
    folder, problems, limit = models.find_model(MODEL), load_problems(data, count), matrix_limit()
    MERGER.similarity("Load the encoder", "before any side is timed.")
    engine = EmbeddedEngine(CONFIG.engine)
    await engine.load_weights(folder)
    trees, seconds = await grow(recording := Recording(engine), folder, problems, len(problems))
    positions, floor = engine.batcher.runner.positions_run, len(pack(recording.sequences).tokens)
    await engine.close()

    plain = OneAtATime(folder)
    body = sum(layer.weight.numel() for layer in plain.model.model.modules() if isinstance(layer, torch.nn.Linear))
    # Only work that had to be done counts: each distinct position once, and the head only where logits are read.
    needed = 2 * (floor * body + recording.logits * plain.model.lm_head.weight.numel())
    rate = kept_tokens(trees) / seconds
    figures = {"problems": len(problems), "threads": torch.get_num_threads(), "tokens_per_second": rate}
    figures |= {"positions_per_second": positions / seconds, "floor_ratio": positions / floor}
    figures |= {"limit_gflops": limit / 1e9, "share_of_limit": needed / seconds / limit}
    if baselines:
        few, seconds = await grow(plain, folder, problems[:baseline_count], 1)
        figures |= {
            "baseline_tokens_per_second": kept_tokens(few) / seconds,
            "speedup": rate * seconds / kept_tokens(few),
        }
        together, seconds = await grow(Lockstep(folder), folder, problems, len(problems))
        figures["lockstep_tokens_per_second"] = kept_tokens(together) / seconds
        figures["speedup_over_lockstep"] = rate * seconds / kept_tokens(together)
        shapes = [[[node.tokens for node in tree.nodes] for tree in side] for side in (trees, together)]
        figures["identical_trees"] = sum(ours == theirs for ours, theirs in zip(*shapes, strict=True))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=GSM8K)
    parser.add_argument("--problems", type=int, default=32)
    parser.add_argument("--baseline-problems", type=int, default=2)
    parser.add_argument("--no-baselines", action="store_true")
    options = parser.parse_args()
    publish(asyncio.run(measure(options.data, options.problems, options.baseline_problems, not options.no_baselines)))


if __name__ == "__main__":
    main()
