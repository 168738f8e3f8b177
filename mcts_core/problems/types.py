"""A question, which anything may see, and a problem, which adds the labels."""

import hashlib
import string
import unicodedata
from dataclasses import dataclass, field

from mcts_core.config.data import Kind

MAX_CHOICES = 10
LETTERS = string.ascii_uppercase[:MAX_CHOICES]


@dataclass(frozen=True, slots=True)
class Question:
    """All that a model under evaluation may know."""

    key: str
    kind: Kind
    text: str
    choices: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Problem:
    """`answer` is a letter for multiple choice. Problems of one `group` stay on one side of a split."""

    id: str
    kind: Kind
    question: str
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

    @property
    def key(self) -> str:
        """Identifies the question by its content, whatever its id, spacing, letter case or order of options."""
        text = "\x1f".join([normalise(self.question), *sorted(map(normalise, self.choices))])
        digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        return f"{digest}-{self.copy}" if self.copy else digest

    def without_labels(self) -> Question:
        return Question(self.key, self.kind, self.question, self.choices)


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
