"""Checkpoints from within a round's training."""

import json
import logging
import secrets
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from infra.run import Run
from infra.runs.writing.writer import Draft
from infra.store.files import StoredFile, patiently
from infra.store.sealed import read_sealed, seal
from mcts_core.errors import DamagedFileError, StoreError

log = logging.getLogger("mcts_dpo")


class Checkpoints:
    """The newest checkpoint from within a round. A pointer names it once all its files are in the store."""

    def __init__(self, run: Run, draft: Draft, layout: dict[str, Any]) -> None:
        self.run, self.layout = run, layout
        self.folder = run.writer.partial_folder(draft.round, draft.stage, draft.settings, draft.inputs)
        self.pointer = f"{self.folder}/checkpoint.json"
        self.current: str | None = None

    def latest(self) -> Path | None:
        with suppress(FileNotFoundError):
            try:
                saved = json.loads(read_sealed(self.run.record.store, self.pointer))
                self.current = saved["folder"]
                if saved["layout"] == self.layout:
                    return self.run.record.files.get(
                        saved["folder"], {n: StoredFile(**f) for n, f in saved["files"].items()}
                    )
            except DamagedFileError:
                log.warning("The checkpoint in %s is damaged, so the round's training starts over", self.folder)
        return None

    def add(self, local: Path) -> None:
        folder = f"{self.folder}/{local.name}-{secrets.token_hex(4)}"
        files = {name: asdict(file) for name, file in self.run.record.files.put(local, folder).items()}
        shutil.rmtree(local)
        self.run.record.files.cache.let_go(f"{self.run.record.address}/{folder}")
        pointer = seal(json.dumps({"folder": folder, "files": files, "layout": self.layout}).encode())
        patiently(self.run.writer.leases.confirm)
        patiently(lambda: self.run.record.store.write(self.pointer, pointer))
        if self.current:
            with suppress(StoreError):  # the round's commit removes it too
                self.run.record.store.delete(self.current)
        self.current = folder
