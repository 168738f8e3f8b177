"""Small JSON files that carry their own checksum, so that damage is found whoever reads them."""

import hashlib

from infra.store.base import Store
from mcts_core.errors import DamagedFileError

REMEDY = "`mcts-dpo verify RUN` lists all damage, and `mcts-dpo redo RUN` drops what must be made again"
_OPENING = b'{"sha256": "%s", "content": '
_OPENING_BYTES = len(_OPENING % (b"0" * 64))


def seal(content: bytes) -> bytes:
    return _OPENING % hashlib.sha256(content).hexdigest().encode() + content + b"}\n"


def read_sealed(store: Store, key: str) -> bytes:
    stored = store.read(key)
    content = stored[_OPENING_BYTES:-2]
    if seal(content) != stored:
        raise DamagedFileError(f"{store.address}/{key} is damaged: it does not match its checksum. {REMEDY}")
    return content
