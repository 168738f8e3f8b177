"""What a stage is handed: the config, a record to read, a writer that commits, and the workbench."""

import copy
import functools
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Self

from infra import models
from infra.engines import takes_adapters
from infra.machine.placement import Placement
from infra.runs.manifest import stage_name
from infra.runs.record import RunRecord
from infra.runs.rounds import RoundPlan
from infra.runs.writing.writer import Writer
from infra.trainer.job import ADAPTER
from infra.workbench import Workbench
from mcts_core.config import Config
from mcts_core.engine import Engine, Probe
from mcts_core.text.prompts import Prompter

ROWS_SEEN = 100  # of each set, among which a trial picks its rows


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

    @functools.cached_property
    def placement(self) -> Placement:
        return self.bench.placement(self.record.starting_model())

    def try_environment(self) -> None:
        """Try the environment on the run's first problems, which are the same for every stage and every attempt."""
        if environment := self.bench.environment:
            problems = (p for name in sorted(self.record.sets) for p in islice(self.record.problems(name), ROWS_SEEN))
            self.bench.wait(environment.try_out([problem.columns for problem in problems]))

    def plan(self, number: int) -> RoundPlan:
        return RoundPlan(self.record, self.config, number)

    def for_another_thread(self) -> Self:
        """The same run and workbench, with a record and a writer of its own."""
        bench, view = self.bench, copy.copy(self)
        view.bench, view.record = bench, self.record.snapshot()
        view.writer = Writer(view.record, self.config, self.writer.leases)
        return view

    def settle(self, number: int) -> None:
        """If the round trains on another thread, wait until it is committed."""
        self.bench.behind.join(stage_name(number, "train"))
        if not self.record.get(number, "train"):
            self.record.refresh()

    def engine(self, number: int) -> Engine:
        """The engine, serving a round's weights: from the trainer's memory if it still offers them, else as stored."""
        placement, behind = self.placement, self.bench.behind
        with behind.taking(stage_name(number, "train")) as offer:
            if offer and takes_adapters(placement):
                return self.bench.serve(self._model(0), offer.probe, offer.folder, offer.version)
            if offer:
                return self.bench.serve(offer.folder, offer.probe, version=offer.version)
        self.settle(number)
        weights = self.record.weights(number)
        if engine := self.bench.serving(weights.folder):
            return engine
        stored = weights.details.get("probe")
        probe = Probe(**stored) if stored else None
        if weights.round and self.record.has_model(number) and takes_adapters(placement):
            return self.bench.serve(self._model(0), probe, self.record.fetch(weights, ADAPTER), weights.folder)
        return self.bench.serve(self._model(number), probe, version=weights.folder)

    def _model(self, number: int) -> Path:
        model, engine = self.record.model(number), self.config.engine
        return self.writer.scratch.shared(model) if engine.urls and not engine.weights_dir else model
