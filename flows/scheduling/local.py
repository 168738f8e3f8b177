"""Running a flow from the command line: on the Prefect server that is configured, or on one of our own."""

import atexit
import gc
import importlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from infra.machine.allocator import lasting_objects
from infra.processes.children import answers, free_port
from infra.processes.services import start_prefect
from mcts_core.errors import UserError

FLUSH_SECONDS = 5


def configured_api() -> str | None:
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def require_api() -> str:
    if not (url := configured_api()):
        raise UserError("no Prefect server is configured; run `mcts-dpo up`, or set PREFECT_API_URL")
    return url


@contextmanager
def prefect_server(imports: Sequence[str] = ()) -> Iterator[None]:
    """The caller is about to need `imports`, which take about as long as a server takes to start."""

    def preload() -> None:
        with lasting_objects():
            for name in imports:
                importlib.import_module(name)

    # Our own messages say what happens. Prefect's, with their tracebacks, go to its UI only.
    for handler in ("CONSOLE", "DEBUG"):
        os.environ.setdefault(f"PREFECT_LOGGING_HANDLERS_{handler}_LEVEL", "CRITICAL")
    atexit.register(gc.freeze)  # else the interpreter's last collections take most of a second
    from prefect.settings import temporary_settings

    with ExitStack() as stack:
        if url := configured_api():
            if url.startswith("http://127.0.0.1") and not answers(f"{url}/health", 30):
                raise UserError(f"the Prefect server at {url} does not answer; start it, or unset PREFECT_API_URL")
            preload()
            stack.enter_context(_quiet_workers())
            yield
            return
        server, url = start_prefect(free_port(), meanwhile=preload)
        stack.callback(server.log.unlink, missing_ok=True)
        stack.enter_context(server)
        stack.enter_context(temporary_settings({"api.url": url}))
        stack.enter_context(_quiet_workers())
        yield


@contextmanager
def _quiet_workers() -> Iterator[None]:
    """Prefect sends logs and events in the background. They are a courtesy, and no reason to alarm or to linger."""
    for name in ("APILogWorker", "EventsWorker"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    raising, logging.raiseExceptions = logging.raiseExceptions, False  # else a failed batch is printed as it is
    try:
        yield
    finally:
        _flush()
        logging.raiseExceptions = raising


def _flush() -> None:
    """Send the last of them while the server is still there. Python would wait for the rest as it exits."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # Prefect offers no way to give up on them. Both kinds of worker stand in this one table.
    workers = [(worker._loop, worker._task) for worker in list(cast(Any, EventsWorker)._instances.values())]
    APILogWorker.drain_all(timeout=FLUSH_SECONDS)
    for loop, task in workers:
        while loop and task and not task.done():
            loop.call_soon_threadsafe(task.cancel)
            time.sleep(0.05)
