"""Hashes that stand in for shared random state, so that no result depends on the order of work."""

import hashlib
import json


def fingerprint(*parts: object) -> str:
    """Sixteen hex digits that identify JSON-like values, whatever their key order."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]


def derive_seed(*parts: str | int) -> int:
    """A 63-bit seed. Sorting by it gives a seeded order that survives adding or reordering items."""
    digest = hashlib.blake2b("\x1f".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
