"""An agent as search sees it: a program of the user's that asks the model for turns, and then returns."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from mcts_core.environment import Environment
from mcts_core.text.chat import Reply
from mcts_core.text.requests import Request

AGENT = "agent"  # the name of its reward, among several


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one run of an agent ended."""

    reward: bool | float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    """The parts of that reward, by name."""
    text: str | None = None
    """The final text for the run's grader, if it returned that and no reward."""
    failure: Literal["crash", "timeout", "withheld", "silent", "diverged"] | None = None
    detail: str = ""
    """What is known of the failure, such as the agent's traceback."""


class Ask(Protocol):
    """A request that waits for its reply."""

    request: Request

    def reply(self, reply: Reply) -> None: ...

    def refuse(self, cause: str) -> None: ...


class AgentRun(Protocol):
    """One run of an agent, in a process of its own."""

    async def next(self, wanted: Request | None = None) -> Ask | Outcome:
        """Its oldest request that has no reply, or how it has ended.

        With `wanted`, only a request that equals that is taken, and the run has diverged if none comes.
        """

    def secret_in(self, text: str) -> str | None:
        """The name of a secret variable of the agent's process, if the text holds its value."""

    def close(self) -> Awaitable[None]:
        """Begin to end its process. Its folder stays, for a reward that reads it."""

    async def erase(self) -> None:
        """Close it, and remove its folder."""


class Agent(Environment, Protocol):
    async def start(self, row: Mapping[str, Any], seed: int) -> AgentRun:
        """Run the agent on a row. Waits while as many are running as may be."""

    def report(self, outcome: Outcome) -> None:
        """Tell the user of a failure."""
