"""Reading rows from a file, however it was saved. The format is told from the content, never from the name."""

import gzip
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, cast

from mcts_core.errors import UserError
from mcts_core.problems.files import json_rows, tables
from mcts_core.problems.files.rows import Row, column_key
from mcts_core.problems.files.text import open_text

__all__ = ["Row", "column_key", "read_rows"]


def read_rows(
    path: Path,
    known: Collection[str],
    *,
    name: str = "",
    encoding: str | None = None,
    sheet: str | None = None,
    any_header: bool = False,
) -> Iterator[Row]:
    """JSON Lines, JSON, CSV, TSV, Parquet or xlsx, gzipped or not.

    A table's header is found by its `known` columns. With `any_header`, one that has none is the table's first row.
    """
    name = name or str(path)
    try:
        with path.open("rb") as file:
            stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
            magic = stream.read(4)
            stream.seek(0)
            if magic == b"PAR1":
                yield from tables.parquet_rows(stream, name)
            elif magic == b"PK\x03\x04":
                yield from tables.workbook_rows(stream, name, known, sheet, any_header)
            elif magic == b"\xd0\xcf\x11\xe0":
                raise UserError(f"{name} is an old or encrypted Excel file; save it as xlsx or CSV")
            else:
                text = open_text(stream, name, encoding)
                start = text.read(4096)
                text.seek(0)
                if start.lstrip().startswith("<"):
                    raise UserError(f"{name} is XML or HTML; convert it to JSON Lines, CSV, Parquet or xlsx")
                if json_rows.OPENING.match(start):
                    yield from json_rows.read(text, name)
                else:
                    yield from tables.delimited_rows(text, name, known, any_header)
    except UnicodeError:
        raise UserError(f"{name}: cannot tell its encoding; save it as UTF-8, or set the source's `encoding`") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise UserError(f"{name} is damaged or cut short: {error}") from None
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror or error}") from None
