"""What a stage is handed: the config, a record to read, a writer that commits, and the workbench."""

import functools
from contextlib import ExitStack
from itertools import islice

from infra import models
from infra.machine.placement import Placement
from infra.runs.record import RunRecord
from infra.runs.rounds import RoundPlan
from infra.runs.writing.checkpoints import AdvancingLog
from infra.runs.writing.writer import Writer
from infra.trainer.weights import Weights
from infra.workbench import Workbench
from mcts_core.config import Config
from mcts_core.engine import Engine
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
        self._engine = engine
        if trusted:
            self.writer.plugins.restore()

    @functools.cached_property
    def bench(self) -> Workbench:
        return self.enter_context(Workbench(self.config, self._engine))

    @functools.cached_property
    def prompter(self) -> Prompter:
        return models.load_prompter(self.record.starting_model(), self.config.prompt)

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

    def try_environment(self) -> None:
        """Try the environment on the run's first problems, which are the same for every stage and every attempt."""
        environment = self.bench.environment
        if not environment:
            return
        problems = (p for name in sorted(self.record.sets) for p in islice(self.record.problems(name), ROWS_SEEN))
        self.bench.wait(environment.try_out([problem.columns for problem in problems]))
