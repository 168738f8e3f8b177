"""What the tool loop and agents have in common: each rollout has a process, and a branch needs a new one."""

from typing import Any, Self

from mcts_core.engine import together
from mcts_core.environment import Environment, Toolset
from mcts_core.problems.types import Problem
from mcts_core.search.episodes.base import Episodes, Rollout, Steps
from mcts_core.seeds import derive_seed
from mcts_core.text.prompts import Prompter

DIVERGED = "the environment did not repeat itself"


class ProgramEpisodes(Episodes):
    """Episodes in which a program answers the model. The problem's row goes to that program alone."""

    def __init__(
        self, environment: Environment, prompter: Prompter, problem: Problem, toolset: Toolset, seed: int
    ) -> None:
        super().__init__(prompter, problem.without_labels())
        self.environment = environment
        self.config = environment.config
        self.problem = problem
        self.toolset = toolset
        self.seed = seed
        self.repeats = toolset.repeats
        self.gives_rewards = bool(toolset.reward_name)
        self.spare = Rollout()
        """Holds the process that showed how an episode begins, until the first rollout takes it over."""
        self.opened: list[Any] = []
        """Every process so far."""

    async def begin(self) -> Self:
        """Find out how an episode begins."""
        return self

    @property
    def tool_use(self) -> dict[str, int]:
        return dict(sorted(self.counts.items()))

    def can_branch_after(self, steps: Steps) -> bool:
        return self.toolset.branching != "never" or not any(step.observed for step in steps)

    def take_spare(self, rollout: Rollout) -> bool:
        """Hand the rollout the process that is still at the start, if there is one."""
        rollout.process, self.spare.process = self.spare.process, None
        return rollout.process is not None

    async def apart(self, number: int) -> Episodes:
        if self.repeats or not number:
            return self
        seed = derive_seed(self.seed, number)
        other = type(self)(self.environment, self.prompter, self.problem, self.toolset, seed)
        other.counts = self.counts
        other.opened = self.opened
        return await other.begin()

    def give_way(self) -> None:
        self.spare.leave()

    async def erase(self) -> None:
        await together(process.erase() for process in self.opened)
