"""Telling the work on other threads to stop, since a signal reaches only the main thread."""

import weakref

_all: "weakref.WeakSet[StopFlag]" = weakref.WeakSet()


class StopFlag:
    """A request to stop one run. Work that waits a long time calls `check` now and then."""

    def __init__(self) -> None:
        self.cause: BaseException | None = None
        """What has interrupted the run."""
        self.has_failed = False
        """Whether a stage has failed for good, so that no other is worth a further attempt."""
        _all.add(self)

    def check(self) -> None:
        """Raise whatever has interrupted the run."""
        if self.cause:
            raise self.cause


def interrupt_all(cause: BaseException) -> None:
    """Stop every run of this process."""
    for flag in list(_all):
        flag.cause = cause
