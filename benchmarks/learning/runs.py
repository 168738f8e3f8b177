"""One method's run on one seed, without Prefect and MLflow."""

import re
from itertools import islice
from statistics import mean
from typing import Any

from flows.recipes.configuring import load_config
from flows.scheduling.table import Stage, perform
from infra.run import Run
from mcts_core.search.leaves import answers
from tasks.evaluate import evaluate_set

Figures = dict[str, Any]
STAGES = ("search", "pairs", "train")
SAMPLED_PROBLEMS = 200  # for pass@8, which costs several greedy evaluations


def has_right_steps(question: str, response: str) -> bool:
    """Whether a response works a chain such as `7+5-3` from left to right with no slip."""
    total, *changes = map(int, re.findall(r"[+-]?\d+", question))
    steps = [f"{total}{change:+}={(total := total + change)}" for change in changes]
    return response.splitlines()[:-1] == steps


def accuracy(run: Run, number: int, on: str) -> float:
    return 100 * evaluate_set(run, number, on, "greedy").summary["accuracy"]


def train_and_evaluate(
    recipe: str,
    out: str,
    overrides: list[str],
    on: str,
    every_round: bool = False,
    checks_steps: bool = False,
    samples: bool = False,
) -> Figures:
    """Only the one set is evaluated. With `every_round`, `timeline` has each one's seconds so far and accuracy."""
    with Run(out, load_config(recipe, [*overrides, "eval.samples=8"])) as run, run.writer.advancing():
        last, seconds, timeline = run.config.rounds, 0.0, []
        rounds = range(1, last + 1)
        perform(run, Stage("prepare"))
        perform(run, Stage("train"))
        for number in rounds:
            for name in STAGES:
                perform(run, Stage(name, number))
                seconds += run.record.get(number, name).seconds
            if every_round:
                timeline.append((seconds, accuracy(run, number, on)))
        figures = {on: accuracy(run, last, on), "seconds": seconds, "timeline": timeline}
        if samples:
            sampled = evaluate_set(run, last, on, "sample", list(islice(run.record.problems(on), SAMPLED_PROBLEMS)))
            figures["pass_at_8"] = 100 * sampled.summary["pass_at"]["8"]["accuracy"]
        for name, figure in zip(STAGES, ("sampled_tokens", "tokens", "updates"), strict=True):
            figures[figure] = sum(run.record.summary(number, name)[figure] for number in rounds)
        if run.config.environment.is_set:
            used = [run.record.summary(number, "search")["tools"] for number in rounds]
            figures["tool_calls"] = sum(each["calls"] + each["replayed"] for each in used)
        sound = [
            has_right_steps(tree.question, "".join(step.text for step in path))
            for number in (rounds if checks_steps else ())
            for tree in run.record.trees(number)
            for path in answers(tree)
            if path[-1].verdict == "correct"
            for _ in range(path[-1].count)
        ]
        return figures | ({"right_steps": mean(sound)} if sound else {})
