"""What a stage is handed: the config, a record to read, a writer that commits, and the workbench."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from infra.machine.placement import Placement
from infra.runs.own_settings import own_tasks
from infra.runs.record import RunRecord
from infra.runs.rounds import RoundPlan
from infra.runs.writing.checkpoints import AdvancingLog
from infra.runs.writing.writer import Writer
from infra.task import Task
from infra.trainer.weights import Weights
from infra.workbench import Workbench
from mcts_core.config import Config, Source
from mcts_core.engine import Engine
from mcts_core.problems.types import Problem
from mcts_core.text.prompts import Prompter

ROWS_SEEN = 100  # of each set, among which the trial of an environment picks its rows


class Run(ExitStack):
    """An open run. Use it in a `with` block, whose end stops whatever its workbench has started."""

    def __init__(self, address: str, config: Config, engine: Engine | None = None, trusted: bool = True) -> None:
        """Open the run at `address`, which need not exist yet. Its stored plug-ins can run only if it is `trusted`."""
        super().__init__()
        self.config = config
        self.record = RunRecord(address)
        self.writer = Writer(self.record, config)
        self.log = AdvancingLog(self.writer, trusted)
        """How each round was trained, and which weights are saved."""
        self.siblings: list[RunRecord] = []
        """The other runs of a sweep. A stage is copied from them if it is the one that this run would make."""
        self.extra_sources: list[Source] = []
        """Sources beyond the config's whose problems will be evaluated. Set them before any task is asked for."""
        self.model_being_prepared: Path | None = None
        """The given model, while the stage that records it is still at work."""
        self._engine = engine
        self._tasks: dict[str, Task] = {}
        if trusted:
            self.writer.plugins.restore()

    @functools.cached_property
    def bench(self) -> Workbench:
        return self.enter_context(Workbench(self.config, self._engine))

    @functools.cached_property
    def own_tasks(self) -> dict[str, Source]:
        """The sources that have a grader, an environment or a prompt of their own, by name."""
        return own_tasks(self.record, self.config, self.extra_sources)

    def task(self, origin: str) -> Task:
        """The task of the problems that come from the source with this name."""
        source = self.own_tasks.get(origin)
        name = origin if source else ""
        if name not in self._tasks:
            config = self.config.for_source(source) if source else self.config
            self._tasks[name] = Task(name, self.bench.for_task(config), self.find_model)
        return self._tasks[name]

    @property
    def tasks(self) -> list[Task]:
        return [self.task(name) for name in ("", *self.own_tasks)]

    def find_model(self) -> Path:
        """The folder of the model that the run was given."""
        return self.model_being_prepared or self.record.starting_model()

    @property
    def prompter(self) -> Prompter:
        """The prompter of the run's own `prompt` settings."""
        return self.task("").prompter

    @functools.cached_property
    def placement(self) -> Placement:
        return self.bench.placement(self.record.starting_model())

    @functools.cached_property
    def weights(self) -> Weights:
        """The model's weights from round to round. Ask for them only under a lease, which names their folder."""
        placement = self.placement
        folder = self.enter_context(self.writer.scratch.attempt(f"weights-{self.writer.leases.outermost}"))
        weights = self.bench.open_weights(self.log, placement, folder)
        self.callback(weights.close)
        return weights

    def plan(self, number: int) -> RoundPlan:
        return RoundPlan(self.record, self.config, number)

    def engine(self, number: int) -> Engine:
        """The engine, with the weights that the model had after the round `number`."""
        return self.bench.serve_round(self.weights, self.record.trained_by(number).round)

    def try_environments(self, problems: Callable[[], Iterable[Problem]]) -> None:
        """Try each environment on its first problems, which are the same for every stage and every attempt.

        A task that has none in the frozen sets, since its source came later, is tried on its first of `problems()`.
        """
        for task in self.tasks:
            environment = task.bench.environment
            if not environment:
                continue
            frozen = (self._first_of(task, self.record.problems(name)) for name in sorted(self.record.sets))
            rows = [problem.row for found in frozen for problem in found]
            rows = rows or [problem.row for problem in self._first_of(task, problems())]
            if rows or not self.own_tasks:
                self.bench.wait(environment.try_out(rows))

    def _first_of(self, task: Task, problems: Iterable[Problem]) -> Iterator[Problem]:
        return islice((problem for problem in problems if self.task(problem.origin) is task), ROWS_SEEN)
