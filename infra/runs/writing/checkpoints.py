"""Checkpoints from within a round's training, and the training log of a run that is being advanced."""

import json
import logging
import secrets
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from infra.runs.resolving import teacher_for
from infra.runs.rounds import RoundPlan
from infra.runs.training_log import StoredLog
from infra.runs.writing.writer import Writer
from infra.store.files import StoredFile, patiently
from infra.store.sealed import read_sealed, seal
from infra.trainer import launch
from infra.trainer.job import Job
from mcts_core.errors import DamagedFileError, StoreError

log = logging.getLogger("mcts_dpo")


class Checkpoints:
    """The newest checkpoint from within one round. A pointer names it once all its files are in the store."""

    def __init__(self, writer: Writer, number: int, layout: dict[str, Any]) -> None:
        """`layout` is the trainer's `launch.state_layout`. A checkpoint of another layout is of no use to it."""
        self._writer, self._record, self._layout = writer, writer.record, layout
        inputs = RoundPlan(writer.record, writer.config, number).training_inputs()
        trained = writer.record.get(number, "train")
        settings = trained.settings if trained else writer.settings(number, "train")
        self._folder = writer.partial_folder(number, "train", settings, {m.name: m.fingerprint for m in inputs})
        self._pointer = f"{self._folder}/checkpoint.json"

    def _read_pointer(self) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            return dict(json.loads(read_sealed(self._record.store, self._pointer)))
        return {}

    def latest(self) -> Path | None:
        """A local folder with the checkpoint, if there is one."""
        try:
            saved = self._read_pointer()
            if saved.get("layout") != self._layout:
                return None
            files = {name: StoredFile(**file) for name, file in saved["files"].items()}
            folder = self._record.files.get(saved["folder"], files)
        except DamagedFileError:
            log.warning("The checkpoint in %s is damaged, so the round's training starts over", self._folder)
            return None
        log.info("The trainer is resuming from a checkpoint")
        return folder

    def add(self, local: Path) -> None:
        """Move a checkpoint that the trainer has written into the store, in place of the one before it."""
        record, outdated = self._record, None
        with suppress(DamagedFileError, StoreError):
            outdated = self._read_pointer().get("folder")
        folder = f"{self._folder}/{local.name}-{secrets.token_hex(4)}"
        files = {name: asdict(file) for name, file in record.files.put(local, folder).items()}
        shutil.rmtree(local)
        record.files.cache.let_go(f"{record.address}/{folder}")
        pointer = seal(json.dumps({"folder": folder, "files": files, "layout": self._layout}).encode())
        patiently(self._writer.leases.confirm)
        patiently(lambda: record.store.write(self._pointer, pointer))
        if outdated:
            with suppress(StoreError):  # it is removed in any case once the round is saved
                record.store.delete(outdated)


class AdvancingLog(StoredLog):
    """The log of a run that is being advanced. It goes on even where a lost round comes out a little different."""

    def __init__(self, writer: Writer, trusted: bool) -> None:
        super().__init__(writer.record, writer.config, teacher_for, trusted)
        self._writer = writer

    def checkpoint(self, job: Job, number: int) -> Path | None:
        return Checkpoints(self._writer, number, launch.state_layout(job.trainer)).latest()

    def shared(self, model: Path) -> Path:
        return self._writer.scratch.shared(model)

    def note_difference(self, message: str) -> None:
        log.warning("The run goes on from weights that have learned the same examples, but %s", message)
