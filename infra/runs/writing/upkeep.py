"""Checking a run's files, dropping its stages, and freeing what nothing refers to. All work on a damaged run."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from infra.runs import plugins
from infra.runs.ledger import write_header
from infra.runs.manifest import (
    FORMAT,
    HEADER,
    HEADER_COPY,
    REMOVED,
    STAGES,
    Header,
    Manifest,
    manifest_key,
    place_of,
    stage_name,
    stage_of,
)
from infra.runs.record import RunRecord
from infra.runs.writing.leases import Leases
from infra.store.folder import FolderStore
from infra.store.lease import Lease
from infra.store.sealed import read_sealed
from mcts_core import records
from mcts_core.errors import DamagedFileError, LeaseError, UserError
from mcts_core.plugins.finding import checksum_of

LEASE_SECONDS = 120
FIRST_STAGE = stage_name(0, "prepare")
_ATTEMPT_FILE = re.compile(r"(rounds/(\d{4,}/[^/]+)/[0-9a-f]{8})/.+")
_OF_A_STAGE = re.compile(r"(?:rounds|partial)/(\d{4,}/[^/]+)(?=/)")


@dataclass(frozen=True)
class Damage:
    """One file that is missing or not as it should be."""

    key: str
    cause: str
    stage: str | None = None
    """The stage to make again. None where no stage needs it."""


class Survey(RunRecord):
    """A record of whatever can still be read, and the damage that was met on the way."""

    _alone = False

    def refresh(self, number: int | None = None) -> None:
        """Read the whole run anew, and note what is damaged."""
        self.damage: list[Damage] = []
        self.keys = set(self.store.keys(""))
        headers = [json.loads(found) for key in (HEADER, HEADER_COPY) if (found := self._sealed(key, None))]
        self.header = headers[0] if headers else {}
        if not (self.keys & {HEADER, HEADER_COPY} or any(map(stage_of, self.keys))):
            raise UserError(f"there is no run in {self.address}")
        if self.header.get("format", FORMAT) > FORMAT:
            raise UserError(f"{self.address} has format {self.header['format']}, and needs a newer mcts-dpo")
        expected = {HEADER, HEADER_COPY} if self.header.get("has_copy") else {HEADER}
        self.damage += [Damage(key, "is missing") for key in sorted(expected - self.keys)]
        if not self.header:  # with no config and no identity, nothing can be gone on from
            self.damage = [Damage(found.key, found.cause, FIRST_STAGE) for found in self.damage]
        texts = {
            name: self._sealed(manifest_key(name), name) for name in sorted(filter(None, map(stage_of, self.keys)))
        }
        manifests = {name: records.load(Manifest, text) for name, text in texts.items() if text}
        self.manifests = {name: manifest for name, manifest in manifests.items() if manifest.name == name}

    def _sealed(self, key: str, stage: str | None) -> bytes | None:
        try:
            return read_sealed(self.store, key) if key in self.keys else None
        except DamagedFileError:
            self.damage.append(Damage(key, "does not match its checksum", stage))
        return None

    def attempts(self) -> dict[str, str]:
        """Each attempt's folder, with the name of its stage."""
        return {found[1]: found[2] for found in map(_ATTEMPT_FILE.fullmatch, self.keys) if found}

    def working(self) -> list[str]:
        """The leases that are held."""
        return [key for key in self.keys if key.startswith("leases/") and Lease(self.store, key, 0).is_held()]

    def verify(self) -> Iterator[Damage]:
        """Yield all damage to the run. This reads every file, and so downloads them from S3."""
        yield from self.damage
        for key, checksum in plugins.stored(self.header).items():
            if key not in self.keys or checksum_of(self.store.read(key)) != checksum:
                yield Damage(key, "does not match its checksum" if key in self.keys else "is missing")
        needed = {name for manifest in self.manifests.values() for name in manifest.inputs}
        begun = set(self.attempts().values()) if self._alone or not self.working() else set()
        begun = {name for name in begun if f"rounds/{name}/{REMOVED}" not in self.keys}
        for name in sorted(needed | begun):
            if manifest_key(name) not in self.keys:
                cause = "is missing" if name in needed else "is missing, or its stage was cut off as it ended"
                yield Damage(manifest_key(name), cause, name)
        for manifest in self.manifests.values():
            for name, file in self.stored_files(manifest).items():
                if fault := self.files.fault(f"{manifest.folder}/{name}", file):
                    yield Damage(f"{manifest.folder}/{name}", fault, manifest.name)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep every other process from writing to the run. In a folder, this works on a full disk too."""
        store = self.store
        with store.locked() if isinstance(store, FolderStore) else Leases(store, LEASE_SECONDS).holding("run"):
            self.refresh()
            self.require_whole()
            own = set() if isinstance(store, FolderStore) else {"leases/run.json"}
            if others := set(self.working()) - own:
                raise LeaseError(f"{self.address} is still running ({min(others)}); wait for it, or cancel it")
            self._alone = True
            yield

    def stages(self) -> set[str]:
        """The names of all stages that have a manifest or a file."""
        begun = {found[1] for found in map(_OF_A_STAGE.match, self.keys) if found}
        return begun | set(filter(None, map(stage_of, self.keys)))

    def to_redo(self, names: Collection[str]) -> list[str]:
        """These stages and all that follow from them, the latest first. Nothing follows from a save or a score."""
        first = min((place for place in map(place_of, names) if place[1] < len(STAGES)), default=None)
        doomed = {name for name in self.stages() if name in names or (first and place_of(name) >= first)}
        return sorted(doomed, key=lambda name: (place_of(name), name), reverse=True)

    def places_of(self, stages: list[str]) -> list[str]:
        """What to delete to drop these stages: first their manifests, so that none counts without its files."""
        folders = [f"{kind}/{name}" for name in stages for kind in ("rounds", "partial")]
        return [place for place in (*map(manifest_key, stages), *folders) if self.files_in(place)]

    def redo(self, stages: list[str]) -> None:
        """Drop those stages, and write the header's two copies anew."""
        header = self._header_without(stages) if self.header else None
        if header:
            with suppress(OSError):  # on a full disk, there is room for it only afterwards
                write_header(self.store, header)
        self.delete(self.places_of(stages))
        if header:
            write_header(self.store, header)
        else:
            self.store.remove(HEADER_COPY)
            self.store.remove(HEADER)

    def _header_without(self, stages: list[str]) -> Header:
        header: Header = self.header | {"redone": self.header.get("redone", 0) + bool(stages)}
        remade = [number for number, order in map(place_of, stages) if order < len(STAGES)]
        owed = {*header.get("owed", ()), *(place_of(name)[0] for name in stages if "/eval-" in name)}
        header["owed"] = sorted(number for number in owed if not remade or number < min(remade))
        if remade and (origin := header.get("fork")):
            header["fork"] = origin | {"round": min(origin["round"], *remade)}
        return header

    def delete(self, places: list[str]) -> None:
        for place in places:
            if place in self.keys:
                self.store.remove(place)
            else:
                self.store.delete(place)

    def unreferenced(self) -> list[str]:
        """Folders that no manifest or unfinished stage needs. Stray files are not ours, and are left."""
        if next(self.verify(), None):
            raise UserError(f"{self.address} is damaged, so what it needs cannot be told; run `mcts-dpo verify`")
        folders = self.attempts().keys() - {manifest.folder for manifest in self.manifests.values()}
        for manifest in self.manifests.values():
            folders.add(f"partial/{manifest.name}")
            removed = manifest.files.keys() - self.stored_files(manifest).keys()
            folders |= {f"{manifest.folder}/{name.partition('/')[0]}" for name in removed}
        old_code = {key for key in self.keys if re.fullmatch(rf"{plugins.FOLDER}/\w{{16}}/[^/]+\.py", key)}
        in_use = {key.rpartition("/")[0] for key in plugins.stored(self.header)}
        folders |= {key.rpartition("/")[0] for key in old_code} - in_use
        return sorted(folder for folder in {*folders, "scratch"} if self.files_in(folder))

    def files_in(self, place: str) -> list[str]:
        return [key for key in self.keys if key == place or key.startswith(f"{place}/")]
