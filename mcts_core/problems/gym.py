"""Problems from the package `reasoning-gym`, which makes about a hundred kinds and scores answers to each."""

import difflib
import functools
import inspect
import json
import math
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_jsonable_python

from mcts_core.errors import UserError
from mcts_core.problems.generators import DEFAULT_COUNT, SourceRequest
from mcts_core.problems.types import Problem
from mcts_core.seeds import derive_seed

PREFIX = "reasoning-gym:"
_EVALUATES = re.compile(r"\b(?:eval|exec|parse_expr|sympify)\(")


def package() -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of its dependencies' syntax
            import reasoning_gym
    except ImportError:
        raise UserError("reasoning-gym is an extra; in the project's folder, run pip install '.[gym]'") from None
    return reasoning_gym


def _dataset(task: str, options: dict[str, Any]) -> Any:
    factory = package().factory
    tasks = sorted(factory.DATASETS.keys() - {"composite"})  # a list of sources does what that one does
    if task not in tasks:
        nearest = difflib.get_close_matches(task, tasks, n=1, cutoff=0)
        raise UserError(f"reasoning-gym has no task `{task}`; did you mean {nearest[0]}?")
    scorer = factory.DATASETS[task][0].score_answer
    own_scorer = scorer is not package().dataset.ProceduralDataset.score_answer
    if own_scorer and _EVALUATES.search(inspect.getsource(sys.modules[scorer.__module__])):
        raise UserError(f"{PREFIX}{task} is not offered, since its scorer may run the model's answer as Python")
    try:
        return factory.create_dataset(task, **options)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"{PREFIX}{task} cannot take these options: {error}") from None


def problems(task: str, request: SourceRequest, **options: Any) -> Iterator[Problem]:
    """Each problem keeps its entry, so that any process can score it."""
    seed = derive_seed(task, request.seed, request.split) % 2**31  # it adds each problem's number to the seed
    for made in _dataset(task, options | {"seed": seed, "size": request.count or DEFAULT_COUNT}):
        columns = {"task": task, "options": options, "entry": to_jsonable_python(made, fallback=str)}
        answer = "" if made["answer"] is None else str(made["answer"])
        if answer and score(answer, columns) != score(answer, columns | {"entry": made}):
            raise UserError(f"{PREFIX}{task} is not offered, since its problems cannot be stored as JSON")
        yield Problem(kind="gym", question=made["question"].strip(), answer=answer, subject=task, columns=columns)


@functools.cache
def _scoring(task: str, options: str) -> Any:
    return _dataset(task, json.loads(options) | {"seed": 0, "size": 1})


def score(answer: str, columns: dict[str, Any]) -> float:
    """From 0 to 1, with the task's partial credit. `columns` are those of one of its problems.

    Many tasks also pay for a text that merely holds the answer, as 119670 holds 11967. That is meant for whole
    responses, and we hand over only what was stated, so it earns nothing.
    """
    entry = columns["entry"]
    reward = float(_scoring(columns["task"], json.dumps(columns["options"])).score_answer(answer, entry))
    right = str(entry["answer"])
    is_for_holding = right in answer and reward < 1 and math.isclose(reward * len(answer), len(right))
    return 0.0 if is_for_holding else reward
