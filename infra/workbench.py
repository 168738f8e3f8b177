"""The costly things that stages share within one process: the engine, the learner, the grader and judges."""

import asyncio
import functools
import gc
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from infra.agents.agent import AgentProcesses
from infra.engines import create_engine
from infra.environments.processes import Processes
from infra.grading import open_grader
from infra.machine.devices import Machine, gpu_count
from infra.machine.placement import Placement
from infra.processes.stopping import StopFlag
from infra.runs.resolving import resolve_model
from infra.sandbox import Bubblewrap
from infra.trainer.learner import Learner
from infra.trainer.weights import ForEngine, TrainingLog, Weights
from mcts_core.config import Config, JudgeConfig
from mcts_core.engine import USUAL_CAPACITY, Engine, Stopwatch
from mcts_core.grading.grader import Grader
from mcts_core.problems.types import Problem
from mcts_core.search.episodes.base import Episodes
from mcts_core.search.episodes.opening import open_episodes
from mcts_core.search.judges.judge import JudgeContext, RewardScorer
from mcts_core.search.merging import Merger
from mcts_core.search.searcher import Searcher
from mcts_core.seeds import derive_seed
from mcts_core.text.prompts import Prompter

Result = TypeVar("Result")


def judge_names(config: Config) -> list[str]:
    """The reward and value models that search and evaluation load."""
    names = (getattr(judge, "model", None) for judge in (config.search.judge, config.eval.judge))
    return sorted({name for name in names if name})


class TaskBench:
    """What one task needs beside the model: its grader, its sandbox and its environment. Each starts at first use."""

    def __init__(self, config: Config, cleanup: ExitStack, wait: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        self.config, self._cleanup, self._wait = config, cleanup, wait

    @functools.cached_property
    def sandbox(self) -> Bubblewrap:
        return Bubblewrap(self.config.grading.sandbox)

    @functools.cached_property
    def grader(self) -> Grader:
        grader = open_grader(self.config.grading, self.config.flow.grading_workers, self.sandbox)
        return self._cleanup.enter_context(grader)

    @functools.cached_property
    def environment(self) -> Processes | AgentProcesses | None:
        if self.config.environment.agent:
            agent = self._cleanup.enter_context(closing(AgentProcesses(self.config, self.sandbox)))
            self._cleanup.callback(lambda: self._wait(agent.stop_listening()))
            return agent
        if self.config.environment.has_tools:
            return self._cleanup.enter_context(closing(Processes(self.config, self.sandbox)))
        return None

    def with_episodes(self, problem: Problem, prompter: Prompter, use: Callable[[Any], Awaitable[Result]]) -> Result:
        """What `use` makes of a problem's episodes, which no model plays."""

        async def used() -> Result:
            seed = derive_seed(self.config.seed, problem.key)
            async with open_episodes(self.environment, prompter, problem, seed, tried=False) as episodes:
                return await use(episodes)

        return cast(Result, self._wait(used()))

    def begun(self, problem: Problem, prompter: Prompter) -> Episodes:
        """A problem's episodes, closed, for their `question` and `prompt`: with any tools, and whatever those add."""

        async def same(episodes: Episodes) -> Episodes:
            return episodes

        if not self.environment:
            return Episodes(prompter, problem.without_labels())
        return self.with_episodes(problem, prompter, same)

    @functools.cached_property
    def merger(self) -> Merger:
        return Merger(self.config.search.merge)

    def searcher(self, engine: Engine, prompter: Prompter, judge: JudgeConfig) -> Searcher:
        """What grows trees with this engine, under the judge that `judge` names."""
        prompter = prompter.within(getattr(engine, "longest", None))
        if self.config.environment.agent:  # its requests bring their own stop strings
            prompter = prompter.changed(stop=[])
        search = self.config.search.model_copy(update={"judge": judge})

        def open_reward_model(name: str) -> RewardScorer:
            from infra.engines.reward import RewardModel

            return RewardModel(resolve_model(name), prompter, self.config.engine)

        made = judge.definition.factory(judge)(JudgeContext(engine, prompter, search, open_reward_model))
        return Searcher(engine, prompter, made, self.merger, search, self.environment)


class Workbench(TaskBench):
    """Starts each shared thing when it is first needed, and stops them all at the end of its `with` block.

    Its event loop has a thread of its own, so that Ctrl-C and Prefect's signals always reach the waiting caller.
    """

    def __init__(self, config: Config, engine: Engine | None = None) -> None:
        super().__init__(config, ExitStack(), self.wait)
        self._engine = engine
        self._serving: Path | int | None = None  # the engine's weights: a folder, or a round
        self._placement: Placement | None = None
        self.worker: int | None = None
        """The process of the pool's worker that this stage runs on."""
        self.stop = StopFlag()
        self.learner = Learner(self.stop.check)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="workbench", daemon=True)
        self._thread.start()

    def wait(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Run a coroutine on the event loop, and return its result."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        except BaseException:
            future.cancel()
            self._serving = None  # the engine may have died, so the next attempt loads and proves its weights again
            raise

    def placement(self, model: Path) -> Placement:
        """How this machine is shared out. That is settled at the first call, while its memory is still free."""
        if not self._placement:
            judges = [resolve_model(name) for name in judge_names(self.config)] if gpu_count() else []
            self._placement = Placement(self.config, Machine.here(), model, judges)
        return self._placement

    def open_weights(self, rounds: TrainingLog, placement: Placement, folder: Path) -> Weights:
        """The weights of these rounds, as this workbench's learner trains them. Their files go into `folder`."""
        return Weights(rounds, placement, self.learner, folder, make_room=self.release)

    def serve(self, model: Path) -> Engine:
        """The engine, with the model in this folder."""
        return self._serve(model, lambda: ForEngine(model))

    def serve_round(self, weights: Weights, number: int) -> Engine:
        """The engine, with the weights that the round `number` made."""
        return self._serve(number, lambda: weights.for_engine(number))

    def _serve(self, name: Path | int, find: Callable[[], ForEngine]) -> Engine:
        """Load weights into the engine, unless it has those of this name. It stays warm from stage to stage."""
        if self._engine and self._serving == name:
            return self._engine
        found = find()
        self._engine = self._engine or create_engine(self.placement(found.model), self.worker)
        self.wait(self._engine.load_weights(found.model, found.probe, found.adapter))
        self._serving = name
        return self._engine

    @property
    def problems_in_flight(self) -> int:
        """How many problems to work on at once: the user's setting, or enough to keep the engine full."""
        return self.config.engine.problems_in_flight or int(getattr(self._engine, "capacity", USUAL_CAPACITY))

    @contextmanager
    def timing(self) -> Iterator[list[float]]:
        """Time a block. The list that it gives then holds its start, its end, and the engine's seconds of work."""
        watch = self._engine.usage.busy if self._engine else Stopwatch()
        span, before = [time.time()], watch.seconds
        yield span
        span += [time.time(), watch.seconds - before]

    def release(self) -> None:
        """Give the GPU to a trainer: the engine's memory, and what a reward model has left behind."""
        self._serving = None
        if self._engine:
            self.wait(self._engine.release())
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def for_task(self, config: Config) -> TaskBench:
        """The grader and the environment of a task with this config. They end with the workbench."""
        return self if config is self.config else TaskBench(config, self._cleanup, self.wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._cleanup.callback(self.learner.close)
            if self._engine:
                self.wait(self._engine.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
