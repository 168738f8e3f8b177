"""Decoding text."""

import functools
import io
import logging
from typing import IO

import chardet

from mcts_core.errors import UserError

SAMPLE_BYTES = 1 << 22  # a file that is plain ASCII this far is read as UTF-8


@functools.cache
def _say_guess(name: str, encoding: str) -> None:
    if not encoding.lower().startswith(("utf", "ascii")):
        logging.getLogger("mcts_dpo").info("%s is read as %s; if that is wrong, set its `encoding`", name, encoding)


def open_text(stream: IO[bytes], name: str, encoding: str | None) -> IO[str]:
    if not encoding and (encoding := chardet.detect(stream.read(SAMPLE_BYTES), max_bytes=SAMPLE_BYTES)["encoding"]):
        _say_guess(name, encoding)
    stream.seek(0)
    if encoding is None:
        raise UserError(f"{name} is not text, Parquet or xlsx")
    try:
        return io.TextIOWrapper(stream, "utf-8" if encoding == "ascii" else encoding)
    except LookupError:
        raise UserError(f"{name}: `{encoding}` is not an encoding") from None
