"""A row as every format yields it, and the limits that all formats share."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

from mcts_core.errors import UserError

MAX_ROW_CHARS = 1_000_000
MAX_NESTING = 32
# Code sets hold megabytes of tests and solutions in these columns, which do not count. JSON rows have a second limit.
BULKY = re.compile("input_?output|solutions|_tests\\b|test_?cases|reward_?model|generations", re.IGNORECASE)
MAX_BULKY_ROW_CHARS = 500_000_000
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"


@functools.lru_cache(4096)
def column_key(name: str) -> str:
    """`Answer Key`, `answer_key` and `answerKey` are one column."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).strip(":*\"'").casefold()


@dataclass(frozen=True, slots=True)
class Row:
    """`place` names the file and the line or row. Values are strings, booleans, None, lists and mappings."""

    place: str
    values: dict[str, Any]
    original: dict[str, Any] = field(default_factory=dict)
    """The row as the file has it, with its own names and types."""
    decimal_comma: bool = False
    """Saved in a way that suggests a locale in which a comma may be the decimal mark."""
    columnar: dict[str, Any] | None = None
    """From Parquet or the hub: the row as `datasets` gives it, with numbers where `original` has classes' names."""

    @property
    def is_columnar(self) -> bool:
        return self.columnar is not None

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.place}: {cause}")


@functools.lru_cache(4096)
def _is_bulky(name: object) -> bool:
    return bool(BULKY.search(str(name)))


def _size(value: Any, depth: int = 0) -> int:
    value = list(value.values()) if isinstance(value, dict) else value
    parts = value if isinstance(value, list | tuple) else ()
    inner = sum(_size(part, depth + 1) for part in parts) if depth < MAX_NESTING else 0
    return inner + (len(value) if isinstance(value, str) else 1)


class _Cleaner:
    """Not a closure: one that calls itself is a cycle, and every row would leave one to the collector."""

    def __init__(self, place: str) -> None:
        self.place, self.size = place, 0

    def row(self, values: dict[str, Any]) -> Any:
        self.size = -sum(_size(value) for name, value in values.items() if _is_bulky(name))
        return self.clean(values, 0)

    def clean(self, value: Any, depth: int) -> Any:
        self.size += len(value) if isinstance(value, str) else 1
        if self.size > MAX_ROW_CHARS or depth > MAX_NESTING:
            raise UserError(f"{self.place}: {TOO_LARGE if self.size > MAX_ROW_CHARS else TOO_DEEP}")
        if isinstance(value, str):
            if not value.isascii() and re.search("[\ud800-\udfff]", value):
                raise UserError(f"{self.place}: the text holds half of a surrogate pair, which is not a character")
            return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
        if isinstance(value, dict):
            cleaned = {column_key(str(key)): self.clean(item, depth + 1) for key, item in value.items()}
            if len(cleaned) < len(value):
                raise UserError(f"{self.place}: two fields have the same name, letter case and spacing aside")
            return cleaned
        if isinstance(value, list | tuple):
            return [self.clean(item, depth + 1) for item in value]
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if value is None or isinstance(value, bool):
            return value
        return None if value != value else str(value)


def make_row(place: str, values: Any, decimal_comma: bool = False) -> Row:
    """Check a row against the limits, and give its columns their keys and its numbers their text."""
    if not isinstance(values, dict):
        raise UserError(f"{place}: a row must be an object with named fields")
    return Row(place, _Cleaner(place).row(values), values, decimal_comma)
