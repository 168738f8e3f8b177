"""What a stage is handed: the config, a record to read, a writer that commits, and the workbench."""

import functools
from contextlib import ExitStack

from infra import models
from infra.runs.record import RunRecord
from infra.runs.rounds import RoundPlan
from infra.runs.writing.writer import Writer
from infra.workbench import Workbench
from mcts_core.config import Config
from mcts_core.engine import Engine, Probe
from mcts_core.text.prompts import Prompter


class Run(ExitStack):
    """Leaving it stops whatever its workbench has started."""

    def __init__(self, address: str, config: Config, engine: Engine | None = None, trusted: bool = True) -> None:
        """Unless the run is `trusted`, its copies of plug-ins are not offered for import."""
        super().__init__()
        self.config, self.record, self._engine = config, RunRecord(address), engine
        self.writer = Writer(self.record, config)
        self.siblings: list[RunRecord] = []
        """Runs whose stages it takes over, where they are the ones that it would make."""
        if trusted:
            self.writer.plugins.restore()

    @functools.cached_property
    def bench(self) -> Workbench:
        return self.enter_context(Workbench(self.config, self._engine))

    @functools.cached_property
    def prompter(self) -> Prompter:
        return models.load_prompter(self.record.starting_model(), self.config.prompt)

    def plan(self, number: int) -> RoundPlan:
        return RoundPlan(self.record, self.config, number)

    def engine(self, number: int) -> Engine:
        """The engine, serving a round's weights."""
        model, probe = self.record.model(number), self.record.weights(number).details.get("probe")
        if self.config.engine.urls and not self.config.engine.weights_dir:
            model = self.writer.scratch.shared(model)
        return self.bench.serve(model, Probe(**probe) if probe else None)
