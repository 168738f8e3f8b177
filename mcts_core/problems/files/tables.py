"""CSV, TSV, xlsx and Parquet."""

import csv
import datetime
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from itertools import chain, islice
from statistics import median_low
from typing import IO, Any

from mcts_core.errors import UserError
from mcts_core.problems.files.rows import MAX_ROW_CHARS, TOO_LARGE, Row, column_key, make_row

HEADER_SEARCH_ROWS = 30
MAX_WORKBOOK_BYTES = 1 << 30
_ALSO_DATA = set("abcdefghij")  # these name options in a header, but are answers anywhere else
_EXCEL_TEXT = re.compile(r'="([^"]*)"')  # how exports keep a spreadsheet from turning 007 into 7


def _find_header(rows: Sequence[Sequence[Any]], known: Collection[str]) -> tuple[int, int]:
    """How many columns the likeliest header has that we know, and its index. A title may stand above it."""
    found = [{column_key(cell) for cell in row if isinstance(cell, str)} & {*known} for row in rows]
    counts = [len(names) if names - _ALSO_DATA else 0 for names in found]
    best = max(counts, default=0)
    return best, counts.index(best) if best else 0


def _find_headers(
    file: str, tables: Mapping[str, Sequence[Sequence[Any]]], known: Collection[str], any_header: bool
) -> dict[str, tuple[int, int]]:
    """`_find_header` for each table. With `any_header`, if none has a known column, each one's first row counts."""
    found = {name: _find_header(rows, known) for name, rows in tables.items()}
    if not any_header or any(count for count, _ in found.values()):
        return found
    widths = {name: list(map(_width, rows)) for name, rows in tables.items()}
    found = {name: next(((width, i) for i, width in enumerate(each) if width), (0, 0)) for name, each in widths.items()}
    usual = max((median_low(filter(None, each)) for each in widths.values() if any(each)), default=0)
    if usual > max((width for width, _ in found.values()), default=0):
        raise UserError(f"{file}: the first line has fewer columns than the rest; remove whatever is above the header")
    return found


def _width(row: Sequence[Any]) -> int:
    """Up to its last cell that is filled."""
    return max((place for place, cell in enumerate(row, 1) if cell not in (None, "")), default=0)


def _no_header(name: str, rows: Sequence[Sequence[Any]]) -> UserError:
    widest = max(([str(cell)[:40] for cell in row if cell] for row in rows), key=len, default=[])
    if not widest:
        return UserError(f"{name} is empty")
    return UserError(
        f"{name}: no header names a question column; it begins with {widest[:12]}. "
        "Add a header, or map the columns, as in columns={question: NAME, answer: NAME}"
    )


def _under_header(header: Sequence[Any], rows: Iterable[tuple[str, Sequence[Any]]], comma: bool) -> Iterator[Row]:
    names = [column_key(str(cell or "")) for cell in header]
    while not names[-1]:
        names.pop()
    for place, cells in rows:
        if not any(str(cell).strip("\x1a \t\n\xa0") for cell in cells if cell is not None):
            continue
        if repeated := {name for name in names if name and names.count(name) > 1}:
            raise UserError(f"{place}: the header has the column `{min(repeated)}` twice")
        if len(cells) >= len(names) and all(
            column_key(str(c or "")[:99]) == n for c, n in zip(cells, names, strict=False)
        ):
            continue  # the header again, where two exports were joined
        if any(str(cell).strip() for cell in cells[len(names) :] if cell is not None):
            raise UserError(f"{place}: more cells than the header's {len(names)}; quote text that holds the separator")
        padded = [*cells, *[None] * len(names)]
        titled = zip(names, header, padded, strict=False)
        yield make_row(place, {str(title).strip(): cell for name, title, cell in titled if name}, comma)


def delimited_rows(text: IO[str], name: str, known: Collection[str], any_header: bool) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARS)

    def lines() -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARS:
                raise UserError(f"{name}, line {number}: {TOO_LARGE}")
            yield line

    remaining = lines()
    head = list(islice(remaining, HEADER_SEARCH_ROWS))
    split = {
        mark: [next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for line in head] for mark in "\t,;|"
    }
    found = _find_headers(name, split, known, any_header)
    mark = max(found, key=lambda mark: (found[mark][0], len(split[mark][found[mark][1]]) if head else 0))
    recognised, index = found[mark]
    if not recognised:
        raise _no_header(name, split[mark])

    def records() -> Iterator[tuple[str, list[str]]]:
        # Plain TSV has no quoting, so there a cell may well begin with a quote that closes before the cell ends.
        plain = mark == "\t" and any(re.search(r'(?:^|\t)"[^"\t]*"[^"\t\n]', line) for line in head)
        quoting: Any = csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
        body = chain(head[index + 1 :], remaining)
        reader = csv.reader(body, delimiter=mark, quoting=quoting, strict=True, skipinitialspace=True)
        while True:
            place = f"{name}, line {index + reader.line_num + 2}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cause = TOO_LARGE if "limit" in str(error) else "a quotation mark is not closed or not doubled"
                raise UserError(f"{place}: {cause}") from None
            if cells == ["```"]:  # the end of a table that was pasted from a chat
                continue
            yield (
                place,
                [
                    match[1] if match else cell
                    for cell, match in zip(cells, map(_EXCEL_TEXT.fullmatch, cells), strict=True)
                ],
            )

    yield from _under_header(split[mark][index], records(), comma=mark == ";")


