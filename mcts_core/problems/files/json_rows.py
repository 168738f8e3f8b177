"""JSON Lines, a JSON array, or an object that wraps one, all as a stream. Numbers keep their spelling."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from mcts_core.errors import UserError
from mcts_core.problems.files.rows import BULKY, MAX_BULKY_ROW_CHARS, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, Row, make_row

_REMARK = r"(?://|#|```)[^\n]*"  # a comment or a Markdown fence, between rows
OPENING = re.compile(rf"(?:[\s\ufeff]|{_REMARK})*+" r"(?:\{\s*(?:[\"'}]|$)|\[\s*(?:[\[{\]\"]|$))")
_WRAPPER = re.compile(
    r'\s*\{(?:\s*"[^"]*"\s*:\s*(?:"[^"]*"|[\w.]+)\s*,){0,20}'
    r'\s*"(?:data|rows|records|items|examples|problems|questions|train)"\s*:\s*\[(?=\s*\{)',
    re.IGNORECASE,
)
_GAP = re.compile(rf"(?:[\s,\ufeff\x1a]+|{_REMARK})*+")


class _Decimal(float):
    """A number that remembers how it was written, so that 3.10 does not become 3.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _integer(text: str) -> int | str:
    return int(text) if len(text) < 100 else text


class _RepeatedFieldError(Exception):
    pass


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise _RepeatedFieldError
    return fields


_DECODER = json.JSONDecoder(
    parse_float=_Decimal, parse_int=_integer, parse_constant=lambda _: None, object_pairs_hook=_unique
)


def read(text: IO[str], name: str) -> Iterator[Row]:
    # The buffer holds more than the largest usual row, so one that does not parse is broken, too large, or bulky.
    buffer, place, line = text.read(4 * MAX_ROW_CHARS), 0, 1
    wrapper = _WRAPPER.match(buffer)
    in_array, count = bool(wrapper), 0

    def move(to: int) -> None:
        nonlocal place, line
        line += buffer.count("\n", place, to)
        place = to

    move(wrapper.end() if wrapper else 0)
    while True:
        if len(buffer) - place < 2 * MAX_ROW_CHARS and (more := text.read(4 * MAX_ROW_CHARS)):
            buffer, place = buffer[place:] + more, 0
        if (gap := _GAP.match(buffer, place)) and gap.end() > place:
            move(gap.end())
            continue
        if place == len(buffer):
            if in_array:
                raise UserError(f"{name} is cut short: its array is never closed")
            return
        if buffer[place] == "[]"[in_array]:
            in_array, place = not in_array, place + 1
            if wrapper:
                if re.search(r"\[\s*\{", buffer[place:]):
                    raise UserError(f"{name} holds several lists of rows; save one list a file")
                return
            continue
        where = f"{name}, line {line}" + (f" (row {count + 1})" if in_array else "")
        try:
            values, end = _DECODER.raw_decode(buffer, place)
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or error.pos - place > MAX_ROW_CHARS
            too_large = ran_out and len(buffer) - place > MAX_ROW_CHARS
            may_be_larger = len(buffer) - place < MAX_BULKY_ROW_CHARS and BULKY.search(
                buffer, place, place + MAX_ROW_CHARS
            )
            if too_large and may_be_larger and (more := text.read(len(buffer))):
                buffer, place = buffer[place:] + more, 0
                continue
            raise UserError(f"{where}: {TOO_LARGE if too_large else 'not valid JSON: ' + error.msg}") from None
        except RecursionError:
            raise UserError(f"{where}: {TOO_DEEP}") from None
        except _RepeatedFieldError:
            raise UserError(f"{where}: a field is given twice") from None
        yield make_row(where, values)
        count += 1
        move(end)
