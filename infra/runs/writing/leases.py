"""The leases that one process holds on a run."""

from collections.abc import Iterator
from contextlib import contextmanager

from infra.store.base import Store
from infra.store.disk import explaining_disk_errors
from infra.store.lease import Lease


class Leases:
    def __init__(self, store: Store, seconds: float, under: "Leases | None" = None) -> None:
        self.store, self.seconds = store, seconds
        self._held: list[Lease] = list(under._held) if under else []

    def named(self, name: str) -> Lease:
        return Lease(self.store, f"leases/{name.replace('/', '-')}.json", self.seconds)

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        with explaining_disk_errors(self.store.address), self.named(name) as lease:
            self._held.append(lease)
            try:
                yield
            finally:
                self._held.remove(lease)

    def confirm(self) -> None:
        for lease in self._held:
            lease.confirm()
