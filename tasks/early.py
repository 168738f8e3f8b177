"""A journal for work that begins on a round's weights before that round is committed."""

import threading
from collections.abc import Callable

from infra.run import Run
from infra.runs.manifest import stage_name
from infra.store.journal import Journal
from mcts_core.errors import TrainerError


class EarlyJournal:
    """Records wait in memory until the weights count. Nothing is stored that was made with weights which were lost."""

    def __init__(self, run: Run, number: int, open_journal: Callable[[], Journal]) -> None:
        """`open_journal` is called once the round `number` is committed."""
        self._run, self._number, self._open = run, number, open_journal
        self._waiting: list[tuple[str, bytes]] = []
        self._lock = threading.Lock()
        self.stored: Journal | None = None
        if not self._is_early():
            run.settle(number)
            self.stored = open_journal()

    def _is_early(self) -> bool:
        return self._run.bench.behind.is_running(stage_name(self._number, "train"))

    def add(self, name: str, record: bytes) -> None:
        with self._lock:
            if not self.stored and self._is_early():
                self._waiting.append((name, record))
                return
            journal = self.settled()
        journal.add(name, record)

    def settled(self) -> Journal:
        """Wait for the round's commit, and store what has waited."""
        if not self.stored:
            self._run.settle(self._number)
            if not self._run.bench.serving(self._run.record.weights(self._number).folder):
                raise TrainerError(f"round {self._number} had to be trained again, and so has other weights")
            self.stored = self._open()
        while self._waiting:
            self.stored.add(*self._waiting.pop())
        return self.stored
