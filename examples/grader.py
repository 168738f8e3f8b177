"""A grader: 1 for the right result, and part of that for one that is near. It reads a column of the row."""

import re

from mcts_core import Problem


def closeness(response: str, problem: Problem, *, per_unit: float = 0.25) -> float:
    numbers = re.findall(r"\d{1,9}", response)
    return max(0.0, 1 - per_unit * abs(int(numbers[-1]) - int(problem.columns["total"]))) if numbers else 0.0
