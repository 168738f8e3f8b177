"""Starting each stage once the stages that it needs are over.

Stages run on the main thread, one after another. Those that run aside queue up in a lane, one for each place.
"""

import contextvars
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Self

from prefect.states import State

from flows.scheduling.stages import run_stage
from flows.scheduling.table import Stage
from infra.run import Run

STOP_SECONDS = 10  # how long an interruption waits for the other threads
Ending = Future[State | None]  # of a stage: its last state in Prefect, or None if there was nothing to do


class Lanes:
    """Runs stages in the order in which they are added. Leaving its `with` block waits for them all."""

    def __init__(self, run: Run) -> None:
        self._run, self._stop = run, run.bench.stop
        self._endings: dict[tuple[str, int], Ending] = {}
        self._last_in_lane: dict[str, Ending] = {}

    def add(self, stage: Stage, even_if_not_due: bool = False) -> None:
        """Run a stage if it is due, or queue it if it runs aside. Raises what any stage that it needs has raised."""
        run = self._run
        if not (even_if_not_due or stage.kind.runs_aside(run.config) or stage.kind.is_due(run, stage.round)):
            return
        keys = [(need.name, need.round) for need in stage.kind.needs(run, stage.round)]
        needed = [self._endings[key] for key in keys if key in self._endings]  # an earlier command did the others

        def when_ready() -> State | None:
            states = [ending.result() for ending in needed]
            if even_if_not_due or stage.kind.is_due(run, stage.round):
                return run_stage(run, stage, after=[state for state in states if state])
            return None

        self._endings[stage.name, stage.round] = self.in_lane_of(stage, when_ready)

    def in_lane_of(self, stage: Stage, work: Callable[[], State | None]) -> Ending:
        """Do `work` where that stage runs, after all that has been queued there."""
        ending = Ending()
        if not stage.kind.runs_aside(self._run.config):
            ending.set_result(work())
            return ending
        before = self._last_in_lane.get(stage.kind.place)
        self._last_in_lane[stage.kind.place] = ending

        def take_turn() -> None:
            try:
                if before:
                    before.result()
                ending.set_result(work())
            except BaseException as error:
                self._stop.has_failed = True
                ending.set_exception(error)
            finally:
                self._run.record.files.cache.let_go()

        # A daemon, so that one which waits to retry cannot keep an interrupted command alive.
        threading.Thread(target=contextvars.copy_context().run, args=[take_turn], daemon=True).start()
        return ending

    def wait_for(self, stages: Iterable[Stage]) -> None:
        """Wait until those of the stages that have been added are over, and raise what any has raised."""
        for stage in stages:
            if (stage.name, stage.round) in self._endings:
                self._endings[stage.name, stage.round].result()

    def join(self) -> None:
        """Wait until every lane is empty, and raise what any has raised."""
        for ending in self._last_in_lane.values():
            ending.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """After a failure, what has been queued is finished, so that it is not lost. An interruption stops it."""
        try:
            if isinstance(error, Exception | None):
                wait(self._last_in_lane.values())
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._stop.cause = error
            wait(self._last_in_lane.values(), STOP_SECONDS)
        if not error:
            self.join()
