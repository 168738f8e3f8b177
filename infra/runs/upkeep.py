"""Checking a run's files, dropping its last rounds, and freeing what nothing refers to. All work on a damaged run."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from infra.runs import plugins
from infra.runs.leases import Leases
from infra.runs.ledger import write_header
from infra.runs.manifest import FORMAT, HEADER, HEADER_COPY, Header, Manifest, manifest_key, stage_of
from infra.runs.record import RunRecord
from infra.store.lease import Lease
from infra.store.sealed import read_sealed
from mcts_core import records
from mcts_core.errors import DamagedFileError, LeaseError, UserError
from mcts_core.plugins.finding import checksum_of

LEASE_SECONDS = 120
_ATTEMPT_FILE = re.compile(r"(rounds/(\d{4,}/[^/]+)/[0-9a-f]{8})/.+")
_OF_A_ROUND = re.compile(r"(?:commits|rounds|partial)/(\d{4,})(?=/)")


@dataclass(frozen=True)
class Damage:
    key: str
    cause: str
    round: int | None = None
    """The round to make again. None where no round needs it."""


class Survey(RunRecord):
    """A record of whatever can still be read, and the damage that was met on the way."""

    def refresh(self) -> None:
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
            self.damage = [Damage(found.key, found.cause, 0) for found in self.damage]
        names = sorted(filter(None, map(stage_of, self.keys)))
        texts = {name: self._sealed(manifest_key(name), _round_of(name)) for name in names}
        self.manifests = {
            name: m for name, text in texts.items() if text and (m := records.load(Manifest, text)).name == name
        }

    def _sealed(self, key: str, number: int | None) -> bytes | None:
        try:
            return read_sealed(self.store, key) if key in self.keys else None
        except DamagedFileError:
            self.damage.append(Damage(key, "does not match its checksum", number))
        return None

    def attempts(self) -> dict[str, str]:
        """Each attempt's folder, with the name of its stage."""
        return {found[1]: found[2] for found in map(_ATTEMPT_FILE.fullmatch, self.keys) if found}

    def working(self) -> list[str]:
        """The leases that are held."""
        return [key for key in self.keys if key.startswith("leases/") and Lease(self.store, key, 0).is_held()]

    def verify(self) -> Iterator[Damage]:
        """Every file is read. From S3, that downloads it."""
        yield from self.damage
        for key, checksum in plugins.stored(self.header).items():
            if key not in self.keys or checksum_of(self.store.read(key)) != checksum:
                yield Damage(key, "does not match its checksum" if key in self.keys else "is missing")
        needed = {name for manifest in self.manifests.values() for name in manifest.inputs}
        for name in sorted(needed | (set() if self.working() else {*self.attempts().values()})):
            if manifest_key(name) not in self.keys:
                cause = "is missing" if name in needed else "is missing, or its stage was cut off as it ended"
                yield Damage(manifest_key(name), cause, _round_of(name))
        for manifest in self.manifests.values():
            for name, file in self.stored_files(manifest).items():
                if fault := self.files.fault(f"{manifest.folder}/{name}", file):
                    yield Damage(f"{manifest.folder}/{name}", fault, manifest.round)

    @contextmanager
    def alone(self) -> Iterator[None]:
        with Leases(self.store, LEASE_SECONDS).holding("run"):
            self.refresh()
            if others := {*self.working()} - {"leases/run.json"}:
                raise LeaseError(
                    f"a stage of {self.address} is still running ({min(others)}); wait for it, or cancel it"
                )
            yield

    def to_redo(self, number: int | None) -> list[str]:
        """The folders of that round and the later ones, manifests first and the latest of them first."""
        if number is None:
            return []
        if number and self.get(number - 1, "train") and not self.has_model(number - 1):
            usable = max(n for n in self.rounds if n < number and self.has_model(n)) + 1
            raise UserError(
                f"the weights of round {number - 1} were removed under flow.keep_models; redo from @{usable}"
            )
        folders = {found[0] for found in map(_OF_A_ROUND.match, self.keys) if found and int(found[1]) >= number}
        return sorted(
            folders, key=lambda folder: (not folder.startswith("commits"), -_round_of(folder.partition("/")[2]))
        )

    def redo(self, number: int | None) -> None:
        """Drop those rounds, and write the header's two copies anew."""
        doomed = self.to_redo(number)
        if self.header:
            header: Header = self.header | {"redone": self.header.get("redone", 0) + bool(doomed)}
            if number is not None and (origin := header.get("fork")):
                header["fork"] = origin | {"round": min(origin["round"], number)}
            write_header(self.store, header)
        for folder in doomed:
            self.store.delete(folder)
        for key in () if self.header else (HEADER_COPY, HEADER):
            self.store.remove(key)

    def unreferenced(self) -> list[str]:
        """Folders that no manifest or unfinished stage needs. Stray files are not ours, and are left."""
        if self.damage:
            raise UserError(f"{self.address} is damaged, so what it needs cannot be told; run `mcts-dpo verify`")
        folders = self.attempts().keys() - {manifest.folder for manifest in self.manifests.values()}
        for manifest in self.manifests.values():
            folders.add(f"partial/{manifest.name}")
            removed = manifest.files.keys() - self.stored_files(manifest).keys()
            folders |= {f"{manifest.folder}/{name.partition('/')[0]}" for name in removed}
        old_code = {key for key in self.keys if re.fullmatch(rf"{plugins.FOLDER}/\w{{16}}/[^/]+\.py", key)}
        folders |= {key.rpartition("/")[0] for key in old_code} - {
            key.rpartition("/")[0] for key in plugins.stored(self.header)
        }
        return sorted(folder for folder in {*folders, "scratch"} if self.files_in(folder))

    def files_in(self, folder: str) -> list[str]:
        return [key for key in self.keys if key.startswith(f"{folder}/")]


def _round_of(name: str) -> int:
    return int(name.partition("/")[0])
