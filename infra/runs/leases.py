"""The leases that one process holds on a run."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from infra.store.base import Store
from infra.store.lease import Lease
from mcts_core.errors import FinalError, UserError


class Leases:
    def __init__(self, store: Store, seconds: float) -> None:
        self.store, self.seconds = store, seconds
        self._held: list[Lease] = []

    def named(self, name: str) -> Lease:
        return Lease(self.store, f"leases/{name.replace('/', '-')}.json", self.seconds)

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        with self._explaining_disk_errors(), self.named(name) as lease:
            self._held.append(lease)
            try:
                yield
            finally:
                self._held.remove(lease)

    def confirm(self) -> None:
        for lease in self._held:
            lease.confirm()

    @contextmanager
    def _explaining_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = error.filename or self.store.address
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise FinalError(
                    f"the disk that holds {place} is full. Free some space, and run the same command again"
                ) from None
            if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
                raise UserError(f"cannot write {place}: {error.strerror}") from None
            raise
