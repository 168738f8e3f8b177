"""A run that this process is advancing: its record, with a config, leases, a workbench and drafts of stages."""

import functools
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from infra import models
from infra.runs import plugins
from infra.runs.draft import Draft, partial_folder
from infra.runs.leases import Leases
from infra.runs.ledger import write_header
from infra.runs.manifest import FORMAT, Manifest, stage_name
from infra.runs.record import RunRecord
from infra.runs.scratch import Scratch
from infra.runs.settings import refuse_changes, work_of
from infra.store.lease import Lease
from infra.workbench import Workbench
from mcts_core.config import Config
from mcts_core.config.history import formerly_read
from mcts_core.config.readers import read_by, values_of
from mcts_core.engine import Engine, Probe
from mcts_core.errors import UserError
from mcts_core.prompts import Prompter

OWN_FOLDERS = ("leases/", "scratch/", "live/", f"{plugins.FOLDER}/")
LITTER = ("Thumbs.db", "desktop.ini", "~")  # what file managers and editors leave in any folder


class Run(RunRecord):
    def __init__(self, address: str, config: Config, engine: Engine | None = None, trusted: bool = True) -> None:
        """Unless the run is `trusted`, its copies of plug-ins are not offered for import."""
        super().__init__(address)
        self.config, self._engine = config, engine
        self.leases = Leases(self.store, config.flow.lease_seconds)
        self.scratch = Scratch(self, config.flow.scratch_dir)
        self.plugins = plugins.KeptPlugins(self)
        if trusted:
            self.plugins.restore()
        self.siblings: list[RunRecord] = []
        """Runs whose stages it takes over, where they are the ones that it would make."""
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @functools.cached_property
    def bench(self) -> Workbench:
        return self._cleanup.enter_context(Workbench(self.config, self._engine))

    @functools.cached_property
    def prompter(self) -> Prompter:
        return models.load_prompter(self.starting_model(), self.config.prompt)

    def engine(self, number: int) -> Engine:
        """The engine, serving a round's weights."""
        probe = self.weights(number).details.get("probe")
        remote = self.config.engine.urls and not self.config.engine.weights_dir
        return self.bench.serve(
            self.scratch.shared(self.model(number)) if remote else self.model(number), Probe(**probe) if probe else None
        )

    def check(self) -> None:
        """Raise `UserError` if this config may not continue what the store holds."""
        self.require_whole()
        if self.header:
            refuse_changes(self, self.config)
        elif any(not (key.startswith(OWN_FOLDERS) or key.endswith(LITTER)) for key in self.store.keys("")):
            raise UserError(f"{self.address} holds files but no run; give --out an empty or new place")

    def lease(self, name: str) -> Lease:
        return self.leases.named(name)

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        """Hold a lease. Every commit first confirms all that are held."""
        with self.leases.holding(name):
            self.refresh()
            yield

    def confirm_leases(self) -> None:
        self.leases.confirm()

    def tidy(self, manifest: Manifest) -> None:
        self.scratch.tidy(manifest)

    @contextmanager
    def advancing(self, recipes: dict[str, Any] | None = None) -> Iterator[None]:
        """Take the whole run. Record the config, which stages on other machines read, and the recipes behind it."""
        self.check()
        with self.holding("run"):
            self.check()
            header = self.header or {"id": secrets.token_hex(8), "created": time.time(), "recipes": {}}
            header.setdefault("implied", Config.defaults())
            self.header = header | {"format": FORMAT, "config": self.config.model_dump(mode="json")}
            if recipes:
                self.header["recipes"] = recipes
            if kept := self.plugins.keep(self.config):
                self.header["plugins"] = kept
            write_header(self.store, self.header)
            if self.manifests:  # the last process may have been killed right after its last commit
                self.tidy(max(self.manifests.values(), key=lambda manifest: manifest.time))
            yield

    @contextmanager
    def draft(
        self, number: int, stage: str, inputs: Iterable[Manifest] = (), settings: dict[str, Any] | None = None
    ) -> Iterator[Draft]:
        """A stage in the making. Nothing of it counts until `commit`."""
        parent = self.scratch.folder(stage_name(number, stage))
        shutil.rmtree(parent, ignore_errors=True)  # what a killed attempt left
        scratch = parent / secrets.token_hex(4)
        (scratch / "output").mkdir(parents=True)
        settings = self.settings(number, stage) if settings is None else self.plugins.stamp(settings)
        try:
            yield Draft(self, number, stage, settings, {m.name: m.fingerprint for m in inputs}, scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if parent.is_dir() and not any(parent.iterdir()):
                parent.rmdir()

    def partial_folder(self, number: int, stage: str, settings: dict[str, Any], inputs: dict[str, str]) -> str:
        """Where a stage keeps finished pieces between attempts. One that an earlier release began stays where it is."""
        former = partial_folder(number, stage, self.plugins.stamp(formerly_read(stage, values_of(self.config))), inputs)
        return former if any(self.store.keys(former)) else partial_folder(number, stage, settings, inputs)

    def settings(self, number: int, stage: str) -> dict[str, Any]:
        """What a stage's result depends on. A loss may be mended after its pairs are made, since it reads no tree."""
        settings = self.plugins.stamp(read_by(self.config, work_of(number, stage)))
        if stage == "pairs" and self.config.train.definition.on_pairs:
            settings.pop(plugins.CHECKSUM.format("train.objective"), None)
        return settings
