"""The costly things that stages share within one process: an event loop, the engine, the grader and judges."""

import asyncio
import functools
import gc
import sys
import threading
from collections.abc import Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

from infra.engines import create_engine
from infra.grading import open_grader
from infra.runs.record import resolve_model
from infra.sandbox import Bubblewrap
from mcts_core.config import Config, JudgeConfig
from mcts_core.engine import Engine, Probe
from mcts_core.grading.grader import Grader
from mcts_core.search.judges.judge import JudgeContext, Scorer
from mcts_core.search.merging import Merger
from mcts_core.search.searcher import Searcher
from mcts_core.text.prompts import Prompter

Result = TypeVar("Result")


class Workbench:
    """The loop has a thread of its own, so that Ctrl-C and Prefect's signals always reach the waiting caller."""

    def __init__(self, config: Config, engine: Engine | None = None) -> None:
        self.config, self._engine = config, engine
        self._serving: Path | None = None
        self.lightened = 0
        """How often the trainer has had to shrink its rows. Later rounds begin at that size."""
        self._cleanup = ExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="workbench", daemon=True)
        self._thread.start()

    def wait(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        except BaseException:
            future.cancel()
            self._serving = None  # the engine may have died, so the next attempt loads and proves its weights again
            raise

    def serve(self, model: Path, probe: Probe | None = None) -> Engine:
        """The engine with these weights. It stays warm from stage to stage."""
        self._engine = self._engine or create_engine(self.config.engine)
        if self._serving != model:
            self.wait(self._engine.load_weights(model, probe))
            self._serving = model
        return self._engine

    def release(self) -> None:
        """Give the GPU to a trainer: the engine's memory, and what a reward model has left behind."""
        self._serving = None
        if self._engine:
            self.wait(self._engine.release())
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    @functools.cached_property
    def sandbox(self) -> Bubblewrap:
        return Bubblewrap(self.config.grading.sandbox)

    @functools.cached_property
    def grader(self) -> Grader:
        grader = open_grader(self.config.grading, self.config.flow.grading_workers, self.sandbox)
        return self._cleanup.enter_context(grader)

    @functools.cached_property
    def merger(self) -> Merger:
        return Merger(self.config.search.merge)

    def searcher(self, engine: Engine, prompter: Prompter, judge: JudgeConfig) -> Searcher:
        prompter = prompter.within(getattr(engine, "longest", None))
        search = self.config.search.model_copy(update={"judge": judge})

        def open_reward_model(name: str) -> Scorer:
            from infra.engines.reward import RewardModel

            return RewardModel(resolve_model(name), prompter, self.config.engine)

        made = judge.definition.factory(judge)(JudgeContext(engine, prompter, search, open_reward_model))
        return Searcher(engine, prompter, made, self.merger, search)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            if self._engine:
                self.wait(self._engine.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
