"""The table of stages: what each one does, what it needs, and where it runs. The schedule follows from it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from infra.run import Run
from infra.runs.manifest import SAVE, stage_name
from infra.runs.training_set import INTAKE
from mcts_core.config import Config
from mcts_core.plugins.loading import blaming
from tasks import evaluate, intake, pairs, prepare, save, search, train

LEASE_POLL_SECONDS = 2


@dataclass(frozen=True)
class Stage:
    """One stage of one round."""

    name: str
    """Its key in `STAGES`."""
    round: int = 0
    test: bool = False
    """Whether an evaluation covers the test sets too."""
    shard: int | None = None
    """The part of a search to do, from 0. With None, all of it."""
    shards: int = 1
    """How many parts the search has."""

    @property
    def kind(self) -> "StageKind":
        return STAGES[self.name]

    @property
    def lease(self) -> str:
        """The name of the lease that is held while it runs."""
        return stage_name(self.round, self.kind.place) + ("" if self.shard is None else f"-{self.shard}")

    @property
    def title(self) -> str:
        part = "" if self.shard is None or self.shards == 1 else f" {self.shard + 1} of {self.shards}"
        return "prepare" if self.name == "prepare" else f"round {self.round} {self.name}{part}"

    def is_done(self, run: Run) -> bool:
        is_stored = all(name in run.record.manifests for name in self.kind.commits(run, self))
        return is_stored and not self.kind.is_outdated(run, self.round)

    def is_to_do(self, run: Run) -> bool:
        return self.kind.is_due(run, self.round) and not self.is_done(run)


@dataclass(frozen=True)
class StageKind:
    """One row of the table."""

    work: Callable[[Run, Stage], None]
    """Does the stage, and commits it."""
    place: str
    """Where it runs: the key in `flow.pools` that names its pool. Stages with one place run there together."""
    needs: Callable[[Run, int], list[Stage]]
    """The stages that must be over before this round's can begin."""
    is_due: Callable[[Run, int], bool]
    """Whether a round has this stage. It is asked once the stages that it needs are over."""
    commits: Callable[[Run, Stage], list[str]] = lambda _, stage: [stage_name(stage.round, stage.name)]
    """The names under which its results are stored. It is done once the run has them all."""
    is_outdated: Callable[[Run, int], bool] = lambda run, number: False
    """Whether it must be done again, though its results are stored."""
    runs_aside: Callable[[Config], bool] = lambda _: False
    """Whether it runs on another thread, so that the stages which do not need it go on meanwhile."""
    delay: Callable[[Config], int] = lambda _: 0
    """How many later rounds begin before it does."""


def _weights(run: Run, number: int) -> list[Stage]:
    """What it takes for an engine to have a round's weights."""
    number = max(0, number)
    return [Stage("train", number), *([Stage(SAVE, number)] if _saves_every_round(run) else [])]


def _saves_every_round(run: Run) -> bool:
    """Whether new weights can reach the next round's trainer and engine only through the store."""
    config = run.config
    return not (run.placement.hands_over and config.train.keep_optimizer) or bool(config.flow.pools.search)


def _search_needs(run: Run, number: int) -> list[Stage]:
    score = [Stage("evaluate", number - 1)] if run.config.leaves_setbacks else []  # says which round to build on
    return [Stage("prepare"), Stage(INTAKE, number), *_weights(run, number - run.config.lag), *score]


def _train_needs(run: Run, number: int) -> list[Stage]:
    if number == 0:
        return [Stage("prepare")]
    # It waits for the last evaluation, so that weights which wait for theirs cannot pile up.
    evaluated = number - 1 - _evaluation_delay(run.config)
    return [Stage("pairs", number), Stage("train", number - 1), Stage("evaluate", evaluated)]


def _save_is_due(run: Run, number: int) -> bool:
    """A round is saved if it may turn out to be the best, or if training it again would take too long."""
    record = run.record
    if number == 0 or not record.get(number, "train"):
        return False
    if evaluation_of(run, number).is_to_do(run):
        return True
    if number < record.rounds[-1]:
        return False
    return _saves_every_round(run) or save.unsaved_seconds(record, number) >= 60 * run.config.flow.save_minutes


