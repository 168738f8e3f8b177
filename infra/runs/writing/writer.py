"""The one way to add to a run: take its lease, draft a stage, and commit it."""

import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infra.machine.devices import hardware
from infra.runs import plugins
from infra.runs.ledger import write_header
from infra.runs.manifest import FORMAT, Details, Manifest, manifest_key, stage_name
from infra.runs.record import RunRecord
from infra.runs.writing.fingerprints import changed_settings, circumstances, refuse_changes, work_of
from infra.runs.writing.leases import RUN, Leases
from infra.runs.writing.scratch import Scratch
from infra.store.base import ConflictError
from infra.store.files import patiently
from infra.store.sealed import seal
from mcts_core import records
from mcts_core.config import Config
from mcts_core.config.history import as_first_released, formerly_read
from mcts_core.config.readers import read_by, values_of
from mcts_core.errors import LeaseError, UserError
from mcts_core.seeds import fingerprint

OWN_FOLDERS = ("leases/", "scratch/", "live/", f"{plugins.FOLDER}/")
LITTER = ("Thumbs.db", "desktop.ini", "~")  # what file managers and editors leave in any folder


@dataclass
class Draft:
    """A stage in the making. Nothing of it counts until it is committed."""

    round: int
    stage: str
    settings: dict[str, Any]
    inputs: dict[str, str]
    scratch: Path
    started: float = field(default_factory=time.monotonic)

    @property
    def folder(self) -> str:
        """Where its files will be in the store. Each attempt has its own, so that none can overwrite another's."""
        return f"rounds/{stage_name(self.round, self.stage)}/{self.scratch.name}"

    @property
    def output(self) -> Path:
        """The local folder to fill. A commit stores the files in it."""
        return self.scratch / "output"


class Writer:
    """Adds stages to one run, under one config."""

    def __init__(self, record: RunRecord, config: Config) -> None:
        self.record, self.config = record, config
        self.leases = Leases(record.store, config.flow.lease_seconds)
        self.scratch = Scratch(record, config.flow.scratch_dir)
        self.plugins = plugins.KeptPlugins(record)

    def check(self) -> None:
        """Raise `UserError` if this config may not continue what the store holds."""
        record = self.record.require_whole()
        if record.header:
            refuse_changes(record, self.config)
        elif any(not (key.startswith(OWN_FOLDERS) or key.endswith(LITTER)) for key in record.store.keys("")):
            raise UserError(f"{record.address} holds files but no run; give --out an empty or new place")

    @contextmanager
    def holding(self, name: str, number: int | None = None) -> Iterator[None]:
        """Hold a lease, and see what its last holder has committed. `number` is the round that it is for, if any."""
        with self.leases.holding(name):
            self.record.refresh(number if self.leases.outermost == RUN else None)
            yield

    @contextmanager
    def advancing(self, recipes: dict[str, Any] | None = None, sweep: str | None = None) -> Iterator[None]:
        """Take the lease on the whole run, and record the config, which stages on other machines read."""
        self.check()
        with self.holding(RUN):
            self.check()
            record = self.record
            header = record.header or {"id": secrets.token_hex(8), "created": time.time(), "recipes": {}}
            header.setdefault("implied", Config.defaults())
            record.header = header | {"format": FORMAT, "config": self.config.model_dump(mode="json")}
            record.header["taken_at"] = time.time()
            if sweep:
                record.header["sweep"] = sweep
            if recipes:
                record.header["recipes"] = recipes
            if kept := self.plugins.keep(self.config):
                record.header["plugins"] = kept
            write_header(record.store, record.header)
            shutil.rmtree(self.scratch.folder(f"weights-{RUN}"), ignore_errors=True)  # those of a killed process
            if record.manifests:  # the last process may have been killed right after its last commit
                self.scratch.tidy(max(record.manifests.values(), key=lambda manifest: manifest.time))
            yield

    def settings(self, number: int, stage: str) -> dict[str, Any]:
        """The settings that a stage's result depends on, with their plug-ins' checksums.

        Pairs do not depend on the code of a loss on pairs, so that can be mended after they are made.
        """
        settings = self.plugins.stamp(read_by(self.config, work_of(number, stage)))
        if stage == "pairs" and self.config.train.definition.on_pairs:
            for stamp in (plugins.CHECKSUM, plugins.IMPORTS):
                settings.pop(stamp.format("train.objective"), None)
        return settings

    def partial_folder(self, number: int, stage: str, settings: dict[str, Any], inputs: dict[str, str]) -> str:
        """Where in the store a stage keeps its finished pieces between attempts.

        The name is a hash of its settings and inputs. Earlier releases hashed other settings, so a folder that one of
        them began is looked for first.
        """
        first_read = self.plugins.stamp(formerly_read(stage, values_of(self.config)))
        suffix = plugins.IMPORTS.format("")
        unstamped = ({k: v for k, v in read.items() if not k.endswith(suffix)} for read in (first_read, settings))
        *former, own = (
            f"partial/{stage_name(number, stage)}/{fingerprint(as_first_released(read), inputs)}"
            for read in (*unstamped, settings)
        )
        return next((folder for folder in former if folder != own and any(self.record.store.keys(folder))), own)

    @contextmanager
    def draft(
        self, number: int, stage: str, inputs: Iterable[Manifest] = (), settings: dict[str, Any] | None = None
    ) -> Iterator[Draft]:
        """Begin a stage that is made from the stages `inputs`. Unless it is committed, the block's end removes it."""
        settings = self.settings(number, stage) if settings is None else self.plugins.stamp(settings)
        with self.scratch.attempt(stage_name(number, stage)) as scratch:
            (scratch / "output").mkdir()
            yield Draft(number, stage, settings, {m.name: m.fingerprint for m in inputs}, scratch)

    def commit(
        self, draft: Draft, summary: dict[str, Any], details: Details | None = None, earlier: float = 0
    ) -> Manifest:
        """Store the draft's files, and then its manifest. `earlier` is time spent on the stage outside the draft."""
        number, stage, folder = draft.round, draft.stage, draft.folder
        files = self.record.files.put(draft.output, folder)
        times = earlier + time.monotonic() - draft.started, time.time()
        usual = Details(hardware=hardware(), circumstances=circumstances(self.config, number, stage))
        details = usual | Details(taken_at=self.record.header.get("taken_at", 0)) | (details or {})
        manifest = Manifest(
            FORMAT, number, stage, draft.settings, draft.inputs, folder, files, summary, *times, details
        )
        patiently(lambda: self._write(manifest))
        self.record.refresh(number)
        self.scratch.tidy(manifest)
        return self.record.manifests[manifest.name]

    def _write(self, manifest: Manifest) -> None:
        """Write a manifest, which is the commit. Raises `LeaseError` if another process has taken over."""
        record = self.record
        self.leases.confirm()
        # A stage on a pool can outlive its parent, and the run may since have been restarted with other settings.
        record.refresh(manifest.round)
        if not manifest.stands_aside and changed_settings(record, manifest, record.config):
            changes = ", ".join(changed_settings(record, manifest, record.config).values())
            raise LeaseError(f"{manifest.name} is not committed, because the run has changed {changes}")
        try:
            record.store.swap(manifest_key(manifest.name), seal(records.dump(manifest)), None)
        except ConflictError:
            raise LeaseError(f"another process committed {manifest.name} of {record.address} first") from None
