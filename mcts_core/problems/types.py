"""A question, which anything may see, and a problem, which adds the labels."""

import hashlib
import json
import string
import unicodedata
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from mcts_core.config.data import Kind

MAX_CHOICES = 10
LETTERS = string.ascii_uppercase[:MAX_CHOICES]
ALL_THAT_APPLY = 'Think step by step, and end with "The answer is" and the letters of all the right options.'
Turn = tuple[str, str]  # a role, and what it says
COPY_MARK = "/"
_STORED_IF_ANY = Field(exclude_if=lambda value: not value)


class SkippedRow(Exception):
    """A row that is sound but cannot be a problem. The message says why; such rows are counted and reported."""


@dataclass(frozen=True, slots=True)
class Question:
    """All that a model under evaluation may know."""

    key: str
    kind: Kind
    text: str
    choices: tuple[str, ...] = ()
    earlier: tuple[Turn, ...] = ()
    instruction: str | None = None
    tools: str = ""
    """The schemas of the tools that it may call, as JSON."""

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return list(json.loads(self.tools)) if self.tools else []


class _KeyMemo:
    """Room for a problem's key that is no field, and so is never stored, compared or copied to a changed problem."""

    __slots__ = ("_key",)
    _key: str


@dataclass(frozen=True, slots=True)
class Problem(_KeyMemo):
    """`answer` is the right letters for multiple choice. Problems of one `group` stay on one side of a split."""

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
    columns: Annotated[dict[str, Any], _STORED_IF_ANY] = field(default_factory=dict)
    """The row that it came from, with its own names and types. It is kept only for a user's grader."""
    earlier: Annotated[tuple[Turn, ...], _STORED_IF_ANY] = ()
    """The conversation before the question: a system message, and earlier turns."""
    aliases: Annotated[tuple[str, ...], _STORED_IF_ANY] = ()
    """Other wordings of a text answer, which are right too."""
    instruction: Annotated[str | None, Field(exclude_if=lambda text: text is None)] = None
    """What follows the question, in place of the sentence for its kind, unless `prompt.instruction` is set."""
    tools: Annotated[str, _STORED_IF_ANY] = ""
    """The schemas of the row's own tools, as JSON. A tool of the environment needs only its name."""
    worked: Annotated[list[dict[str, Any]], _STORED_IF_ANY] = field(default_factory=list)
    """A solution that calls tools: the messages that follow the question. For an agent, the replies alone."""
    situation: Annotated[str, _STORED_IF_ANY] = ""
    """Tells apart problems that ask the same, and differ in what an environment is given.

    Copies of one task share all of it but a number after `COPY_MARK`.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.answer, str):  # a caller's `answer=43`
            object.__setattr__(self, "answer", str(self.answer))

    @property
    def key(self) -> str:
        """Identifies the question by its content, whatever its id, spacing, letter case or order of options."""
        if not hasattr(self, "_key"):
            text = "\x1f".join([normalise(self.question), *sorted(map(normalise, self.choices))])
            text += "".join(f"\x1e{role}\x1f{normalise(said)}" for role, said in self.earlier)
            text += "".join(f"\x1d{more}" for more in (self.tools, self.situation) if more)
            digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
            object.__setattr__(self, "_key", f"{digest}-{self.copy}" if self.copy else digest)
        return self._key

    @property
    def task_key(self) -> str:
        """The key that it shares with every copy of its task."""
        situation, is_copy, _ = self.situation.partition(COPY_MARK)
        return replace(self, situation=situation).key if is_copy else self.key

    @property
    def row(self) -> dict[str, Any]:
        """What a user's agent is given: the row that it came from, or else its question and its answer."""
        return self.columns or {"question": self.question, "answer": self.answer}

    def identified(self) -> "Problem":
        """The same problem, with its key for an id if it has none."""
        if self.id:
            return self
        named = replace(self, id=self.key)
        object.__setattr__(named, "_key", named.id)
        return named

    def uninstructed(self) -> "Problem":
        """For a user's grader: our instructions ask for the form of answer that our own graders read."""
        return replace(self, instruction="")

    def without_labels(self) -> Question:
        return Question(self.key, self.kind, self.question, self.choices, self.earlier, self.instruction, self.tools)

    @property
    def shown_answer(self) -> str:
        """As a response would state it."""
        return ", ".join(f"({letter})" for letter in self.answer) if self.kind == "choice" else self.answer


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
