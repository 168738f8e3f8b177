"""The turns in which a problem's episodes have called tools, kept so that any of their states can be reached again."""

from dataclasses import dataclass, field

from mcts_core.engine import Tokens
from mcts_core.environment import Call, Message


@dataclass(eq=False)
class Exchange:
    """A turn that called tools, with their results. Exchanges form a tree, whose root stands for the start."""

    before: "Exchange | None" = None
    """The exchange that it follows. The root has none."""
    written: int = 0
    """How many of its tokens are the model's."""
    message: Message = field(default_factory=dict)
    """The model's turn."""
    tokens: Tokens = field(default_factory=list)
    """The tokens of the turn, and then those of the results."""
    calls: list[Call] = field(default_factory=list)
    """The turn's calls, each with its result."""
    is_cut: bool = False
    """Whether its results did not fit into the response."""
    copy: str | None = None
    """What restores the environment to its state after this exchange, if a copy was made."""
    following: list["Exchange"] = field(default_factory=list)
    """The exchanges that have come directly after it, in any episode."""

    def __post_init__(self) -> None:
        self.turns: int = self.before.turns + 1 if self.before else 0
        self.earlier_calls: int = self.before.earlier_calls + len(self.before.calls) if self.before else 0

    def path(self) -> list["Exchange"]:
        """The exchanges from the root to this one, both included."""
        path = [self]
        while before := path[-1].before:
            path.append(before)
        return path[::-1]

    def next_in(self, response: Tokens, start: int = 0) -> "Exchange | None":
        """The exchange after this one that the response has at `start`."""
        return next(
            (each for each in self.following if response[start : start + len(each.tokens)] == each.tokens), None
        )

    def last_in(self, response: Tokens) -> tuple["Exchange", Tokens]:
        """The last exchange that a response to this one holds, and the response's tokens since then."""
        last = self
        start = 0
        while known := last.next_in(response, start):
            last = known
            start += len(known.tokens)
        return last, response[start:]
