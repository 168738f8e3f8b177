"""Where a stage writes before it commits, and clearing up after it."""

import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from infra import models
from infra.machine.home import home
from infra.runs.ledger import Ledger
from infra.runs.manifest import ATTEMPT, SAVE, Manifest, stage_name
from mcts_core.errors import UserError
from mcts_core.seeds import fingerprint

log = logging.getLogger("mcts_dpo")


class Scratch:
    """A run's folders for work in progress, on a disk of this machine."""

    def __init__(self, run: Ledger, base: str | None) -> None:
        self.run, self.store, self.base = run, run.store, base

    def folder(self, name: str) -> Path:
        """The path for the work called `name`. It is not created."""
        identity = fingerprint(self.run.header["id"], self.run.address)  # a copy has the id of its original
        root = Path(self.base).absolute() / identity if self.base else self.store.local("scratch")
        return (root or home() / "scratch" / identity) / name.replace("/", "-")

    @contextmanager
    def attempt(self, name: str) -> Iterator[Path]:
        """A new folder for one attempt at the work `name`. Whatever earlier attempts have left is removed."""
        parent = self.folder(name)
        shutil.rmtree(parent, ignore_errors=True)
        own = parent / secrets.token_hex(4)
        own.mkdir(parents=True)
        try:
            yield own
        finally:
            shutil.rmtree(own, ignore_errors=True)
            with suppress(OSError):  # another attempt has begun
                parent.rmdir()

    def shared(self, model: Path) -> Path:
        """Return the model where other machines can read it. One in this machine's own cache is copied there first."""
        if model.is_relative_to(self.store.local("") or home()):
            return model
        name = f"model-{models.weights_fingerprint(model)}"
        copy = self.store.local(f"scratch/{name}") or self.folder(name)
        if not copy.exists():
            partial = shutil.copytree(model, copy.with_name(f".{copy.name}-{secrets.token_hex(4)}"))
            with suppress(OSError):  # another shard was quicker
                partial.rename(copy)
            shutil.rmtree(partial, ignore_errors=True)
        return copy

    def tidy(self, manifest: Manifest) -> None:
        """Remove what a committed stage no longer needs: its work in progress, and other attempts' files."""
        stage = f"rounds/{manifest.name}"
        attempts = {key.split("/")[3] for key in self.store.keys(stage)}
        if (local := self.store.local(stage)) and local.is_dir():  # where a killed attempt may have only hidden files
            attempts = {entry.name for entry in local.iterdir()}
        unneeded = {f"{stage}/{name}" for name in filter(ATTEMPT.fullmatch, attempts)} - {manifest.folder}
        try:
            for folder in (*unneeded, f"partial/{_work_finished_by(manifest)}"):
                self.store.delete(folder)
        except UserError as refusal:  # the stage stands all the same
            log.warning("Work in progress was not removed: %s", refusal)
        shutil.rmtree(self.folder(manifest.name), ignore_errors=True)


def _work_finished_by(manifest: Manifest) -> str:
    """The stage whose work in progress a commit makes needless.

    A round's last checkpoint is the quickest way back to its weights. So it outlasts the round's training, until the
    round is saved or the next is trained.
    """
    if manifest.stage == SAVE:
        return stage_name(manifest.round, "train")
    if manifest.stage == "train":
        return stage_name(max(0, manifest.round - 1), "train")
    return manifest.name
