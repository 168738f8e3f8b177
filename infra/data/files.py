"""The files behind a source, each with a checksum that shows when it has changed.

A source may be one file, or all data files in a folder or under an S3 prefix.
"""

import functools
import hashlib
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

from mcts_core.errors import UserError

_DATA_FILE = re.compile(r"[^._~].*\.(jsonl|ndjson|json|csv|tsv|parquet|xlsx)(\.gz)?", re.IGNORECASE)
JSON_LINES, TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
SETTLE_SECONDS = 600  # after this, a table's last line is taken to be whole, even with no line break after it
LONGEST_LINE = 1 << 24
CHUNK = 1 << 20


@dataclass(frozen=True)
class DataFile:
    """One file of a source, as it is now."""

    name: str
    """The source's address, and for a folder or a prefix, the path within it."""
    place: str
    """Where to read it: an absolute path, or an S3 address."""
    checksum: str
    """The SHA-256 of its first `size` bytes, or an S3 object's ETag."""
    size: int


def files_at(address: str, place: str, whole_lines: bool = False) -> list[DataFile]:
    """The files of the source `address`, which lies at `place`. Raises `FileNotFoundError` if nothing is there.

    With `whole_lines`, a last line that may still be being written does not count as part of its file.
    """
    if place.startswith("s3://"):
        return _objects(place)
    root = Path(place)
    if not root.is_dir():
        return [_local(address, root, whole_lines)]
    members = sorted(file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file())
    prefix = address.rstrip("/")
    return [_local(f"{prefix}/{member}", root / member, whole_lines) for member in members if _is_data(member)]


def places_in(place: str) -> list[str]:
    """The addresses of the files to read for a source that lies at `place`, in their order."""
    if not (place.endswith("/") if place.startswith("s3://") else Path(place).is_dir()):
        return [place]
    found = [file.place for file in files_at(place, place)]
    if not found:
        raise UserError(f"{place} holds no file whose name ends in .jsonl, .json, .csv, .tsv, .parquet or .xlsx")
    return found


def _is_data(member: str) -> bool:
    """Whether a folder's file is one to read, and not a note, a hidden file or an unfinished download."""
    *folders, name = member.split("/")
    return bool(_DATA_FILE.fullmatch(name)) and not any(folder.startswith((".", "_")) for folder in folders)


def _objects(address: str) -> list[DataFile]:
    from infra.store.s3 import S3Store

    folder, _, name = address.rpartition("/")
    versions = S3Store(folder).versions(name)
    wanted = sorted(key for key in versions if key == name or (not name and _is_data(key)))
    if not wanted:
        raise FileNotFoundError(address)
    return [DataFile(f"{folder}/{key}", f"{folder}/{key}", *versions[key]) for key in wanted]


def _local(name: str, file: Path, whole_lines: bool) -> DataFile:
    size = _without_unfinished_line(file) if whole_lines else file.stat().st_size
    return DataFile(name, str(file), checksum_of_start(file, size), size)


def _without_unfinished_line(file: Path) -> int:
    """A file's size, less a last line that has no line break yet and may be only the beginning of a row."""
    status, suffix = file.stat(), file.suffix.lower()
    is_fresh = time.time() - status.st_mtime < SETTLE_SECONDS
    if not (suffix in JSON_LINES or (suffix in TABLES and is_fresh)):
        return status.st_size
    with file.open("rb") as stream:
        stream.seek(max(0, status.st_size - LONGEST_LINE))
        end = stream.read(min(status.st_size, LONGEST_LINE))
    _, line_break, last = end.rpartition(b"\n")
    is_whole = not line_break or b"\0" in end or (suffix in JSON_LINES and _is_json(last))  # UTF-16 has zero bytes
    return status.st_size if is_whole else status.st_size - len(last)


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def checksum_of_start(file: Path, size: int) -> str:
    """The SHA-256 of a file's first `size` bytes. It is read again only once it has been written to."""
    status = file.stat()
    return _checksum(file, size, (status.st_size, status.st_ctime_ns, status.st_ino))


@functools.lru_cache(1 << 14)
def _checksum(file: Path, size: int, _version: tuple[int, ...]) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        for start in range(0, size, CHUNK):
            digest.update(stream.read(min(CHUNK, size - start)))
    return digest.hexdigest()
