"""Search speed: the embedded engine against the research code's way and against lockstep `generate`."""

import argparse
import asyncio
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch

from benchmarks.baselines import Lockstep, OneAtATime
from benchmarks.measuring import GSM8K, MODEL, add_precision_option, by_precision
from benchmarks.table import publish
from infra import models
from infra.data import sources
from infra.engines.embedded.engine import EmbeddedEngine
from mcts_core.config import Config, EngineConfig, Source, validate
from mcts_core.config.operations import Precision
from mcts_core.engine import Engine, Sample, Sampling, Tokens, for_each
from mcts_core.grading.grader import Grader
from mcts_core.modelling.packing import pack
from mcts_core.modelling.threads import on_passing_thread
from mcts_core.problems.types import Problem
from mcts_core.search.judges.own_verdict import SelfJudge
from mcts_core.search.merging import Merger
from mcts_core.search.searcher import Searcher
from mcts_core.search.tree import Tree

STEPS = {"root_breadth": 2, "breadth": 2, "depth": 3, "step_tokens": 32, "step_slack": 0, "min_step_share": 1}
CONFIG = validate(
    Config,
    {
        "model": MODEL,
        "prompt": {"response_tokens": 96, "stop": []},
        "search": STEPS | {"strategy": "puct", "min_fill": 1, "judge": {"kind": "self"}},
        "pairs": {"forks": "path", "filter": "none"},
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


def matrix_limit(precision: Precision) -> float:
    """The best of several large products, in FLOPS."""
    matrix, times = torch.randn(2048, 2048).to(models.dtype_of(precision)), []
    for _ in range(12):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


async def search_with_engine(folder: Path, problems: list[Problem], precision: Precision) -> dict[str, float]:
    engine = EmbeddedEngine(EngineConfig(precision=precision))
    await engine.load_weights(folder)
    trees, seconds = await grow(recording := Recording(engine), folder, problems, len(problems))
    positions, floor = engine.batcher.runner.positions_run, len(pack(recording.sequences).tokens)
    await engine.close()
    model = models.load_model(folder, precision)
    body = sum(layer.weight.numel() for layer in model.model.modules() if isinstance(layer, torch.nn.Linear))
    # Only work that had to be done counts: each distinct position once, and the head only where logits are read.
    needed = 2 * (floor * body + recording.logits * model.lm_head.weight.numel())
    return {
        "tokens_per_second": kept_tokens(trees) / seconds,
        "positions_per_second": positions / seconds,
        "floor_ratio": positions / floor,
        "needed_gflops": needed / seconds / 1e9,
    }


def baseline_rate(kind: type[OneAtATime], folder: Path, problems: list[Problem], precision: Precision) -> float:
    in_flight = len(problems) if kind is Lockstep else 1
    trees, seconds = asyncio.run(grow(kind(folder, precision), folder, problems, in_flight))
    return kept_tokens(trees) / seconds


def measure(problems: list[Problem], precision: Precision, options: argparse.Namespace) -> dict[str, float]:
    """Each side runs on a thread that ends with it, so that none leaves workers behind to slow the next."""
    folder, limit = models.find_model(MODEL), on_passing_thread(matrix_limit, precision)
    figures = on_passing_thread(asyncio.run, search_with_engine(folder, problems, precision))
    limit = max(limit, on_passing_thread(matrix_limit, precision)) / 1e9
    figures |= {"limit_gflops": limit, "share_of_limit": figures["needed_gflops"] / limit}
    if not options.no_baselines:
        rate = on_passing_thread(baseline_rate, OneAtATime, folder, problems[: options.baseline_problems], precision)
        figures |= {"baseline_tokens_per_second": rate, "speedup": figures["tokens_per_second"] / rate}
    if options.lockstep:
        rate = on_passing_thread(baseline_rate, Lockstep, folder, problems, precision)
        figures |= {"lockstep_tokens_per_second": rate, "speedup_over_lockstep": figures["tokens_per_second"] / rate}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=GSM8K)
    parser.add_argument("--problems", type=int, default=32)
    parser.add_argument("--baseline-problems", type=int, default=2)
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument("--lockstep", action="store_true", help="also time batched `generate`, which takes minutes")
    add_precision_option(parser)
    options = parser.parse_args()
    problems = load_problems(options.data, options.problems)
    on_passing_thread(MERGER.similarity, "Load the encoder", "before any side is timed.")
    figures = by_precision(options.precision, lambda precision: measure(problems, precision, options))
    publish({"problems": len(problems), "threads": torch.get_num_threads()} | figures)


if __name__ == "__main__":
    main()
