"""Stopping a warm start on validation accuracy, with averaged weights."""

import math
from itertools import islice
from pathlib import Path

import torch

from infra import models
from infra.engines.embedded.engine import EmbeddedEngine
from infra.grading import open_grader
from infra.trainer.job import Goal
from mcts_core import records
from mcts_core.engine import Sampling, together
from mcts_core.errors import UserError
from mcts_core.evaluation.statistics import proportion
from mcts_core.grading.grader import Grader
from mcts_core.grading.verdict import Written
from mcts_core.problems.types import Problem
from mcts_core.search.steps import cut_at_new_question, sample_response
from mcts_core.text.prompts import Prompter

FIRST_LOOK = 32  # problems; each further look takes four times as many


def fold_in(average: dict[str, torch.Tensor], state: dict[str, torch.Tensor], weight: float) -> None:
    """One step of an exponential moving average, kept in float32 on the CPU."""
    for name, tensor in state.items():
        tensor = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
        if name in average and tensor.is_floating_point():
            average[name].lerp_(tensor, weight)
        else:
            average[name] = tensor.clone()


def updates_to_next_check(goal: Goal, reached: float) -> int:
    """0 once the goal is met. Accuracy can double in a few dozen updates, so checks come closer as it nears."""
    return max(0, math.ceil(goal.check_every * (1 - reached / goal.accuracy))) if goal.accuracy else 0


async def accuracy(goal: Goal, model: Path) -> float:
    """That of greedy decoding. It is taken from few problems if the model clearly falls short."""
    engine, prompter = EmbeddedEngine(goal.engine), models.load_prompter(model, goal.prompt)
    await engine.load_weights(model)
    problems, verdicts = records.read_lines(Problem, goal.problems), list[bool]()
    with open_grader(goal.grading) as grader:
        while proportion(verdicts).high >= goal.accuracy and (
            look := list(islice(problems, 3 * len(verdicts) or FIRST_LOOK))
        ):
            verdicts += await together(_is_right(problem, engine, prompter, grader) for problem in look)
    await engine.close()
    return proportion(verdicts).mean


async def _is_right(problem: Problem, engine: EmbeddedEngine, prompter: Prompter, grader: Grader) -> bool:
    prompt = prompter.prompt(problem.without_labels())
    if (room := prompter.room(prompt)) <= 0:
        return False
    greedy = Sampling(0, room, 0, stop=tuple(prompter.config.stop))
    [sample] = await sample_response(engine, prompter, prompt, [], [greedy])
    sample = cut_at_new_question(sample, prompter) or sample
    [grade] = await grader.grade_group(
        problem, [Written(prompter.text(sample.tokens), sample.finish == "length", sample.tokens)]
    )
    if grade.verdict == "scored":
        raise UserError("warm_start.stop_accuracy needs grading.threshold, to tell which rewards count as right")
    return grade.verdict == "correct"
