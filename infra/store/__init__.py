"""Where a run lives: a folder, or a prefix in S3."""

from pathlib import Path

from infra.store.base import ConflictError, Store
from infra.store.folder import FolderStore
from mcts_core.errors import UserError

__all__ = ["ConflictError", "Store", "open_store"]


def open_store(address: str) -> Store:
    if address.startswith("s3://"):
        from infra.store.s3 import S3Store

        return S3Store(address)
    if "://" in address:
        raise UserError(f"a run lives in a folder or under s3://, not under {address.partition(':')[0]}://")
    return FolderStore(Path(address).expanduser().absolute())
