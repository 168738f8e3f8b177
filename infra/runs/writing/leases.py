"""The leases that one process holds on a run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from infra.store.base import Store
from infra.store.disk import explaining_disk_errors
from infra.store.lease import Lease

RUN = "run"  # the lease of whoever advances the run


class Leases:
    """The run's lease, and those of the stages that this process's threads are working on."""

    def __init__(self, store: Store, seconds: float) -> None:
        self.store, self.seconds = store, seconds
        self._held: dict[str, tuple[Lease, int]] = {}  # by name, each with the thread that took it

    @property
    def outermost(self) -> str:
        """The name of the first lease that was taken, and is still held."""
        return next(iter(self._held))

    def named(self, name: str) -> Lease:
        return Lease(self.store, f"leases/{name.replace('/', '-')}.json", self.seconds)

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        with explaining_disk_errors(self.store.address), self.named(name) as lease:
            self._held[name] = lease, threading.get_ident()
            try:
                yield
            finally:
                del self._held[name]

    def confirm(self) -> None:
        """Raise `LeaseError` if the run's lease has been lost, or one that this thread took."""
        for name, (lease, thread) in list(self._held.items()):
            if name == RUN or thread == threading.get_ident():
                lease.confirm()
