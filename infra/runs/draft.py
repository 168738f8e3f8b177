"""A stage in the making, and the one way to commit it."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infra.devices import hardware
from infra.runs.manifest import FORMAT, Details, Manifest, manifest_key, stage_name
from infra.runs.settings import changed_settings, circumstances
from infra.store import ConflictError
from infra.store.files import patiently
from infra.store.journal import Journal
from infra.store.sealed import seal
from mcts_core import records
from mcts_core.config import Config, validate
from mcts_core.config.history import as_first_released
from mcts_core.errors import LeaseError
from mcts_core.seeds import fingerprint

if TYPE_CHECKING:
    from infra.runs.run import Run


@dataclass
class Draft:
    run: "Run"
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
        return self.run.partial_folder(self.round, self.stage, self.settings, self.inputs)

    @property
    def journal(self) -> Journal:
        return Journal(self.run.store, self.partial)

    def commit(self, summary: dict[str, Any], details: Details | None = None, earlier: float = 0) -> Manifest:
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
            (details or Details())
            | {"hardware": hardware(), "circumstances": circumstances(run.config, self.round, self.stage)},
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
        config = validate(Config, run.header["config"])
        if not manifest.stands_aside and (changes := changed_settings(run, manifest, config)):
            raise LeaseError(
                f"{manifest.name} is not committed, because the run has changed {', '.join(changes.values())}"
            )
        try:
            run.store.swap(manifest_key(manifest.name), seal(records.dump(manifest)), None)
        except ConflictError:
            raise LeaseError(f"another process committed {manifest.name} of {run.address} first") from None


def partial_folder(number: int, stage: str, settings: dict[str, Any], inputs: dict[str, str]) -> str:
    """Where a stage keeps finished pieces of work between attempts."""
    return f"partial/{stage_name(number, stage)}/{fingerprint(as_first_released(settings), inputs)}"
