"""The figures of a stage that is still running: in the store for `status --follow`, and in MLflow under `live/`."""

import json
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from infra.runs.ledger import Ledger
from infra.runs.manifest import stage_name
from infra.runs.views.status import INTERVAL_SECONDS, LIVE
from infra.tracking.client import Tracker
from mcts_core.config import TrackingConfig
from mcts_core.errors import MctsDpoError

PAUSE_SECONDS, MOST_WAITING = 30, 10_000


class LiveFeed:
    """Threads of its own pass the figures on, so that a slow or absent server costs the stage nothing."""

    def __init__(
        self, run: Ledger, tracking: TrackingConfig, number: int, stage: str, shard: int | None = None
    ) -> None:
        self.run, self.tracking = run, tracking
        self.name = stage if shard is None else f"{stage}-{shard}"
        self._latest: dict[str, Any] = {"round": number, "stage": self.name}
        self._key = f"{LIVE}/{stage_name(number, self.name).replace('/', '-')}.json"
        self._waiting: list[tuple[int, Mapping[str, float]]] = []
        self._ended, self._writing, self._written = threading.Event(), threading.Lock(), False

    def add(self, step: int, done: int, total: int, figures: Mapping[str, float]) -> None:
        self._latest = self._latest | {"done": done, "total": total, "figures": figures, "time": time.time()}
        if self.tracking.enabled and len(self._waiting) < MOST_WAITING:
            self._waiting.append((step, {f"live/{self.name}/{name}": figure for name, figure in figures.items()}))

    def _to_store(self) -> None:
        shown = self._latest
        while not self._ended.wait(INTERVAL_SECONDS):
            with self._writing, suppress(MctsDpoError, OSError):
                if self._latest is not shown and not self._ended.is_set():
                    self._written = True
                    shown = self._latest
                    self.run.store.write(self._key, json.dumps(shown).encode())

    def _to_mlflow(self) -> None:
        tracker, parent, pause = None, None, INTERVAL_SECONDS
        while not self._ended.wait(pause):
            try:
                if points := self._waiting[:]:
                    tracker = tracker or Tracker(self.tracking)
                    if parent := parent or tracker.parent_of(self.run.header, self.run.address):
                        tracker.log_metrics(parent, points, time.time())
                        del self._waiting[: len(points)]
                pause = INTERVAL_SECONDS
            except Exception:  # the round's own report names the cause, and logs the final figures
                pause = PAUSE_SECONDS

    def __enter__(self) -> Self:
        for work in (self._to_store, self._to_mlflow):
            threading.Thread(target=work, name="live", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        with self._writing, suppress(MctsDpoError, OSError):
            if self._written:
                self.run.store.remove(self._key)
