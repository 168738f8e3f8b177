"""The order of a run's stages. It follows from the settings alone, so timing never changes a result.

    in turn      search 1, train 1, evaluate 1, search 2, train 2, evaluate 2, ...
    overlapped   search 1, search 2, evaluate 0, search 3, evaluate 1, ...
                           train 1               train 2

In turn, whatever follows a training begins on the weights in the trainer's memory, while they are saved behind it.
"""

import logging
from collections import deque
from functools import partial

from flows.publishing.reporting import BackgroundReports
from flows.publishing.summary import log_warnings
from flows.scheduling.stages import as_task, run_stage, start_behind
from flows.scheduling.work import Stage, StageName
from infra.run import Run
from mcts_core.evaluation.promotion import has_stalled
from tasks.retire import retire_old_models
from tasks.train import hands_over

log = logging.getLogger("mcts_dpo")
LAG = 2  # under overlap, a round is searched with the weights of this many rounds before it


def stages_of(run: Run, number: int) -> list[Stage]:
    """The stages of a round, in their order. It is evaluated only if that is due."""
    config = run.config
    if number == 0:
        return [Stage("prepare"), Stage("train"), Stage("evaluate", test=True)]
    stages = [*([Stage("search", number)] if config.searches else []), Stage("pairs", number), Stage("train", number)]
    passed = run.record.get(number + 1 + (LAG if config.overlaps else 0), "pairs")
    due = number % config.eval.every == 0 and not passed
    due |= number in run.record.header.get("owed", ()) and number in run.record.rounds and run.record.has_model(number)
    return stages + ([Stage("evaluate", number, test=config.eval.test == "always")] if due else [])


def advance(run: Run, one_round: bool = False) -> int:
    """Run the rounds that are still to do, or only the next one. Returns how many it worked on."""
    with BackgroundReports(run.record) as reports:
        try:
            advanced = _Rounds(run, reports).advance(one_round)
        except BaseException as error:
            run.bench.behind.close(error)
            raise
        run.bench.learner.close()
        run_stage(run, Stage("evaluate", run.record.rounds[-1]))
        run_stage(run, Stage("evaluate", run.record.best() or 0, test=True))
    return advanced


class _Rounds:
    def __init__(self, run: Run, reports: BackgroundReports) -> None:
        self.run, self.config, self.reports = run, run.config, reports
        self.open: deque[tuple[int, Stage | None]] = deque()
        """The rounds that have begun to train and are not wound up, each with its evaluation if one is due."""

    def advance(self, one_round: bool) -> int:
        run, advanced = self.run, 0
        for number in range(self.config.rounds + 1):
            stages = {stage.name: stage for stage in stages_of(run, number)}
            if all(stage.is_done(run) for stage in stages.values()):
                continue
            if number and (reason := reason_to_stop(run, number, one_round)):
                log.info("Stopping before round %d: %s", number, reason)
                break
            self._begin(number, stages)
            # Neither round 0 nor a lost evaluation of an earlier round counts as a new round.
            if number > 0 and number >= run.record.rounds[-1]:
                advanced += 1
            if one_round and advanced:
                break
        self._wind_up(self.config.rounds)
        return advanced

    def _begin(self, number: int, stages: dict[StageName, Stage]) -> None:
        """Run a round's stages up to its training, and whatever of earlier rounds must come before them."""
        run, overlaps = self.run, self.config.overlaps
        if number == 0:
            run_stage(run, stages["prepare"])
            self.reports.add()
        if "search" in stages:
            run_stage(run, stages["search"])
        if not overlaps:
            self._wind_up(number - 1)
        if "pairs" in stages:
            run_stage(run, stages["pairs"])
        self._train(stages["train"])
        evaluation = stages.get("evaluate")
        self.open.append((number, evaluation))
        if overlaps:
            self._wind_up(number - LAG)
        elif evaluation and self._evaluates_beside_search():
            run.settle(number)
            run.bench.release()
            start_behind(run, evaluation)
        elif evaluation or not run.bench.behind.has(stages["train"].lease):
            self._wind_up(number)

    def _train(self, stage: Stage) -> None:
        """Run a round's training: on another thread wherever the next stage need not wait until it is saved."""
        run, config = self.run, self.config
        if not stage.round or stage.is_done(run):
            run_stage(run, stage)
        elif config.overlaps:
            start_behind(run, stage, after=Stage("train", stage.round - 1))
        elif hands_over(run) and config.search.sampling == "online":
            start_behind(run, stage)
            run.bench.behind.wait_for_weights(stage.lease)
        else:
            run_stage(run, stage)

    def _evaluates_beside_search(self) -> bool:
        """Whether evaluation runs during the next search: it has its own workers, and nothing waits for its score."""
        flow = self.config.flow
        decides = flow.patience or self.config.leaves_setbacks
        return flow.pools.evaluate not in (None, flow.pools.search) and not decides

    def _wind_up(self, last: int) -> None:
        """Finish the open rounds up to `last`: evaluate each, wait for its commit, remove old models, and report it."""
        run = self.run
        while self.open and self.open[0][0] <= last:
            number, evaluation = self.open.popleft()
            if evaluation:
                run.bench.behind.join(evaluation.lease)
                run.record.refresh()
                run_stage(run, evaluation)
            run.settle(number)
            if self.config.flow.keep_models:
                as_task(partial(retire_old_models, run, number), "tidy", f"round {number} tidy", self.config.flow)
            log_warnings(run.record, number)
            self.reports.add(number)


def reason_to_stop(run: Run, number: int, one_round: bool) -> str | None:
    """Why the round `number` should not begin, or None if it should."""
    if run.record.get(number, "train") or (run.config.overlaps and run.record.get(number, "search")):
        return None
    if has_stalled(run.record.validation_scores(), run.record.best() or 0, run.config.flow.patience):
        return f"validation has not improved on round {run.record.best()}"
    if not run.plan(number).has_unseen_problems():
        if one_round:
            return "too few unseen problems are left"
        log.info("Round %d comes back to problems that the run has seen", number)
    return None
