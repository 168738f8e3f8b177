"""The finished stages of a run, and their files. Reading needs no lease, no config and no model."""

import copy
import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from infra.runs.manifest import FORMAT, HEADER, HEADER_COPY, Header, Manifest, manifest_key, stage_name, stage_of
from infra.store import open_store
from infra.store.base import Store
from infra.store.files import Files
from infra.store.sealed import REMEDY, read_sealed, seal
from mcts_core import records
from mcts_core.config import Config, flatten, validate
from mcts_core.config.history import ADDED_SETTINGS, FORMER_DEFAULTS, fill_in, without_removed
from mcts_core.config.secrets import without_secrets
from mcts_core.errors import DamagedFileError, UserError

Record = TypeVar("Record")


def _with_todays_settings(header: Header) -> Header:
    """The header with the settings that were added since it was written, and without those that were removed."""
    config = without_removed(header.get("config", {}))
    stored = flatten(config)
    newer = {key: value for key, value in ADDED_SETTINGS.items() if key not in stored}
    implied = FORMER_DEFAULTS | without_removed(header.get("implied", {})) | newer
    return header | {"config": fill_in(config, newer), "implied": implied}


def write_header(store: Store, header: Header) -> None:
    content = seal(json.dumps(header | {"has_copy": True}, indent=1).encode())
    for key in (HEADER, HEADER_COPY):
        store.write(key, content)


class Ledger:
    """A run's header and manifests, as of the last `refresh`. Threads may share it."""

    def __init__(self, address: str) -> None:
        self.store = open_store(address)
        self.address, self.files = self.store.address, Files(self.store)
        self.manifests: dict[str, Manifest] = {}
        self.header: Header = {}
        self._refreshing = threading.Lock()  # or an older listing could replace a newer one
        self.refresh()

    @classmethod
    def existing(cls, address: str) -> Self:
        record = cls(address)
        if not record.header:
            raise UserError(f"there is no run in {record.address}")
        return record.require_whole()

    def require_whole(self) -> Self:
        """Return the run. Raises `UserError` for a fork that was cut off, which would pass for a shorter run."""
        if (origin := self.header.get("fork")) and not origin["copied"]:
            raise UserError(
                f"{self.address} is a fork that was cut off while it copied. Its `mcts-dpo fork "
                f"{origin['run']}@{origin['round']}` command goes on from there"
            )
        return self

    def refresh(self, number: int | None = None) -> None:
        """Read what has been committed since the last look: in any round, or more quickly, in the round `number`."""
        with self._refreshing:
            header = self._read_header()
            if header is not None:
                self._take_in(header, number)

    def _take_in(self, header: Header, number: int | None) -> None:
        """Adopt a header that was just read, and read the manifests that are new."""
        if header.get("redone") != self.header.get("redone"):
            self.manifests, number = {}, None
        self.header = _with_todays_settings(header)
        if self.header["format"] > FORMAT:
            raise UserError(f"{self.address} has format {self.header['format']}, and needs a newer mcts-dpo")
        listed = {}
        for name in filter(
            None, map(stage_of, self.store.keys("commits" if number is None else f"commits/{number:04}"))
        ):
            with suppress(FileNotFoundError):  # a save that was removed a moment ago
                manifest = self._settled(name) or self._read_manifest(name)
                if manifest.name == name:
                    listed[name] = manifest
        others = {name: known for name, known in self.manifests.items() if number not in (None, known.round)}
        if len(others) + len(listed) != len(self.manifests) or not listed.items() <= self.manifests.items():
            self.manifests = dict(sorted((others | listed).items(), key=lambda entry: (entry[1].round, entry[0])))

    def _settled(self, name: str) -> Manifest | None:
        """A manifest that has been read before, unless it is an intake that may since have been replaced."""
        known = self.manifests.get(name)
        return None if known and known.stage == "intake" and not self.get(known.round, "pairs") else known

    def _read_manifest(self, name: str) -> Manifest:
        return records.load(Manifest, read_sealed(self.store, manifest_key(name)))

    def _read_header(self) -> Header | None:
        """Read the header, or return None if there is no run here.

        Its copy is written second. So a copy without a header means damage, unless the header has only just been
        written.
        """
        with suppress(FileNotFoundError):
            return cast(Header, json.loads(read_sealed(self.store, HEADER)))
        try:
            self.store.read(HEADER_COPY)
        except FileNotFoundError:
            return None
        with suppress(FileNotFoundError):
            return cast(Header, json.loads(read_sealed(self.store, HEADER)))
        raise DamagedFileError(f"{self.address}/{HEADER} is missing. {REMEDY}")

    @property
    def name(self) -> str:
        return self.address.rstrip("/").rpartition("/")[2]

    @property
    def config(self) -> Config:
        """The config that the run last ran with."""
        return validate(Config, self.header["config"])

    def snapshot(self) -> Self:
        """A copy of this record that later commits do not change, for another thread to read."""
        view = copy.copy(self)
        view.files = Files(self.store, self.files.verified)
        return view

    @property
    def shown_config(self) -> dict[str, Any]:
        """The config as a dict, without anything that looks like a secret."""
        return dict(without_secrets(self.header["config"]))

    def get(self, number: int, stage: str) -> Manifest | None:
        """The manifest of a round's stage, or None if that stage is not finished."""
        return self.manifests.get(stage_name(number, stage))

    def require(self, number: int, stage: str) -> Manifest:
        if manifest := self.get(number, stage):
            return manifest
        raise UserError(f"{self.address} has no finished {stage} stage in round {number}")

    def summary(self, number: int, stage: str) -> dict[str, Any]:
        """The figures of a round's stage. They are empty if it is not finished."""
        manifest = self.get(number, stage)
        return manifest.summary if manifest else {}

    def fetch(self, manifest: Manifest, name: str) -> Path:
        """A verified local path for one of a stage's files or folders."""
        wanted = {key: file for key, file in manifest.files.items() if key == name or key.startswith(f"{name}/")}
        if not wanted:
            raise UserError(f"{self.address} has no {name} in {manifest.name}")
        return self.files.get(manifest.folder, wanted) / name

    def read(self, kind: type[Record], manifest: Manifest, name: str) -> Iterator[Record]:
        """The records in one of a stage's JSON Lines files."""
        return records.read_lines(kind, self.fetch(manifest, name))
