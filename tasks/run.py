"""A run that this process is advancing: its config, its leases, and the one way to commit a stage."""

import errno
import functools
import json
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from infra import models
from infra.home import home
from infra.store import ConflictError
from infra.store.files import patiently
from infra.store.journal import Journal
from infra.store.lease import Lease
from infra.store.sealed import seal
from mcts_core import records
from mcts_core.config import Config, validate
from mcts_core.config.history import as_first_released
from mcts_core.engine import Engine, Probe
from mcts_core.errors import FinalError, LeaseError, UserError
from mcts_core.grading.checksum import grader_checksum
from mcts_core.prompts import Prompter
from mcts_core.seeds import fingerprint
from tasks.record import FORMAT, HEADER, Manifest, RunRecord, stage_name
from tasks.settings import GRADER_CHECKSUM, changed_settings, refuse_changes, stage_settings
from tasks.workbench import Workbench

OWN_FOLDERS = ("leases/", "scratch/")


class Run(RunRecord):
    def __init__(self, address: str, config: Config, engine: Engine | None = None) -> None:
        super().__init__(address)
        self.config, self._engine = config, engine
        self._leases: list[Lease] = []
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
            self.shared(self.model(number)) if remote else self.model(number), probe and Probe(**probe)
        )

    def shared(self, model: Path) -> Path:
        """The model where other machines see it. One from the hub is at first only in this machine's cache."""
        if model.is_relative_to(self.store.local("") or home()):
            return model
        name = f"model-{models.weights_fingerprint(model)}"
        if not (copy := self.store.local(f"scratch/{name}") or self._scratch(name)).exists():
            partial = shutil.copytree(model, copy.with_name(f".{copy.name}-{secrets.token_hex(4)}"))
            with suppress(OSError):  # another shard was quicker
                partial.rename(copy)
            shutil.rmtree(partial, ignore_errors=True)
        return copy

    def check(self) -> None:
        """Raise `UserError` if this config may not continue what the store holds."""
        if self.header:
            refuse_changes(self, self.config)
        elif any(not key.startswith(OWN_FOLDERS) for key in self.store.keys("")):
            raise UserError(f"{self.address} holds files but no run; give --out an empty or new place")

    @property
    def _recorded_graders(self) -> dict[str, str | None]:
        return dict(self.header.get("graders", {}))

    def with_grader(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A stage's settings, and the checksum of the user's grader: the recorded one, on which all machines agree."""
        function = settings.get("grading.function") or ""
        checksum = self._recorded_graders.get(function, grader_checksum(function))
        return settings | ({GRADER_CHECKSUM: checksum} if checksum else {})

    def check_grader(self) -> None:
        """Raise `UserError` if this machine would grade with other code than the run is being advanced with."""
        function = self.config.grading.function or ""
        recorded, here = self._recorded_graders.get(function), grader_checksum(function)
        if recorded and here and recorded != here:
            raise UserError(f"the file of grading.function {function} has changed while {self.address} ran; restore it")

    def lease(self, name: str) -> Lease:
        return Lease(self.store, f"leases/{name.replace('/', '-')}.json", self.config.flow.lease_seconds)

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        """Hold a lease. Every commit first confirms all that are held."""
        with self._explaining_disk_errors(), self.lease(name) as lease:
            self._leases.append(lease)
            try:
                self.refresh()
                yield
            finally:
                self._leases.remove(lease)

    @contextmanager
    def advancing(self, recipes: dict[str, Any] | None = None) -> Iterator[None]:
        """Take the whole run. Record the config, which stages on other machines read, and the recipes behind it."""
        self.check()
        with self.holding("run"):
            self.check()
            header = self.header or {"id": secrets.token_hex(8), "created": time.time(), "recipes": {}}
            self.header = header | {"format": FORMAT, "config": self.config.model_dump(mode="json")}
            if recipes:
                self.header["recipes"] = recipes
            if function := self.config.grading.function:
                self.header["graders"] = {function: grader_checksum(function) or self._recorded_graders.get(function)}
            self.store.write(HEADER, seal(json.dumps(self.header, indent=1).encode()))
            if self.manifests:  # the last process may have been killed right after its last commit
                self.tidy(max(self.manifests.values(), key=lambda manifest: manifest.time))
            yield

    @contextmanager
    def _explaining_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = error.filename or self.address
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise FinalError(
                    f"the disk that holds {place} is full. Free some space, and run the same command again"
                ) from None
            if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
                raise UserError(f"cannot write {place}: {error.strerror}") from None
            raise

    def _scratch(self, name: str) -> Path:
        base = self.config.flow.scratch_dir
        root = Path(base).absolute() / self.header["id"] if base else self.store.local("scratch")
        return (root or home() / "scratch" / self.header["id"]) / name.replace("/", "-")

    def tidy(self, manifest: Manifest) -> None:
        """Remove what a committed stage no longer needs: its work in progress, and other attempts' files."""
        stage = f"rounds/{manifest.name}"
        attempts = {key.split("/")[3] for key in self.store.keys(stage)}
        if (local := self.store.local(stage)) and local.is_dir():  # where a killed attempt may have only hidden files
            attempts = {entry.name for entry in local.iterdir()}
        for attempt in {f"{stage}/{name}" for name in attempts} - {manifest.folder}:
            self.store.delete(attempt)
        self.store.delete(f"partial/{manifest.name}")
        shutil.rmtree(self._scratch(manifest.name), ignore_errors=True)

    def confirm_leases(self) -> None:
        for lease in self._leases:
            lease.confirm()

    @contextmanager
    def draft(
        self, number: int, stage: str, inputs: Iterable[Manifest] = (), settings: dict[str, Any] | None = None
    ) -> Iterator["Draft"]:
        """A stage in the making. Nothing of it counts until `commit`."""
        parent = self._scratch(stage_name(number, stage))
        shutil.rmtree(parent, ignore_errors=True)  # what a killed attempt left
        scratch = parent / secrets.token_hex(4)
        (scratch / "output").mkdir(parents=True)
        settings = self.with_grader(stage_settings(self.config, number, stage) if settings is None else settings)
        try:
            yield Draft(self, number, stage, settings, {m.name: m.fingerprint for m in inputs}, scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if parent.is_dir() and not any(parent.iterdir()):
                parent.rmdir()


@dataclass
class Draft:
    run: Run
    round: int
    stage: str
    settings: dict[str, Any]
    inputs: dict[str, str]
    scratch: Path
    started: float = field(default_factory=time.monotonic)

    @property
    def output(self) -> Path:
        """The files in this folder are what `commit` stores."""
        return self.scratch / "output"

    @property
    def partial(self) -> str:
        return partial_folder(self.round, self.stage, self.settings, self.inputs)

    @property
    def journal(self) -> Journal:
        return Journal(self.run.store, self.partial)

    def commit(self, summary: dict[str, Any], details: dict[str, Any] | None = None, earlier: float = 0) -> Manifest:
        """`earlier` is time spent on the stage outside this draft."""
        run, name = self.run, stage_name(self.round, self.stage)
        # Each attempt has a folder of its own, so that one that lost its lease can overwrite nothing.
        folder = f"rounds/{name}/{self.scratch.name}"
        files = run.files.put(self.output, folder)
        seconds = earlier + time.monotonic() - self.started
        manifest = Manifest(
            FORMAT,
            self.round,
            self.stage,
            self.settings,
            self.inputs,
            folder,
            files,
            summary,
            seconds,
            time.time(),
            details or {},
        )
        patiently(lambda: self._write(manifest))
        run.refresh()
        run.tidy(manifest)
        return run.manifests[name]

    def _write(self, manifest: Manifest) -> None:
        run = self.run
        run.confirm_leases()
        # A stage on a pool can outlive its parent, and the run may since have been restarted with other settings.
        run.refresh()
        if changes := changed_settings(manifest, validate(Config, run.header["config"])):
            raise LeaseError(
                f"{manifest.name} is not committed, because the run has changed {', '.join(changes.values())}"
            )
        try:
            run.store.swap(f"commits/{manifest.name}.json", seal(records.dump(manifest)), None)
        except ConflictError:
            raise LeaseError(f"another process committed {manifest.name} of {run.address} first") from None


def partial_folder(number: int, stage: str, settings: dict[str, Any], inputs: dict[str, str]) -> str:
    """Where a stage keeps finished pieces of work between attempts."""
    return f"partial/{stage_name(number, stage)}/{fingerprint(as_first_released(settings), inputs)}"
