"""Searching from a script or a notebook, with no run, store or server."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from infra import models
from infra.machine.home import set_default_environment
from infra.runs.resolving import resolve_model
from infra.runs.trust import GRADING, SERVING, config_of
from infra.runs.views.export import ranked_anew, rows_of
from infra.workbench import Workbench
from mcts_core.config import Config
from mcts_core.config.loading import as_overrides
from mcts_core.engine import for_each
from mcts_core.errors import UserError
from mcts_core.problems.types import Problem
from mcts_core.search.tree import Tree
from mcts_core.seeds import derive_seed, fingerprint


def _told_apart(problem: Problem) -> Problem:
    """A problem that has only columns gets its key, and so its seeds, from them."""
    return (
        problem if problem.question or problem.situation else replace(problem, situation=fingerprint(problem.columns))
    )


class OpenSearcher:
    """A loaded model. Its event loop has a thread of its own, so it also works where one is already running."""

    def __init__(self, config: Config, model: Path) -> None:
        self.config, self.prompter = config, models.load_prompter(model, config.prompt)
        self._searches = 0
        with ExitStack() as stack:
            self._bench = stack.enter_context(Workbench(config))
            self._searcher = self._bench.searcher(self._bench.serve(model), self.prompter, config.search.judge)
            self._cleanup = stack.pop_all()

    def search(self, problems: Iterable[Problem]) -> list[Tree]:
        """One tree a problem, in their order. Each call draws other samples."""
        given, trees, grader, own = list(problems), dict[int, Tree](), self._bench.grader, self.config.keeps_rows
        for problem in given:
            if not isinstance(problem, Problem) or not (problem.question.strip() or (own and problem.columns)):
                raise UserError(f"{problem!r:.80} is no problem; write Problem(question=..., answer=...)")
            if not (problem.answer or problem.tests or problem.kind in ("open", "gym") or own):
                raise UserError(f"`{problem.question:.60}` has no answer; give it one, or set grading.function")

        if own:
            given = [_told_apart(problem.uninstructed()) for problem in given]
        if self.config.environment.agent and self._bench.environment:
            self._bench.wait(self._bench.environment.try_out(problem.row for problem in given))

        grader.check(given, bool(self.config.environment.factory))
        seed = derive_seed(self.config.seed, self._searches) if self._searches else self.config.seed
        self._searches += 1

        async def grow(place: int) -> None:
            trees[place] = await self._searcher.for_training(given[place], grader, seed)

        self._bench.wait(for_each(range(len(given)), grow, self._bench.problems_in_flight))
        return [trees[place] for place in range(len(given))]

    def pairs(self, trees: Iterable[Tree], *, steps: bool = False) -> list[dict[str, Any]]:
        """The trees' pairs as text: rows with `prompt`, `chosen` and `rejected`, as TRL reads them."""
        return list(rows_of(ranked_anew(trees, self.config, 0), self.prompter, 0, steps))

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_searcher(model: str | Path, *, trust: bool = False, **settings: Any) -> OpenSearcher:
    """`model` is a hub name, a folder, a run or `RUN@ROUND`. A run brings its own prompt and settings.

    `settings` are those of `search`, such as `leaves=6`, or other sections, such as `prompt={"response_tokens": 64}`.
    A run's plug-ins are used only with `trust`.
    """
    return OpenSearcher(config_with(model, settings, trust), resolve_model(str(model), trust))


def config_with(model: str | Path, settings: Mapping[str, Any], trust: bool, also_uses: Sequence[str] = ()) -> Config:
    """The config of a model or a run, with a caller's keywords. `also_uses` names further plug-ins that will run."""
    set_default_environment()
    changes = {name if name in Config.model_fields else f"search.{name}": value for name, value in settings.items()}
    uses = ("search.strategy", "search.judge.kind", "pairs.rule", *GRADING, *SERVING, *also_uses)
    return config_of(str(model), list(as_overrides(changes)), uses, trust)