def workbook_rows(
    stream: IO[bytes], name: str, known: Collection[str], sheet: str | None, any_header: bool
) -> Iterator[Row]:
    import openpyxl

    with zipfile.ZipFile(stream) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise UserError(f"{name} is a zip archive but not an xlsx workbook; unpack it, or save it as xlsx")
        if sum(entry.file_size for entry in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise UserError(f"{name} unpacks to over the limit of 1 GB; save it as CSV or Parquet")
    try:
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        if sheet is not None and sheet not in workbook.sheetnames:
            raise UserError(f"{name} has no sheet `{sheet}`; it has {workbook.sheetnames}")
        heads = {}
        for page in [workbook[sheet]] if sheet else workbook.worksheets:
            page.reset_dimensions()  # some programs write a wrong size, which would drop rows
            heads[page.title] = list(page.iter_rows(max_row=HEADER_SEARCH_ROWS, values_only=True))
        found = _find_headers(name, heads, known, any_header)
        most = max((count for count, _ in found.values()), default=0)
        titles = [title for title, (count, _) in found.items() if count >= max(1, min(2, most))]
        if not titles:
            raise _no_header(name, [row for rows in heads.values() for row in rows])
        if len(titles) > 1:
            raise UserError(f"{name} has rows on several sheets, {titles}; name one as the source's `subset`")
        title, index = titles[0], found[titles[0]][1]
        used = [isinstance(cell, str) and (any_header or column_key(cell) in known) for cell in heads[title][index]]

        def records() -> Iterator[tuple[str, list[Any]]]:
            for number, cells in enumerate(workbook[title].iter_rows(min_row=index + 2), index + 2):
                place = f"{name}, sheet {title}, row {number}"
                yield (
                    place,
                    [
                        _as_shown(cell, place) if wanted else cell.value
                        for cell, wanted in zip(cells, used, strict=False)
                    ],
                )

        yield from _under_header(heads[title][index], records(), comma=False)
    except (KeyError, ValueError, TypeError, SyntaxError) as error:
        raise UserError(f"{name} is a damaged workbook: {error}") from None


def _as_shown(cell: Any, place: str) -> Any:
    """A number as its cell displays it, where the format adds zeros or a percent sign. Digits are never lost."""
    value = cell.value
    if cell.data_type == "e" or isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        raise UserError(
            f"{place}: the spreadsheet made `{value}` of what was typed; format the cell as text and retype it"
        )
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    pattern = cell.number_format or ""
    if "?/" in pattern:
        from fractions import Fraction

        fraction = Fraction(value).limit_denominator(999)
        if abs(fraction - value) < 1e-12:
            return str(fraction)
    number, percent = Decimal(f"{value:.15g}" if isinstance(value, float) else value), pattern.endswith("%")
    whole, _, decimals = f"{abs(number * 100 if percent else number).normalize():f}".partition(".")
    if zeros := re.fullmatch(r"(?:#,##)?(0+)(?:\.(0+))?%?", pattern):
        whole, decimals = whole.zfill(len(zeros[1])), decimals.ljust(len(zeros[2] or ""), "0")
    sign, unit = "-" if number < 0 else "", "%" if percent else ""
    return sign + whole + (decimals and "." + decimals) + unit


def parquet_rows(stream: IO[bytes], name: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream)
        batches, labels = file.iter_batches(256), _class_labels(file.schema_arrow.metadata or {})
        for number, values in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            if any(value is not None for value in values.values()):
                yield columnar_row(f"{name}, row {number}", values, labels)
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} is a damaged Parquet file: {error}") from None


def _class_labels(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """The names that Hugging Face's writer gives the values of a column, such as A to D for MMLU's answers."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
        return {name: kind["names"] for name, kind in features if isinstance(kind, dict) and "names" in kind}
    return {}


def columnar_row(place: str, values: dict[str, Any], labels: dict[str, list[str]]) -> Row:
    """With the names of its classes. Names that are numbers say no more than the index does."""
    known = {name: names for name, names in labels.items() if values.get(name) in range(len(names))}
    named = {name: str(names[values[name]]) for name, names in known.items()}
    row = make_row(place, values | {name: label for name, label in named.items() if not label.isdigit()})
    return replace(row, columnar=values)
