"""Tools as search sees them. An episode is one attempt at a problem, with a state of its own."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field

from mcts_core.config.environment import Branching, EnvironmentConfig

Failure = Literal[
    "malformed", "unknown_tool", "bad_arguments", "exception", "timeout", "crash", "outage", "withheld", "oversized"
]
Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Call:
    """What the model asked for, and what it was told."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    result: str = ""
    failure: Failure | None = None
    returned: Annotated[str | None, Field(exclude=True)] = field(default=None, compare=False)
    """For a reward function: what the tool returned, pickled, if that is not `result`. It is not stored."""


@dataclass(frozen=True, slots=True)
class Toolset:
    """What an environment offers for one row."""

    schemas: list[Message]
    branching: Branching | None = None
    """As the class or the config declares it. None stands for `replay`, where a trial finds that safe."""
    reward_name: str | None = None
    """If the environment scores its episodes."""
    graded_by_us: bool = False
    """Whether one of our own graders reads the last turn."""
    scores_cut_off: bool = False
    """Whether an episode that meets a limit is scored too."""
    repeats: bool = True
    """Whether two episodes of one row and seed have the same task. Only then can one tree hold both."""


@dataclass(frozen=True, slots=True)
class Ended:
    """A finished episode, as a grader sees it."""

    messages: list[Message]
    reward_name: str | None = None
    reward: bool | float | None = None
    view: str | None = None
    """The environment's attributes, pickled, for a reward function that takes `environments`."""
    opening: str = ""
    """What the environment added to the question."""
    transcript: str = ""
    """All turns and results as one text, for a function for verl."""
    results: list[str | None] = field(default_factory=list)
    """The `returned` of each result among the messages."""
    parts: dict[str, float] = field(default_factory=dict)
    """The parts of `reward`, by name."""


def result_text(result: object, write: Callable[[Any], str] = str) -> str:
    """A tool's result as the model reads it. Raises `ValueError` for one that holds an image."""
    if isinstance(result, str):
        return result
    parts = result if isinstance(result, list) and all(isinstance(part, dict) for part in result) else []
    if any(part.get("type") in ("image", "image_url") for part in parts):
        raise ValueError("a tool's result holds an image")
    if parts and all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    return write(result)


class Episode(Protocol):
    async def reset(self, row: Mapping[str, Any], seed: int) -> str:
        """Begin anew. Returns what to add to the question."""

    async def call(self, name: str, arguments: Mapping[str, Any], place: int = 0) -> Call:
        """A tool's failure is a result like any other. `place` counts the calls before it, and seeds its chance."""

    async def copy(self) -> str: ...

    async def restore(self, copy: str) -> None: ...

    async def end(self) -> tuple[bool | float | None, str | None]:
        """Its reward, and its view."""

    def close(self) -> Awaitable[None]:
        """Begin its teardown, which may be waited for. Its folder stays, for a copy or a reward that reads it."""

    async def erase(self) -> None:
        """Close it, and remove its folder."""


class Environment(Protocol):
    config: EnvironmentConfig

    async def toolset(self, row: Mapping[str, Any], tried: bool = True) -> Toolset:
        """With `tried`, it has the findings of a trial, which is made first if there has been none."""

    async def open(self) -> Episode:
        """Waits while as many are open as may be."""
