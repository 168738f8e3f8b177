"""A lease: the right, held by one process at a time, to write some part of a run."""

import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from infra.store.base import ConflictError, Store
from mcts_core.errors import LeaseError, StoreError

_abandoned: set[str] = set()  # leases that this process could not give back, because the store was away


def _machine() -> str:
    """Equal for two processes only if each can see whether the other is alive."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _is_alive(holder: dict[str, Any]) -> bool:
    if holder["expires"] < time.time() or holder["token"] in _abandoned:
        return False
    try:
        return holder["machine"] != _machine() or psutil.Process(holder["pid"]).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Lease:
    """A thread renews it. It passes on when its holder's process is seen to be gone, or has long been silent."""

    def __init__(self, store: Store, key: str, seconds: float) -> None:
        self.store, self.key, self.seconds = store, key, seconds
        self._token = secrets.token_hex(8)
        self._lock, self._released = threading.Lock(), threading.Event()

    def _read(self) -> tuple[dict[str, Any] | None, str | None]:
        try:
            content, version = self.store.read_versioned(self.key)
        except FileNotFoundError:
            return None, None
        with suppress(ValueError):
            return json.loads(content), version
        return None, version  # a damaged lease has no holder

    def _write(self, version: str | None, seconds: float) -> None:
        holder = {"token": self._token, "host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        self.store.swap(self.key, json.dumps(holder | {"expires": time.time() + seconds}).encode(), version)

    def is_held(self) -> bool:
        holder, _ = self._read()
        return holder is not None and _is_alive(holder)

    def __enter__(self) -> Self:
        holder, version = self._read()
        if holder and _is_alive(holder):
            raise LeaseError(
                f"process {holder['pid']} on {holder['host']} is advancing {self.store.address}. If it has died, "
                f"its lease ends in {holder['expires'] - time.time():.0f} s"
            )
        try:
            self._write(version, self.seconds)
        except ConflictError:
            raise LeaseError(f"another process has just begun to advance {self.store.address}") from None
        except StoreError:
            _abandoned.add(self._token)
            raise
        threading.Thread(target=self._keep_alive, name="lease", daemon=True).start()
        return self

    def confirm(self) -> None:
        """Renew the lease, or raise `LeaseError` if it has passed to another process."""
        with self._lock:
            holder, version = self._read()
            with suppress(ConflictError):
                if holder and holder["token"] == self._token:
                    return self._write(version, 0 if self._released.is_set() else self.seconds)
            raise LeaseError(f"this process lost its lease on {self.store.address} to another, and commits nothing")

    def _keep_alive(self) -> None:
        while not self._released.wait(self.seconds / 4):
            with suppress(StoreError, OSError, LeaseError):  # the next commit finds out, and says so
                self.confirm()

    def __exit__(self, *_: object) -> None:
        self._released.set()
        try:
            self.confirm()
        except (StoreError, OSError, LeaseError):
            _abandoned.add(self._token)
