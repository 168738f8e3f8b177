"""The one place that chooses the kind of episode."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mcts_core.environment import Environment
from mcts_core.problems.types import Problem
from mcts_core.search.episodes.agent import AgentEpisodes
from mcts_core.search.episodes.base import Episodes
from mcts_core.search.episodes.tool_loop import ToolEpisodes
from mcts_core.text.prompts import Prompter


@asynccontextmanager
async def open_episodes(
    environment: Environment | None, prompter: Prompter, problem: Problem, seed: int, tried: bool = True
) -> AsyncIterator[Episodes]:
    """A context with a problem's episodes. Leaving it erases them.

    Whoever needs no branches can pass `tried=False`, and so skip the environment's trial.
    """
    if environment is None:
        yield Episodes(prompter, problem.without_labels())
        return
    kind = AgentEpisodes if environment.config.agent else ToolEpisodes
    episodes = kind(environment, prompter, problem, await environment.toolset(problem.row, tried), seed)
    try:
        yield await episodes.begin()
    finally:
        await episodes.erase()
