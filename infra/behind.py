"""Stages that go on behind the main thread, and the weights that a round's training offers before they are stored."""

import contextvars
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mcts_core.engine import Probe

STOP_SECONDS = 10
_all: "weakref.WeakSet[Behind]" = weakref.WeakSet()


def interrupt_all(error: BaseException) -> None:
    """A signal reaches only the main thread. This passes it on to the runs on all others."""
    for behind in list(_all):
        behind.stopped_by = error


@dataclass
class Offer:
    """New weights in memory. `version` is the folder in which the store will have them."""

    version: str
    folder: Path
    probe: Probe | None
    state: Literal["open", "loading", "over"] = "open"


class Behind:
    """Each piece of work has a name and a thread. It starts when the piece that it comes after has ended."""

    def __init__(self) -> None:
        self._work: dict[str, Future[None]] = {}
        self._offers: dict[str, Offer] = {}
        self._changed = threading.Condition()
        self._declined: set[str] = set()
        self._closing = False
        self.stopped_by: BaseException | None = None
        _all.add(self)

    def start(self, name: str, work: Callable[[], None], after: str | None = None) -> None:
        earlier, future = self._work.get(after or ""), Future[None]()
        self._work[name] = future

        def follow() -> None:
            try:
                if earlier:
                    earlier.result()
                work()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)
            with self._changed:
                self._changed.notify_all()

        threading.Thread(target=contextvars.copy_context().run, args=[follow], name=name, daemon=True).start()

    def has(self, name: str) -> bool:
        """Whether that work was started here, and not yet joined."""
        return name in self._work

    def is_running(self, name: str) -> bool:
        return name in self._work and not self._work[name].done()

    def join(self, name: str) -> None:
        """Wait for its end, and raise what it raised."""
        if future := self._work.get(name):
            self.decline(name)
            future.result()
            self._work.pop(name, None)

    @property
    def is_over(self) -> bool:
        """Whether something has failed for good, so that no stage is worth another attempt."""
        return bool(self.stopped_by) or any(f.done() and f.exception() for f in list(self._work.values()))

    def check(self) -> None:
        """For work that waits a long time to call now and then. It raises whatever has stopped the main thread."""
        if self.stopped_by:
            raise self.stopped_by

    def close(self, error: BaseException | None) -> None:
        """After a mere failure, what has begun is finished, so that it is not lost. An interruption stops it."""
        try:
            if isinstance(error, Exception | None):
                self._drain(None)
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self.stopped_by = error
            self._drain(STOP_SECONDS)

    def _drain(self, seconds: float | None) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        wait(list(self._work.values()), seconds)

    @contextmanager
    def offering(self, name: str, offer: Offer, wait_for_taker: bool) -> Iterator[None]:
        """The offer stands until the block ends. With `wait_for_taker`, the block begins once the engine has it."""
        with self._changed:
            self._offers[name] = offer
            self._changed.notify_all()
            if wait_for_taker:
                self._changed.wait_for(lambda: offer.state == "over" or name in self._declined or self._closing)
        try:
            yield
        finally:
            with self._changed:
                self._changed.wait_for(lambda: offer.state != "loading")
                offer.state = "over"

    def _open_offer(self, name: str) -> Offer | None:
        offer = self._offers.get(name)
        return offer if offer and offer.state == "open" else None

    def wait_for_weights(self, name: str) -> None:
        """Until that training offers them, or has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._open_offer(name) or not self.is_running(name))
        if not self.is_running(name):
            self.join(name)

    @contextmanager
    def taking(self, name: str) -> Iterator[Offer | None]:
        """An offer can be taken once. None means that the work has ended, so that the weights are in the store."""
        with self._changed:
            self.wait_for_weights(name)
            if offer := self._open_offer(name):
                offer.state = "loading"
        try:
            yield offer
        finally:
            if offer:
                with self._changed:
                    offer.state = "over"
                    self._changed.notify_all()

    def decline(self, name: str) -> None:
        """That training need not wait for the engine any more."""
        with self._changed:
            self._declined.add(name)
            self._changed.notify_all()
