"""A question, which anything may see, and a problem, which adds the labels."""

import hashlib
import string
import unicodedata
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from mcts_core.config.data import Kind

MAX_CHOICES = 10
LETTERS = string.ascii_uppercase[:MAX_CHOICES]


class SkippedRow(Exception):
    """A row that is sound but cannot be a problem. The message says why; such rows are counted and reported."""


@dataclass(frozen=True, slots=True)
class Question:
    """All that a model under evaluation may know."""

    key: str
    kind: Kind
    text: str
    choices: tuple[str, ...] = ()


class _KeyMemo:
    """Room for a problem's key that is no field, and so is never stored, compared or copied to a changed problem."""

    __slots__ = ("_key",)
    _key: str


@dataclass(frozen=True, slots=True)
class Problem(_KeyMemo):
    """`answer` is a letter for multiple choice. Problems of one `group` stay on one side of a split."""

    id: str = ""
    kind: Kind = "math"
    question: str = ""
    answer: str = ""
    choices: tuple[str, ...] = ()
    solution: str = ""
    tests: tuple[str, ...] = ()
    setup: str = ""
    group: str = ""
    subject: str = ""
    level: str = ""
    origin: str = ""
    provenance: dict[str, str] = field(default_factory=dict)
    copy: int = 0
    columns: Annotated[dict[str, Any], Field(exclude_if=lambda columns: not columns)] = field(default_factory=dict)
    """The row that it came from, with its own names and types. It is kept only for a user's grader."""

    def __post_init__(self) -> None:
        if not isinstance(self.answer, str):  # a caller's `answer=43`
            object.__setattr__(self, "answer", str(self.answer))

    @property
    def key(self) -> str:
        """Identifies the question by its content, whatever its id, spacing, letter case or order of options."""
        if not hasattr(self, "_key"):
            text = "\x1f".join([normalise(self.question), *sorted(map(normalise, self.choices))])
            digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
            object.__setattr__(self, "_key", f"{digest}-{self.copy}" if self.copy else digest)
        return self._key

    def identified(self) -> "Problem":
        """The same problem, with its key for an id if it has none."""
        if self.id:
            return self
        named = replace(self, id=self.key)
        object.__setattr__(named, "_key", named.id)
        return named

    def without_labels(self) -> Question:
        return Question(self.key, self.kind, self.question, self.choices)


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
