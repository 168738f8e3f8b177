"""Logs and progress, on standard error: a bar on a terminal, an occasional line anywhere else."""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from infra.processes.children import redact

log = logging.getLogger("mcts_dpo")
console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
LINE_SECONDS = 30
EXCERPT_CHARS = 300
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text without control characters, so that a model cannot send escape codes to the terminal."""
    return _CONTROL.sub("\ufffd", text.strip())


def excerpt(text: str, most: int = EXCERPT_CHARS) -> str:
    """The text on one line, and without its middle if it is long."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= most else f"{line[: most // 2]} [...] {line[-most // 2 :]}"


def duration(seconds: float) -> str:
    """A time span, roughly, in words."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = ("warning: ", "yellow") if record.levelno >= logging.WARNING else ("", None)
        console.print(prefix + redact(record.getMessage()), style=style)


def log_to_console() -> None:
    log.setLevel(logging.INFO)
    log.propagate = False
    if not any(isinstance(handler, _ConsoleHandler) for handler in log.handlers):
        log.addHandler(_ConsoleHandler())


class Bar:
    """The progress of one stage."""

    def __init__(self, display: Progress, label: str, total: int | None, done: int) -> None:
        self._display, self.task = display, display.add_task(label, total=total, completed=done, note="")
        self._label, self._total, self.done, self._logged = label, total, done, time.monotonic()
        self.note = ""
        """A few words to show after the count."""

    def advance(self) -> None:
        self.move(self.done + 1)

    def move(self, done: int, total: int | None = None) -> None:
        self.done, self._total = done, total or self._total
        if console.is_terminal:
            self._display.update(self.task, completed=done, total=self._total, note=self.note)
        elif time.monotonic() - self._logged > LINE_SECONDS:
            self._logged = time.monotonic()
            log.info("%s: %d of %s%s", self._label, done, self._total, self.note and f", {self.note}")


_display = Progress(
    *(TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()),
    *(TimeElapsedColumn(), TimeRemainingColumn(), TextColumn("{task.fields[note]}", markup=False)),
    console=console,
    transient=True,
    disable=not console.is_terminal,
    refresh_per_second=2,
)
_changing = threading.Lock()


@contextmanager
def progress(label: str, total: int | None = None, done: int = 0) -> Iterator[Bar]:
    """Stages that run side by side share one display."""
    with _changing:
        _display.start()
        bar = Bar(_display, label, total, done)
    try:
        yield bar
    finally:
        with _changing:
            _display.remove_task(bar.task)
            if not _display.tasks and console.is_terminal:
                _display.stop()
