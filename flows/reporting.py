"""Telling MLflow and Prefect's UI about finished rounds, on a thread of its own, while the next round runs."""

import contextvars
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from flows.mirror import mirror
from flows.summary import RoundReporter
from infra.runs.run import Run


class BackgroundReports:
    """Each report covers all that the store holds by then, so one that is still waiting gives way to a newer one."""

    def __init__(self, run: Run) -> None:
        # A view of its own, since the loop changes the run's, and a tokenizer serves one thread at a time.
        self._view = Run(run.address, run.config)
        self._reporter, self._thread = RoundReporter(self._view), ThreadPoolExecutor(1, "reports")
        self._latest: Future[None] | None = None

    def add(self, run: Run, finished_round: int | None = None) -> None:
        header, manifests = run.header, dict(run.manifests)

        def report() -> None:
            self._view.header, self._view.manifests = header, manifests
            link = mirror(self._view)
            if finished_round is not None:
                self._reporter.show_round(finished_round, link)
            self._view.files.cache.let_go()

        if self._latest:
            self._latest.cancel()
        self._latest = self._thread.submit(contextvars.copy_context().run, report)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
