"""Decoding text."""

import functools
import io
import logging
from typing import IO

import chardet

from mcts_core.errors import UserError

SAMPLE_BYTES = 1 << 22  # a file that is plain ASCII this far is read as UTF-8
# What Windows and spreadsheets save. Among all encodings, a few multiplication signs pass for Cyrillic letters.
_IN_USE, _OUT_OF_USE = chardet.EncodingEra.MODERN_WEB, ("koi8-r", "koi8-u")


@functools.cache
def _say_guess(name: str, encoding: str) -> None:
    if not encoding.lower().startswith(("utf", "ascii")):
        logging.getLogger("mcts_dpo").info("%s is read as %s; if that is wrong, set its `encoding`", name, encoding)


def open_text(stream: IO[bytes], name: str, encoding: str | None) -> IO[str]:
    if not encoding:
        sample = stream.read(SAMPLE_BYTES)
        # chardet takes a few control characters, such as colour codes, for a sign of binary data.
        found = chardet.detect(sample, max_bytes=SAMPLE_BYTES, encoding_era=_IN_USE, exclude_encodings=_OUT_OF_USE)
        encoding = found["encoding"] or (None if b"\0" in sample else "utf-8")
        _say_guess(name, encoding or "utf")
    stream.seek(0)
    if encoding is None:
        raise UserError(f"{name} is not text, Parquet or xlsx")
    try:
        return io.TextIOWrapper(stream, "utf-8" if encoding == "ascii" else encoding)
    except LookupError:
        raise UserError(f"{name}: `{encoding}` is not an encoding") from None
