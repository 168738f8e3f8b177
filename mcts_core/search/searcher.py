"""Searching one problem, with the strategy that the config names."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, replace
from typing import cast

from mcts_core.config.built_in import STRATEGIES
from mcts_core.config.plugin_settings import as_declared
from mcts_core.config.search import LeafSettings, StepSettings
from mcts_core.engine import Engine, together
from mcts_core.environment import Environment
from mcts_core.errors import UserError
from mcts_core.grading.grader import Grader
from mcts_core.plugins import loading
from mcts_core.problems.types import Problem
from mcts_core.search import unbranched
from mcts_core.search.episodes.base import Episodes
from mcts_core.search.episodes.opening import open_episodes
from mcts_core.search.expansion import Expander
from mcts_core.search.judges.judge import Judge, Labels
from mcts_core.search.leaves import back_up
from mcts_core.search.lookahead import Lookahead, can_look_ahead
from mcts_core.search.merging import Merger
from mcts_core.search.strategies.strategy import Strategy
from mcts_core.search.tree import Tree
from mcts_core.seeds import derive_seed
from mcts_core.text.prompts import BREAK, Prompter, with_choices

Grow = Callable[[Tree, Expander], Awaitable[None]]


def settings_for_strategy(config: StepSettings) -> StepSettings:
    """The search settings as the strategy that they name reads them."""
    found = loading.load(config.strategy, "search.strategy", STRATEGIES)
    return as_declared(config, found.settings, "search") if isinstance(found, Strategy) else config


def strategy_of(config: StepSettings) -> Grow:
    """The strategy that a config names, with its options."""
    found = loading.load(config.strategy, "search.strategy", STRATEGIES)
    strategy = found.grow if isinstance(found, Strategy) else found
    if not inspect.iscoroutinefunction(strategy):
        raise UserError(f"search.strategy {config.strategy} must be an `async def`, since it waits for the model")
    return loading.with_options(strategy, settings_for_strategy(config).options, "search.options", "tree, expander")


def _gave_nothing(tree: Tree) -> bool:
    """Whether no answer is right, and where rewards have no threshold, none is better than another."""
    return not tree.solved and len(set(tree.open_rewards)) < 2


@dataclass(frozen=True)
class Searcher:
    """Grows one tree for a problem. Run many of its searches at once, so that the engine sees large batches."""

    engine: Engine
    prompter: Prompter
    judge: Judge
    merger: Merger
    config: StepSettings
    environment: Environment | None = None

    @functools.cached_property
    def _strategy(self) -> Grow:
        return strategy_of(self.config)

    @functools.cached_property
    def _settings(self) -> StepSettings:
        return settings_for_strategy(self.config)

    @property
    def temperature(self) -> float | None:
        """That at which the strategy samples, if it reads `search.temperature`."""
        strategy = loading.load(self.config.strategy, "search.strategy", STRATEGIES)
        reads_it = not isinstance(strategy, Strategy) or "temperature" in strategy.settings.model_fields
        return self._settings.temperature if reads_it else None

    def episodes_of(self, problem: Problem, seed: int) -> AbstractAsyncContextManager[Episodes]:
        """A context with the problem's episodes. Training and evaluation both get them here, and so get the same."""
        return open_episodes(self.environment, self.prompter, problem, derive_seed(seed, problem.key, "environment"))

    async def for_training(self, problem: Problem, grader: Grader, seed: int) -> Tree:
        """Search with the answer in view. An unsolved problem gets a second search with a hint, if hints are on."""
        async with self.episodes_of(problem, seed) as episodes:
            labels = None
            if problem.kind != "open":
                grade = functools.partial(grader.grade_group, problem)
                knows_top = grader.knows_top_reward_of(episodes.gives_rewards)
                reference = self.prompter.reference(problem) if episodes.takes_solutions and not problem.worked else ""
                labels = Labels(problem.shown_answer, reference, grade, knows_top, episodes)
            tree = await self._search(episodes, labels, seed)
            lines = problem.solution.splitlines() if episodes.takes_solutions else []
            hint = "\n".join(lines[: int(len(lines) * self.config.hint)])
            if labels and hint and _gave_nothing(tree) and self.prompter.room(episodes.prompt(hint)) > 0:
                failed, tree = tree, await self._search(episodes, labels, derive_seed(seed, "hint"), hint)
                tree.sampled_tokens += failed.sampled_tokens
                tree.unhinted = failed
            tree.tool_use = episodes.tool_use
        tree.origin = problem.origin
        return tree

    async def blind(self, episodes: Episodes, seed: int) -> Tree:
        """Search with no answer, reference, hint or reward: values come from the judge alone."""
        return await self._search(episodes, None, seed)

    async def _search(self, episodes: Episodes, labels: Labels | None, seed: int, hint: str = "") -> Tree:
        """A finished tree, with values backed up from its answers."""
        if not episodes.repeats:
            tree = await self._whole_episodes(episodes, labels, seed, hint)
        else:
            tree, expander = self._begin(episodes, labels, seed, hint)
            if expander:
                await self._grow(tree, expander)
                if not tree.commits and self.config.inject_reference and not tree.solved:
                    await expander.add_reference(tree)
        if not (tree.commits or tree.root.ending):  # a strategy that only adds leaves
            back_up(tree)
        return tree

    async def _grow(self, tree: Tree, expander: Expander) -> None:
        """Run the strategy. It may look ahead, unless a try would run a user's program that then is not needed."""
        if self.environment or not can_look_ahead(self.engine):
            await self._strategy(tree, expander)
            return
        async with aclosing(Lookahead(self.engine)) as engine:
            expander.engine = cast(Engine, engine)
            await self._strategy(tree, expander)

    def _begin(self, episodes: Episodes, labels: Labels | None, seed: int, hint: str) -> tuple[Tree, Expander | None]:
        """An empty tree, and what grows it, unless the prompt leaves no room."""
        question, prompt = episodes.question, episodes.prompt(hint)
        shown = with_choices(question).replace(BREAK, "")
        tree = Tree(question.key, prompt, shown, labels.answer if labels else "", hint)
        if self.prompter.room(prompt) <= 0:  # an engine's limit can be a little lower than that of the frozen sets
            tree.root.ending = "length"
            return tree, None
        tools = (self.engine, self.prompter, self.judge, self.merger, self._settings)
        return tree, Expander(*tools, question, labels, prompt, derive_seed(seed, question.key), episodes)

    async def _whole_episodes(self, shared: Episodes, labels: Labels | None, seed: int, hint: str) -> Tree:
        """A tree of `search.leaves` sampled episodes with no branches, for a program that cannot be repeated."""
        count = self.config.narrowed_to(LeafSettings).leaves

        async def play(number: int) -> Tree:
            episodes = await shared.apart(number + count * bool(hint))
            own = labels and replace(labels, episodes=episodes)
            tree, expander = self._begin(episodes, own, derive_seed(seed, number), hint)
            if expander:
                await expander.finish(tree, tree.root, [self.config.temperature])
            episodes.give_way()
            return tree

        return unbranched.joined(await together(map(play, range(count))), self.prompter)
