"""One task of a run: a way to prompt and to grade, and perhaps tools. A source may bring its own."""

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from infra import models
from infra.workbench import TaskBench
from mcts_core.config import JudgeConfig
from mcts_core.engine import Engine
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.given import encode_replies, encode_solution
from mcts_core.problems.types import Problem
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

    def solution(self, problem: Problem, dropped: Counter[str]) -> ExampleGroup:
        """A problem's worked solution as one trace. The group is empty if there is none that can be used."""
        if self.config.environment.agent:
            if not problem.worked:
                dropped["no_response"] += 1
                return ExampleGroup("", [])
            encode = functools.partial(encode_replies, replies=problem.worked, dropped=dropped)
            return self.bench.with_episodes(problem, self.prompter, encode)
        asked = self.bench.begun(problem, self.prompter).question if problem.worked or problem.solution else None
        return encode_solution(problem, self.prompter, dropped, asked)

    def searcher(self, engine: Engine, judge: JudgeConfig) -> Searcher:
        return self.bench.searcher(engine, self.prompter, judge)