def _save_commits(run: Run, stage: Stage) -> list[str]:
    if run.record.has_weights(stage.round):
        return []
    return [stage_name(run.record.trained_by(stage.round).round, SAVE)]


def _evaluation_is_due(run: Run, number: int) -> bool:
    """Every `eval.every` rounds, unless the run has passed that point; and wherever a fork or `redo` has lost one."""
    if number == 0 or number in run.record.header.get("owed", ()):
        return True
    is_passed = run.record.get(number + 1 + _evaluation_delay(run.config), "train")
    return number % run.config.eval.every == 0 and not is_passed


def _evaluation_delay(config: Config) -> int:
    """Under overlap, a round is evaluated after the search that has the same weights, so that the trainer is fed."""
    return config.lag if config.overlaps else 0


def _evaluates_aside(config: Config) -> bool:
    """Whether evaluation has workers of its own, and no search waits for its score."""
    pools = config.flow.pools
    return pools.evaluate not in (None, pools.search) and not (config.flow.patience or config.leaves_setbacks)


def _search(run: Run, stage: Stage) -> None:
    if stage.shard is None:
        search.search(run, stage.round)
    else:
        search.search_shard(run, stage.round, stage.shard, stage.shards)


# In their order within a round.
STAGES = {
    "prepare": StageKind(
        work=lambda run, _: prepare.prepare(run),
        place="prepare",
        needs=lambda run, number: [],
        is_due=lambda run, number: number == 0,
    ),
    INTAKE: StageKind(
        work=lambda run, stage: intake.take_in(run, stage.round),
        place="prepare",
        needs=lambda run, number: [Stage("prepare"), Stage("search", number - 1)],
        is_due=intake.is_due,
        is_outdated=intake.has_news,
    ),
    "search": StageKind(
        work=_search,
        place="search",
        needs=_search_needs,
        is_due=lambda run, number: number > 0 and run.config.searches and not run.record.get(number, "pairs"),
    ),
    "pairs": StageKind(
        work=lambda run, stage: pairs.make_pairs(run, stage.round),
        place="pairs",
        needs=lambda run, number: [Stage("search", number) if run.config.searches else Stage("prepare")],
        is_due=lambda run, number: number > 0,
    ),
    "train": StageKind(
        work=lambda run, stage: train.train(run, stage.round),
        place="train",
        needs=_train_needs,
        is_due=lambda run, number: True,
        runs_aside=lambda config: config.overlaps,
    ),
    SAVE: StageKind(
        work=lambda run, stage: save.save(run, stage.round),
        place="train",
        needs=lambda run, number: [Stage("train", number)],
        is_due=_save_is_due,
        commits=_save_commits,
        runs_aside=lambda config: config.overlaps,
    ),
    "evaluate": StageKind(
        work=lambda run, stage: evaluate.evaluate(run, stage.round, stage.test),
        place="evaluate",
        needs=lambda run, number: [Stage("train", number), Stage(SAVE, number)],
        is_due=_evaluation_is_due,
        commits=lambda run, stage: [
            stage_name(stage.round, name) for name in evaluate.wanted_stages(run, stage.round, stage.test)
        ],
        runs_aside=_evaluates_aside,
        delay=_evaluation_delay,
    ),
}
PLACES = list(dict.fromkeys(kind.place for kind in STAGES.values()))


def evaluation_of(run: Run, number: int) -> Stage:
    """A round's usual evaluation."""
    return Stage("evaluate", number, test=number == 0 or run.config.eval.test == "always")


def stages_of(run: Run, number: int) -> list[Stage]:
    """A round's stages in their order, whether they are due or not."""
    return [evaluation_of(run, number) if name == "evaluate" else Stage(name, number) for name in STAGES]


def perform(run: Run, *stages: Stage) -> None:
    """Do stages in this process, one after another. They must be of one round, and have one lease.

    If an attempt that has outlived its parent still holds that lease, this waits for it.
    """
    lease = stages[0].lease
    while run.writer.leases.named(lease).is_held():
        time.sleep(LEASE_POLL_SECONDS)
        run.writer.leases.confirm()
    run.record.files.cache.let_go()  # what these stages need, they ask for again
    with run.writer.holding(lease, stages[0].round), blaming():
        run.writer.plugins.check(run.config)
        for stage in stages:
            stage.kind.work(run, stage)
