"""Telling MLflow and Prefect's UI about finished rounds, on a thread of its own, while the next round runs."""

import contextvars
import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from prefect import artifacts

from flows.publishing.mirror import mirror
from flows.publishing.summary import markdown_table, rounds_table
from infra.runs.record import RunRecord
from infra.runs.views.status import status

log = logging.getLogger("mcts_dpo")
REST_FACTOR, LONGEST_REST_SECONDS = 30, 60  # a rest lasts so many times as long as its report took, up to this


class BackgroundReports:
    """Reports rounds as they finish. A report covers all that the store holds, so it replaces any that still waits.

    After each report it rests, so that short rounds do not lose their cores to reporting.
    """

    def __init__(self, record: RunRecord) -> None:
        self._record, self._thread = record, ThreadPoolExecutor(1, "reports")
        self._latest: Future[None] | None = None
        self._bar: Any = None
        self._closing = threading.Event()

    def add(self, finished_round: int | None = None) -> None:
        """Queue a report of the run as it now stands."""
        if self._latest:
            self._latest.cancel()
        context = contextvars.copy_context()
        self._latest = self._thread.submit(context.run, self._report_and_rest, self._record.snapshot(), finished_round)

    def _report_and_rest(self, record: RunRecord, number: int | None) -> None:
        started = time.monotonic()
        self._report(record, number)
        self._closing.wait(min(LONGEST_REST_SECONDS, REST_FACTOR * (time.monotonic() - started)))

    def _report(self, record: RunRecord, number: int | None) -> None:
        link = mirror(record)
        record.files.cache.let_go()
        if number is None:
            return
        tracked = f"[Open in MLflow]({link})" if link else ""
        text = f"### Round {number}\n\n{markdown_table(rounds_table(status(record)))}\n\n{tracked}"
        percent = 100 * (number + 1) / (record.config.rounds + 1)
        try:
            artifacts.create_markdown_artifact(text, key=f"rounds-{record.header['id']}", description=record.name)
            if self._bar is None:
                self._bar = artifacts.create_progress_artifact(percent, description="Rounds")
            else:
                artifacts.update_progress_artifact(self._bar, percent)
        except Exception as error:  # the page is a courtesy, and no reason to stop training
            log.warning("Prefect did not take the round's summary (%s)", type(error).__name__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.shutdown()
