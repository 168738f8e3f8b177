"""A row's cells by their roles, as text or as lists."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from mcts_core.config import Source
from mcts_core.errors import UserError
from mcts_core.problems import python_code
from mcts_core.problems.files import Row, column_key
from mcts_core.problems.schemas import recognise

_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\"""")


class Cells:
    """It notes which columns are read, so that a user can be told which were not."""

    def __init__(self, row: Row, source: Source, only_prompt: bool = False) -> None:
        self.row, self.values = row, row.values | (nested := _fields_of(row.values)) | _fields_of(nested)
        self.layout = recognise(frozenset(self.values), tuple(source.columns.items()), only_prompt)
        self.used: dict[str, str] = {}

    def column(self, name: str, role: str) -> Any:
        if name in self.values:
            self.used.setdefault(name, role)
        return self.values.get(name)

    def raw(self, role: str) -> Any:
        return self.column(self.layout.columns[role], role) if role in self.layout.columns else None

    def original(self, role: str) -> Any:
        """As the file has it, with numbers as numbers."""
        name = self.layout.columns.get(role)
        return next((value for key, value in self.row.original.items() if column_key(key) == name), None)

    def text(self, role: str) -> str:
        if role not in self.layout.columns:
            return ""
        value = self.raw(role)
        if value is None or isinstance(value, str):
            return value.strip() if value else ""
        if role == "question" and isinstance(value, list) and isinstance(self.raw("answer"), list):
            raise UserError("the file holds a list for each column; save one object for each problem")
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = (", " if role == "answer" else "\n").join(value)
        if isinstance(value, list | dict):
            if role in ("question", "answer"):
                raise UserError(f"the {role} must be text or a number, not a nested {type(value).__name__}")
            return ""
        return str(value).strip()


def _fields_of(values: dict[str, Any]) -> dict[str, Any]:
    """The fields of those that are objects, under dotted names."""
    return {f"{key}.{sub}": v for key, item in values.items() if isinstance(item, dict) for sub, v in item.items()}


def texts(values: list[Any]) -> list[str]:
    if any(isinstance(value, list | dict) for value in values):
        raise UserError("options and tests must be text")
    found = ["" if value is None else str(value).strip() for value in values]
    while found and not found[-1]:
        found.pop()
    return found


def literal(cell: str) -> Any:
    """A list or a mapping in one cell of a table: JSON, a Python literal, or an array as NumPy prints it."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell, parse_float=str, parse_int=str)
    if re.fullmatch(r"\[[\s\0]*\]", _QUOTED.sub("\0", cell.strip())):
        cell = f"[{', '.join(_QUOTED.findall(cell))}]"
    elif re.fullmatch(r"\[[-\d.e\s]*\]", cell.strip()):
        return cell.strip("[] \n").split()
    with suppress(ValueError, TypeError, RecursionError, IndexError):
        if (tree := python_code.parse(cell.strip())) and isinstance(tree.body[0], ast.Expr):
            return ast.literal_eval(tree.body[0].value)
    raise UserError(f"cannot read `{cell[:60]}` as a list; write it as JSON")
