"""Typed records as JSON, and streams of them as JSON Lines."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

Record = TypeVar("Record")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def dump(record: object) -> bytes:
    kind: Any = type(record)
    return _adapter(kind).dump_json(record)


def load(kind: type[Record], content: bytes) -> Record:
    key: Any = kind
    record: Record = _adapter(key).validate_json(content)
    return record


def write_lines(file: Path, records: Iterable[object]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as lines:
        lines.writelines(dump(record) + b"\n" for record in records)


def read_lines(kind: type[Record], file: Path) -> Iterator[Record]:
    with file.open("rb") as lines:
        yield from (load(kind, line) for line in lines)
