"""The loop over rounds. Its order follows from the settings alone, so timing never changes a result.

in turn      search 1, train 1, evaluate 1, search 2, train 2, evaluate 2, ...
overlapped   search 1, search 2, evaluate 0, search 3, evaluate 1, ...
                       train 1               train 2
"""

import logging
from collections import deque

from flows.publishing.hook import call_on_round
from flows.publishing.reporting import BackgroundReports
from flows.publishing.summary import announce_round, log_warnings
from flows.scheduling.lanes import Lanes
from flows.scheduling.stages import as_task
from flows.scheduling.table import STAGES, Stage, stages_of
from infra.run import Run
from infra.runs.manifest import SAVE
from infra.runs.training_set import INTAKE
from mcts_core.evaluation.promotion import has_stalled
from tasks.save import finish_removals, remove_old_saves

log = logging.getLogger("mcts_dpo")
TOO_FEW = "too few unseen problems are left"


def advance(run: Run, one_round: bool = False) -> int:
    """Run the rounds that are still to do, or only the next one. Returns how many new rounds it worked on."""
    with BackgroundReports(run.record) as reports, Lanes(run) as lanes:
        advanced = _run_rounds(run, lanes, reports, one_round)
        lanes.join()
        _finish(run, lanes)
    return advanced


def _run_rounds(run: Run, lanes: Lanes, reports: BackgroundReports, one_round: bool) -> int:
    config, advanced = run.config, 0
    delay = max(kind.delay(config) for kind in STAGES.values())
    unfinished: deque[int] = deque()  # the rounds whose delayed stages are still to come
    for number in range(config.rounds + 1):
        if not any(stage.is_to_do(run) for stage in stages_of(run, number)):
            continue
        lanes.add(Stage(INTAKE, number))  # first, since new problems can be the reason to go on
        reason = reason_to_stop(run, number, one_round)
        if reason:
            log.info("Stopping before round %d: %s", number, reason)
            break
        # Neither round 0 nor a lost evaluation of an earlier round counts as a new round.
        if number > 0 and number >= max(run.record.rounds, default=0):
            advanced += 1
            announce_round(run.record, run.config, number)
        for stage in stages_of(run, number):
            if stage.name != INTAKE and not stage.kind.delay(config):
                lanes.add(stage)
            if stage == Stage("prepare"):
                reports.add()
        unfinished.append(number)
        while unfinished and unfinished[0] <= number - delay:
            _wind_up(run, unfinished.popleft(), lanes, reports)
        if one_round and advanced:
            break
    for number in unfinished:
        _wind_up(run, number, lanes, reports)
    return advanced


def _wind_up(run: Run, number: int, lanes: Lanes, reports: BackgroundReports) -> None:
    """End a round: run its delayed stages, and after the last of all, remove old weights and report the round."""
    stages = stages_of(run, number)
    for stage in stages:
        if stage.kind.delay(run.config):
            lanes.add(stage)

    def tidy_and_report() -> None:
        lanes.wait_for(stages)
        if run.record.has_weights(number):
            _tidy(run, number)
        log_warnings(run.record, number)
        reports.add(number)
        call_on_round(run, number)

    lanes.in_lane_of(stages[-1], tidy_and_report)


def _finish(run: Run, lanes: Lanes) -> None:
    """Save and evaluate the last round, and test the best."""
    record = run.record
    last, before = record.rounds[-1], set(record.manifests)
    lanes.add(Stage(SAVE, last), even_if_not_due=True)
    lanes.join()
    run.bench.learner.close()
    lanes.add(Stage("evaluate", last), even_if_not_due=True)
    lanes.join()
    best = record.best() or 0
    lanes.add(Stage(SAVE, best), even_if_not_due=True)  # after a `redo`, it may be one whose save was removed
    lanes.add(Stage("evaluate", best, test=True), even_if_not_due=True)
    lanes.join()
    _tidy(run, last)
    finish_removals(record)
    for number in sorted({m.round for name, m in record.manifests.items() if m.is_evaluation and name not in before}):
        call_on_round(run, number)


def _tidy(run: Run, number: int) -> None:
    as_task(lambda: remove_old_saves(run, number), "tidy", f"round {number} tidy", run.config.flow)


def reason_to_stop(run: Run, number: int, one_round: bool) -> str | None:
    """Why the round `number` should not begin, or None if it should."""
    record = run.record
    has_begun = record.get(number, "train") or (run.config.overlaps and record.get(number, "search"))
    if number == 0 or has_begun:
        return None
    if has_stalled(record.validation_scores(), record.best() or 0, run.config.flow.patience):
        return f"validation has not improved on round {record.best()}"
    if not run.plan(number).has_unseen_problems():
        if one_round:
            return TOO_FEW
        log.info("Round %d comes back to problems that the run has seen", number)
    return None
