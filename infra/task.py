"""One task of a run: a way to prompt and to grade, and perhaps tools. A source may bring its own."""

import functools
from collections.abc import Callable
from pathlib import Path

from infra import models
from infra.workbench import TaskBench
from mcts_core.config import JudgeConfig
from mcts_core.engine import Engine
from mcts_core.problems.types import Problem, Question
from mcts_core.search.searcher import Searcher
from mcts_core.text.prompts import Prompter


class Task:
    """What is needed to ask, search and grade the problems of one task."""

    def __init__(self, name: str, bench: TaskBench, find_model: Callable[[], Path]) -> None:
        self.name = name
        """The name of the source whose settings it has. It is empty for the run's own settings."""
        self.bench = bench
        """Its grader and its environment."""
        self.config = bench.config
        self._find_model = find_model

    @functools.cached_property
    def prompter(self) -> Prompter:
        return models.load_prompter(self._find_model(), self.config.prompt)

    def asked(self, problem: Problem) -> Question:
        """The question as the model gets it, with any tools."""
        return self.bench.asked(problem, self.prompter)

    def searcher(self, engine: Engine, judge: JudgeConfig) -> Searcher:
        return self.bench.searcher(engine, self.prompter, judge)
