"""What does SmolLM2-135M learn from SmolLM2-360M? Its divergence on held-out prompts, and its accuracy.

On the prompts of examples/extraction, or with --data on word problems. No label or reward is trained on. The same
command resumes.
"""

import argparse
import asyncio
import functools
from pathlib import Path

import torch

from benchmarks.table import publish
from flows.recipes.configuring import load_config
from flows.scheduling.table import Stage, perform
from infra import models
from infra.engines.embedded.engine import EmbeddedEngine
from infra.run import Run
from infra.runs.resolving import resolve_model
from mcts_core import Expander, Tree
from mcts_core.config import EngineConfig
from mcts_core.engine import Engine, Sampling
from mcts_core.evaluation.summary import headline, measure
from mcts_core.modelling import onednn
from mcts_core.modelling.packing import Completion
from mcts_core.modelling.scoring import Scorer
from tasks.evaluate import evaluate_set

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROW = 16  # answers that are scored at once
SEARCHES = {"sample": ["search.leaves=2"], "objection": ["search.strategy=benchmarks/teacher.py:at_objection"]}


@functools.lru_cache(1)
def scorer_of(address: str) -> Scorer:
    model = models.load_model(resolve_model(address), "float32")
    onednn.accelerate(model)
    return Scorer(model)


@torch.no_grad()
def logprobs(address: str, answers: list[Completion]) -> torch.Tensor:
    rows = (scorer_of(address)(answers[start : start + ROW]) for start in range(0, len(answers), ROW))
    return torch.cat([row.scores[row.mask] for row in rows])


@functools.cache
def teacher_engine() -> tuple[Engine, asyncio.Future[None]]:
    engine = EmbeddedEngine(EngineConfig(cache_mb=512))
    return engine, asyncio.ensure_future(engine.load_weights(resolve_model(TEACHER)))


async def at_objection(tree: Tree, expander: Expander) -> None:
    """One answer, and a second from where the teacher objects most to it, with the token that the teacher prefers."""
    teacher, loaded = teacher_engine()
    [leaf] = await expander.finish(tree, tree.root, [1.0])
    await loaded
    gaps = [
        own - theirs for own, theirs in zip(leaf.logprobs, await teacher.score(tree.prompt, leaf.tokens), strict=True)
    ]
    before = leaf.tokens[: gaps.index(max(gaps))]
    [preferred] = await teacher.sample(tree.prompt + before, [Sampling(0, 1, 0.0)])
    if preferred.tokens != leaf.tokens[len(before) :][:1]:
        [logprob] = await expander.engine.score(tree.prompt + before, preferred.tokens)
        fork = tree.split(leaf, len(before), expander.prompter.decode)
        await expander.finish(tree, fork, [1.0], forced=(preferred.tokens[0], logprob))


def divergence(run: Run, number: int) -> float:
    """In nats a token of answers that the round's model samples to the validation problems."""
    predictions = run.record.predictions(number, evaluate_set(run, number, "validation", "sample").stage)
    prompts = [run.prompter.prompt(problem.without_labels()) for problem in run.record.problems("validation")]
    answers = [
        Completion(prompt + response.tokens, len(prompt))
        for prompt, prediction in zip(prompts, predictions, strict=True)
        for response in prediction.decoded.responses
        if response.tokens
    ]
    return float((logprobs(f"{run.record.address}@{number}", answers) - logprobs(TEACHER, answers)).mean())


def extraction() -> list[str]:
    example = load_config("examples/extraction/recipe.yaml")
    sections = [f"{name}={getattr(example, name).model_dump_json()}" for name in ("data", "prompt", "grading")]
    return [*sections, "rounds=3", "eval.samples=4"]


def word_problems(folder: Path) -> list[str]:
    """Both models see two worked examples."""
    return [
        f"prompt={load_config('self-taught').prompt.model_dump_json()}",
        f"data.train={{source: {folder}/train.jsonl, kind: open}}",
        f"data.validation={folder}/validation.jsonl",
        f"data.test={{source: {folder}/test.jsonl, count: 200}}",
        *("prompt.response_tokens=40", "eval.samples=2"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with train.jsonl, validation.jsonl and test.jsonl")
    parser.add_argument("--out", default="runs/teacher")
    parser.add_argument("--search", choices=SEARCHES, default="sample")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    settings = word_problems(options.data) if options.data else extraction()
    config = load_config(
        "distill", [*settings, "search.tokens=3000", "eval.temperature=1", *SEARCHES[options.search], *options.set]
    )
    with Run(options.out, config) as run, run.writer.advancing():
        perform(run, Stage("prepare"))
        perform(run, Stage("train"))
        for number in range(1, config.rounds + 1):
            for name in ("search", "pairs", "train"):
                perform(run, Stage(name, number))
        figures = {}
        for when, number in (("before", 0), ("after", config.rounds)):
            summary = evaluate_set(run, number, "test", "greedy").summary
            figures[f"{measure(summary)}_{when}"] = headline(summary)
            figures[f"divergence_{when}"] = divergence(run, number)
    publish(figures | {"fall": 1 - figures["divergence_after"] / figures["divergence_before"]})


if __name__ == "__main__":
    main()
