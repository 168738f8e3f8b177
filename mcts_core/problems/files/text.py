"""Decoding text: byte-order marks, UTF-16 without one, UTF-8, and Windows-1252."""

import codecs
import io
import re
from typing import IO

from mcts_core.errors import UserError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Western text has its accents one or two at a time. Longer runs are another script, and the rest are Mac Roman.
_NOT_WINDOWS_1252 = re.compile(rb"[\x80-\xff]{4}|[a-z][\x87-\x8a\x8e\x9f\xd5]")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    if _NOT_WINDOWS_1252.search(error.object[max(0, error.start - 1) : error.start + 4]):
        raise error
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error("mcts_dpo_windows", _as_windows_1252)


def open_text(stream: IO[bytes], name: str, encoding: str | None) -> IO[str]:
    head = stream.read(4096)
    stream.seek(0)
    encoding = encoding or next((found for mark, found in _MARKS.items() if head.startswith(mark)), None)
    if encoding is None and 0 in head:
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) < len(head) / 8 or min(even, odd) > len(head) / 16:
            raise UserError(f"{name} is not text, Parquet or xlsx")
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    try:
        return io.TextIOWrapper(stream, encoding or "utf-8-sig", "strict" if encoding else "mcts_dpo_windows")
    except LookupError:
        raise UserError(f"{name}: `{encoding}` is not an encoding") from None
