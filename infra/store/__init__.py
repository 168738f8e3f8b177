"""Where a run lives: a folder, or a prefix in S3."""

import secrets
from contextlib import suppress
from pathlib import Path

from infra.store.base import ConflictError, Store
from infra.store.folder import FolderStore
from mcts_core.errors import UserError

__all__ = ["ConflictError", "Store", "check_conditional_writes", "open_store"]


def open_store(address: str) -> Store:
    if address.startswith("s3://"):
        from infra.store.s3 import S3Store

        return S3Store(address)
    if "://" in address:
        raise UserError(f"a run lives in a folder or under s3://, not under {address.partition(':')[0]}://")
    return FolderStore(Path(address).expanduser().absolute())


def check_conditional_writes(store: Store) -> None:
    """Commits need a write that fails if the key exists, and leases one that fails if it has changed."""
    key = f"scratch/probe-{secrets.token_hex(4)}"
    try:
        first = store.swap(key, b"first", None)
        with suppress(ConflictError):
            store.swap(key, b"second", first)
            for stale in (None, first):
                with suppress(ConflictError):
                    store.swap(key, b"third", stale)
        if store.read(key) != b"second":
            raise UserError(f"{store.address} ignores If-Match or If-None-Match, which commits and leases depend on")
    finally:
        store.remove(key)
