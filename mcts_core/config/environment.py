"""Settings for the tools that a model may call."""

from typing import Annotated, Literal

from pydantic import PositiveFloat, PositiveInt

from mcts_core.config.effects import WITH_WARM_START, Changes, Free, Value, When
from mcts_core.config.section import NAMES_CODE, OneOrMany, Section

PYTHON = "python"  # the built-in tool
Branching = Literal["replay", "copy", "never"]
_IN_USE = When("with `environment.tools` or `.factory`", lambda config: config.in_any_task("environment.is_set"))
# They are in every prompt, whoever writes the answer.
Offers = Annotated[
    Value, Changes("search", "pairs", "evaluate"), Changes("warm_start", when=WITH_WARM_START), NAMES_CODE
]
Limits = Annotated[Value, Changes("search", "evaluate"), _IN_USE]


class EnvironmentConfig(Section):
    tools: Offers[Annotated[list[str], OneOrMany]] = []
    """Functions that the model may call, each as `file.py:name`. `python` runs the model's code in the sandbox."""
    factory: Annotated[Offers[str | None], Changes("prepare", for_good=True)] = None
    """A class as TRL takes it, as `file.py:Name`. Its public methods are tools, `reset` gets the row, and `get_reward`
    scores an episode."""
    branching: Limits[Branching | None] = None
    """How a branch gets the state of the turn that it starts from: `replay` the calls before it, or `copy` the
    environment. With `never`, every episode runs from the start. By default as the class says, or `replay` if a trial
    finds that it repeats itself."""
    max_turns: Limits[PositiveInt] = 8
    """The most turns of the model in one episode. An episode whose last turn still calls a tool is cut off."""
    seconds: Limits[PositiveFloat] = 30
    """The time limit on one call."""
    result_chars: Limits[PositiveInt] = 4000
    """The longest result. The model is told of a longer one, and shown its beginning."""
    episodes: Free[PositiveInt] = 256
    """The most episodes at once. Each has a process of its own, and fewer run if memory is short."""

    @property
    def is_set(self) -> bool:
        return bool(self.tools or self.factory)
