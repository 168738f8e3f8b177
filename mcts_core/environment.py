"""Tools as search sees them. An episode is one attempt at a problem, with a state of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from mcts_core.config.environment import Branching, EnvironmentConfig

Failure = Literal["malformed", "unknown_tool", "exception", "timeout", "crash", "oversized"]
Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Call:
    """What the model asked for, and what it was told."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    result: str = ""
    failure: Failure | None = None


@dataclass(frozen=True, slots=True)
class Kit:
    """What an environment offers for one row."""

    schemas: list[Message]
    branching: Branching
    reward_name: str | None = None
    """If the environment scores its episodes."""
    graded_by_us: bool = False
    """Whether one of our own graders reads the last turn."""


@dataclass(frozen=True, slots=True)
class Ended:
    """A finished episode, as a grader sees it."""

    messages: list[Message]
    reward_name: str | None = None
    reward: float | None = None
    view: str | None = None
    """The environment's attributes, pickled, for a reward function that takes `environments`."""


class Episode(Protocol):
    async def reset(self, row: Mapping[str, Any], seed: int) -> str:
        """Begin anew. Returns what to add to the question."""

    async def call(self, name: str, arguments: Mapping[str, Any], place: int = 0) -> Call:
        """A tool's failure is a result like any other. `place` counts the calls before it, and seeds its chance."""

    async def copy(self) -> str: ...

    async def restore(self, copy: str) -> None: ...

    async def end(self) -> tuple[float | None, str | None]:
        """Its reward, and its view."""

    def close(self) -> None: ...


class Environment(Protocol):
    config: EnvironmentConfig

    async def kit(self, row: Mapping[str, Any]) -> Kit: ...

    async def open(self) -> Episode:
        """Waits while `config.episodes` are open."""
