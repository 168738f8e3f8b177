"""Deciding on validation problems when a warm start has learned enough."""

import math
from dataclasses import dataclass, field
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
from mcts_core.grading.verdict import Grade, Written
from mcts_core.problems.types import Problem
from mcts_core.search.steps import cut_at_new_question, sample_response
from mcts_core.text.prompts import Prompter

FIRST_LOOK = 32  # problems; each further look takes four times as many
MOST_PROBLEMS = 256  # of a check that compares one pass with another
PATIENCE = 2  # checks without a gain
Rewards = list[float | None]  # one a validation problem; None where the answer got no score


@dataclass
class Best:
    """The best weights that any check has seen."""

    rewards: Rewards = field(default_factory=list)
    """What they earned."""
    update: int | None = None
    """How many updates they have had."""
    checks_since_gain: int = 0
    weights: dict[str, torch.Tensor] = field(default_factory=dict)

    def note(self, rewards: Rewards, update: int, weights: dict[str, torch.Tensor]) -> None:
        """Keep these weights if they do at least as well as the best, on the problems that both were scored on."""
        both = zip(rewards, self.rewards, strict=False)
        gain = math.fsum(new - old for new, old in both if new is not None and old is not None)
        self.checks_since_gain = 0 if gain > 0 or self.update is None else self.checks_since_gain + 1
        if gain >= 0:
            self.rewards, self.update = rewards, update
            self.weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    @property
    def is_behind_us(self) -> bool:
        return self.checks_since_gain >= PATIENCE


def updates_to_next_check(goal: Goal, reached: float) -> int:
    """How many updates to make before accuracy is checked again, or 0 once the goal is met.

    Accuracy can double in a few dozen updates, so the checks come closer together as it nears the goal.
    """
    return max(0, math.ceil(goal.check_every * (1 - reached / goal.accuracy))) if goal.accuracy else 0


async def examine(goal: Goal, model: Path) -> Rewards:
    """What greedy decoding earns on the goal's problems. Where the goal is an accuracy, that is 1 or 0."""
    settings = goal.engine
    if torch.cuda.is_available() and settings.batch_mb is None:
        torch.cuda.empty_cache()
        settings = settings.model_copy(update={"batch_mb": (torch.cuda.mem_get_info()[0] >> 20) // 2})
    engine, prompter = EmbeddedEngine(settings), models.load_prompter(model, goal.prompt)
    await engine.load_weights(model)
    problems = records.read_lines(Problem, goal.problems)
    with open_grader(goal.grading) as grader:

        async def grades(count: int) -> list[Grade]:
            return await together(_grade(problem, engine, prompter, grader) for problem in islice(problems, count))

        if goal.accuracy is None:
            found = list(map(_earned, await grades(MOST_PROBLEMS)))
        else:
            right = list[bool]()
            # Few problems will do if the model clearly falls short.
            while proportion(right).high >= goal.accuracy and (look := await grades(3 * len(right) or FIRST_LOOK)):
                right += map(_is_right, look)
            found = list(map(float, right))
    await engine.close()
    return found


def _earned(grade: Grade) -> float | None:
    if grade.verdict == "unscored":
        return None
    return float(grade.verdict == "correct") if grade.reward is None else grade.reward


def _is_right(grade: Grade) -> bool:
    if grade.verdict == "scored":
        raise UserError("warm_start.stop_accuracy needs grading.threshold, to tell which rewards count as right")
    return grade.verdict == "correct"


async def _grade(problem: Problem, engine: EmbeddedEngine, prompter: Prompter, grader: Grader) -> Grade:
    prompt = prompter.prompt(problem.without_labels())
    if (room := prompter.room(prompt)) <= 0:
        return Grade("unscored")
    greedy = Sampling(0, room, 0, stop=tuple(prompter.config.stop))
    [sample] = await sample_response(engine, prompter, prompt, [], [greedy])
    sample = cut_at_new_question(sample, prompter) or sample
    written = Written(prompter.text(sample.tokens), sample.finish == "length", sample.tokens)
    [grade] = await grader.grade_group(problem, [written])
    return grade
