"""Settings for what a model acts through: tools, or an agent of the user's."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from mcts_core.config.effects import WITH_WARM_START, Changes, Free, Value, When
from mcts_core.config.section import NAMES_CODE, OneOrMany, Section, Url

PYTHON = "python"  # the built-in tool
Branching = Literal["replay", "copy", "never"]
_IN_USE = When("with tools or an agent", lambda config: config.in_any_task("environment.is_set"))
# They are in every prompt, whoever writes the answer.
_OFFERED = (Changes("search", "pairs", "evaluate"), Changes("warm_start", when=WITH_WARM_START))
Offers = Annotated[Value, *_OFFERED, NAMES_CODE]
Limits = Annotated[Value, Changes("search", "evaluate"), _IN_USE]
# An agent's episodes have more turns than those of the tool loop, and it may start a framework or ask other models.
AGENT_DEFAULTS = {"max_turns": 64, "seconds": 300.0}


class EnvironmentConfig(Section):
    tools: Offers[Annotated[list[str], OneOrMany]] = []
    """Functions that the model may call, each as `file.py:name`. `python` runs the model's code in the sandbox."""
    factory: Annotated[Offers[str | None], Changes("prepare", for_good=True)] = None
    """A class as TRL takes it, as `file.py:Name`. Its public methods are tools, `reset` gets the row, and `get_reward`
    scores an episode."""
    mcp: Annotated[list[Url | Annotated[list[str], Field(min_length=1)]], OneOrMany, *_OFFERED] = []
    """MCP servers whose tools the model may call. Each is a URL, or a command as a list, such as
    `[python, server.py]`."""
    agent: Annotated[Offers[str | None], Changes("prepare", for_good=True)] = None
    """A function `solve(row, base_url)`, as `file.py:solve`. It talks to the model through an OpenAI-compatible
    endpoint, and returns a reward, its parts as a dict, or a text for the grader."""
    branching: Limits[Branching | None] = None
    """How a branch gets the state of the turn that it starts from: `replay` the calls before it, or `copy` the
    environment. With `never`, every episode runs from the start. By default as the class says, or `replay` if a trial
    finds that it repeats itself."""
    max_turns: Limits[PositiveInt] = 8
    """The most turns of the model in one episode. An episode that needs more is cut off. With an agent, 64."""
    seconds: Limits[PositiveFloat] = 30
    """The time limit on one call. With an agent: on its work between two requests, and 300."""
    result_chars: Limits[PositiveInt] = 4000
    """The longest result. The model is told of a longer one, and shown its beginning."""
    episodes: Free[PositiveInt] = 256
    """The most episodes at once. Each has a process of its own, and fewer run if memory is short."""

    @property
    def has_tools(self) -> bool:
        """Whether our own loop calls tools for the model."""
        return bool(self.tools or self.factory or self.mcp)

    @property
    def is_set(self) -> bool:
        return self.has_tools or bool(self.agent)

    @property
    def reads_rows(self) -> bool:
        """Whether a user's code is handed each row, and makes the task from it."""
        return bool(self.factory or self.agent)

    @field_validator("mcp")
    @classmethod
    def _texts_are_urls(cls, servers: list[str | list[str]]) -> list[str | list[str]]:
        if any(isinstance(server, str) and not server.startswith(("http://", "https://")) for server in servers):
            raise ValueError("a server is a URL, or a command as a list of its own, as in [[python, server.py]]")
        return servers

    @model_validator(mode="after")
    def _agent_is_alone(self) -> Self:
        if self.agent and self.has_tools:
            raise ValueError("an agent brings its own tools; leave out environment.tools, .factory and .mcp")
        if (self.agent or self.mcp) and self.branching == "copy":
            raise ValueError("an agent or an MCP server cannot be copied; set environment.branching to replay or never")
        return self
