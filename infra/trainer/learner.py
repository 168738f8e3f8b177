"""The trainer as a stage sees it: ranks that keep the model and its optimizer from one round to the next."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from infra.trainer import launch
from infra.trainer.job import MEASURE, SAVE, Job, Result
from mcts_core import records
from mcts_core.engine import Probe
from mcts_core.errors import FinalError, UserError

log = logging.getLogger("mcts_dpo")
SMALLEST = 64  # tokens in a row, or in a chunk of logits
Event = dict[str, Any]


class _OutOfMemoryError(Exception):
    pass


def lighter(job: Job) -> Job:
    """The same job in less memory: with rows of half the size, and from the second call on, recomputed activations."""
    sizes = {"row_tokens": job.row_tokens, "logit_chunk": job.trainer.logit_chunk}
    changes = {name: max(min(SMALLEST, size), size // 2) for name, size in sizes.items()}
    changes["gradient_checkpointing"] = job.trainer.gradient_checkpointing or job.split_trees
    return replace(job, trainer=job.trainer.model_copy(update=changes), split_trees=True)


class Learner:
    """The trainer's processes, or ranks. Call `learn` once a round, and then `measure`, `save` or both.

    Ranks that have lived on from an earlier round give the weights that new ones would.
    """

    def __init__(self, on_poll: Callable[[], None] = lambda: None) -> None:
        """`on_poll` is called many times a second while the ranks work, and may raise to stop them."""
        self.holds: int | None = None
        """The round whose weights the idle ranks hold. The caller sets it, once it takes a job's result for that."""
        self._on_poll, self._lightened = on_poll, 0
        self._ranks: launch.LocalRanks | launch.HostfileRanks | None = None
        self._idle = False

    def learn(
        self,
        job: Job,
        on_event: Callable[[Event], None] = lambda _: None,
        follows: int | None = None,
        for_new_ranks: Callable[[], Job] | None = None,
    ) -> Probe | None:
        """Make the job's updates, and fill `job.handover`.

        Ranks that hold the round `follows` go on from there. Otherwise new ones are started, with the job that
        `for_new_ranks` gives: the same one, with the files that they must load.

        When a rank runs out of memory, all start again with smaller rows, since the others are left waiting in the
        middle of a pass. Rows only split a sum, so smaller ones give the same result. Later jobs begin as small.
        """
        while True:
            attempt = self._as_light_as_needed(job)
            if not self._can_go_on_with(attempt, follows):
                attempt = self._as_light_as_needed(for_new_ranks() if for_new_ranks else job)
                self.close()
            try:
                with self._ending_on_failure():
                    self._begin(attempt)
                    probe = self._follow("learned", on_event)
                return Probe(**probe) if probe else None
            except _OutOfMemoryError:
                if lighter(attempt) == attempt:
                    raise FinalError(
                        "the trainer ran out of memory even with one example at a time. Raise trainer.zero, or set "
                        "trainer.offload_optimizer=true or train.lora.rank"
                    ) from None
            self._lightened += 1
            rows = lighter(attempt).row_tokens
            log.warning("The trainer ran out of memory, and goes on with trainer.row_tokens=%d", rows)

    def _as_light_as_needed(self, job: Job) -> Job:
        for _ in range(self._lightened):
            job = lighter(job)
        return job

    def measure(self) -> Result:
        """Return the last job's result. Its weights stay with the ranks alone, until `save` is called."""
        return self._finish(MEASURE, "measured")

    def save(self) -> Result:
        """Write the last job's weights and optimizer state into `job.output`, and return its result."""
        result = self._finish(SAVE, "saved")
        if not (self._ranks and self._ranks.takes_orders and self._job.train.keep_optimizer):
            self.close()
        return result

    def is_holding(self, number: int | None) -> bool:
        """Whether living ranks hold the weights of that round."""
        if not self._ranks or number is None or number != self.holds:
            return False
        try:
            self._ranks.watch()
        except launch.RankError:
            log.warning("The trainer was lost while it waited, and starts again from the last saved round")
            self._idle = False
            self.close()
            return False
        return True

    def _finish(self, order: str, answer: str) -> Result:
        """Give the ranks an order, wait for the event `answer`, and return the job's result."""
        assert self._ranks is not None
        self._idle = False
        try:
            with self._ending_on_failure():
                self._ranks.order(order)
                self._follow(answer, lambda _: None)
        except _OutOfMemoryError:
            raise FinalError("the trainer ran out of memory as it saved; raise trainer.zero") from None
        self._idle = True
        result = records.load(Result, (self._job.work / "result.json").read_bytes())
        return replace(result, lightened=self._lightened)

    def close(self) -> None:
        ranks, self._ranks, self.holds = self._ranks, None, None
        if ranks:
            ranks.end(self._idle)

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _can_go_on_with(self, job: Job, follows: int | None) -> bool:
        """Whether the living ranks can do this job, with no file to load."""
        if not (self._ranks and self._ranks.takes_orders and job.train.keep_optimizer and self.is_holding(follows)):
            return False
        return (job.train, job.trainer) == (self._job.train, self._job.trainer)

    def _begin(self, job: Job) -> None:
        """Write a job to its folder, and give it to the living ranks or start new ones with it."""
        self._job, self._idle, self.holds = job, False, None
        shutil.rmtree(job.output, ignore_errors=True)
        job.output.mkdir(parents=True)
        file = job.work / "job.json"
        file.write_bytes(records.dump(job))
        job.events.write_bytes(b"")
        self._events = self._read_events()
        if self._ranks:
            self._ranks.order(str(file))
        else:
            self._ranks = (launch.HostfileRanks if job.trainer.hostfile else launch.LocalRanks)(job, file)

    def _read_events(self) -> Iterator[Event]:
        """Yield the ranks' events as they come. If a rank has failed, raise that after its last events."""
        read, failure = 0, None
        while not failure:
            assert self._ranks is not None
            self._on_poll()
            try:
                self._ranks.watch()
            except launch.RankError as error:
                failure = error
            with self._job.events.open("rb") as events:
                events.seek(read)
                *lines, _ = events.read().split(b"\n")
            read += sum(len(line) + 1 for line in lines)
            yield from map(json.loads, lines)
        raise failure.explained(self._job)

    def _follow(self, last: str, on_event: Callable[[Event], None]) -> Any:
        """Pass the ranks' progress to `on_event` until the event `last` comes, and return what that holds."""
        while True:
            event = next(self._events)
            if last in event:
                return event[last]
            if "out_of_memory" in event:
                raise _OutOfMemoryError
            if "error" in event:
                launch.check_disk(self._job, event["error"])
                raise (UserError if event.get("mistake") else FinalError)(event["error"])
            if "done" in event:
                on_event(event)


def train_once(job: Job, on_event: Callable[[Event], None] = lambda _: None) -> Result:
    """Do one job with ranks of its own, and save it."""
    learner = Learner()
    try:
        learner.learn(job, on_event)
        return learner.save()
    finally:
        learner.close()
