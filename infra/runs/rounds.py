"""What a round works on, as it follows from the rounds that a run has stored: which problems, and which weights."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from infra.runs.manifest import Manifest, evaluation_stage
from infra.runs.record import RunRecord
from infra.runs.training_set import TrainingSet, numbers_in
from mcts_core import records
from mcts_core.config import Config
from mcts_core.evaluation.promotion import is_setback
from mcts_core.problems.splits import VALIDATION
from mcts_core.problems.types import Problem
from mcts_core.search.curriculum import Backlog, balanced

BACKLOG = "backlog.json"


@dataclass(frozen=True)
class RoundPlan:
    """What one round works on. It is worked out anew from the record, so every machine comes to the same."""

    record: RunRecord
    config: Config
    number: int

    @functools.cached_property
    def training_set(self) -> TrainingSet:
        return TrainingSet(self.record, self.number)

    @property
    def size(self) -> int:
        """How many problems the round takes; under a token budget, the most."""
        return min(self.config.search.problems, self.training_set.size)

    @property
    def carries_over(self) -> bool:
        """Whether its problems depend on how the last search went."""
        return self.config.searches and bool(self.config.search.tokens or self.config.search.revisit_share)

    @property
    def start(self) -> int:
        """The round whose weights it builds on."""
        record, last, train = self.record, self.number - 1, self.config.train
        for stage in ("search", "train"):  # once settled, a later evaluation does not change it
            if manifest := record.get(self.number, stage):
                return manifest.details["start"]
        if not (self.config.leaves_setbacks and record.get(last, evaluation_stage(VALIDATION))):
            return last
        best = record.best(up_to=last)
        if best is None or best == last or last not in record.validation_scores():
            return last
        before, after = (record.predictions(each, evaluation_stage(VALIDATION)) for each in (best, last))
        return best if is_setback(before, after, train.promotion_alpha) else last

    @property
    def sampled_by(self) -> int:
        """The round whose weights search it. That is round 0 if a judge is trained, since a judge cannot sample."""
        if self.config.search.sampling == "offline" or self.config.train.definition.makes_judge:
            return 0
        return max(0, self.number - self.config.lag) if self.config.overlaps else self.start

    def data_inputs(self) -> list[Manifest]:
        """The stages that its problems come from."""
        prepared, latest = self.training_set.stages[0], self.training_set.latest
        return [prepared] if latest is prepared else [prepared, latest]

    def training_inputs(self) -> list[Manifest]:
        """The stages that its training depends on."""
        if self.number == 0:
            return [self.record.require(0, "prepare")]
        return [self.record.require(self.number, "pairs"), self.record.require(self.start, "train")]

    def has_unseen_problems(self) -> bool:
        """Whether enough training problems are left that no earlier round has had."""
        needed = 1 if self.config.search.tokens else self.size
        return bool(self.config.train.data) or self.backlog().fresh + needed <= self.training_set.queue.unseen

    def backlog(self) -> Backlog:
        """How far the earlier rounds have come through the training set, and which problems they left unsolved."""
        return self._backlog_in(self.training_set)

    def problems(self) -> Iterator[Problem]:
        """The round's problems: the next stretch of the training set, which begins anew once all have been seen."""
        problems = self.training_set
        if self.config.search.balance_origins:
            *_, numbers = self._balanced(problems, self.size)
            return problems.problems(sorted(numbers))
        order = self._order(problems)
        drawn = self.backlog().draw(self.size, problems.size, self.config.search.revisit_share)
        in_turn = [order[place % problems.size] for place, _ in drawn]
        return problems.problems(in_turn if self.carries_over else sorted(set(in_turn)))

    def progress_before_intake(self) -> tuple[list[int], list[int], list[int]]:
        """The numbers of the problems that earlier rounds have not had, have had, and have left for a revisit.

        The first two lists are in the order in which rounds would come to them.
        """
        problems = TrainingSet(self.record, self.number - 1)
        order, backlog, unseen = self._order(problems), self._backlog_in(problems), problems.queue.unseen
        unsolved = [order[place] for place in backlog.unsolved]
        if self.config.search.balance_origins:
            had = set(order[unseen:]).union(*self._balanced(problems))
            return [n for n in order if n not in had], [n for n in order if n in had], unsolved
        next_place = backlog.fresh % max(1, problems.size)
        left = max(0, unseen - backlog.fresh)
        order = order[next_place:] + order[:next_place]
        return order[:left], order[left:], unsolved

    def _rounds_since(self, problems: TrainingSet) -> range:
        """The earlier rounds that have drawn from this set."""
        return range(max(1, problems.latest.round), self.number)

    def _backlog_in(self, problems: TrainingSet) -> Backlog:
        revisits = self.config.searches and self.config.search.revisit_share
        drawn_since = 0
        for earlier in reversed(self._rounds_since(problems)):
            search = self.record.get(earlier, "search")
            if search and search.has(BACKLOG):
                stored = records.load(Backlog, self.record.fetch(search, BACKLOG).read_bytes())
                return Backlog(stored.fresh + drawn_since, stored.unsolved if revisits else [])
            drawn_since += self._drawn(earlier)
        if problems.latest.round:
            return Backlog(drawn_since, problems.queue.unsolved if revisits else [])
        return Backlog(len(self._warm_started()) + drawn_since, [])

    def _order(self, problems: TrainingSet) -> list[int]:
        """The set's numbers, in the order that a backlog's places refer to. At first, the warm start's lead it."""
        if problems.latest.round:
            return numbers_in(problems.queue.order)
        taken = dict.fromkeys(place for place in self._warm_started() if place < problems.size)
        return [*taken, *(place for place in range(problems.size) if place not in taken)]

    def _balanced(self, problems: TrainingSet, *more_sizes: int) -> Iterator[set[int]]:
        """The numbers that each round has taken from the set, and that further rounds of these sizes would take."""
        numbers, by_origin = numbers_in(problems.queue.order), defaultdict(list)
        for number, problem in zip(numbers, problems.problems(numbers), strict=True):
            by_origin[problem.origin].append(number)
        return balanced(list(by_origin.values()), [*map(self._drawn, self._rounds_since(problems)), *more_sizes])

    def _warm_started(self) -> Sequence[int]:
        """The places of the problems that the warm start took."""
        trained = self.record.get(0, "train")
        return (trained and trained.details.get("taken")) or range(self.config.warm_start.problems)

    def _drawn(self, number: int) -> int:
        """How many problems a finished round took. In a fork, that need not be what the config says."""
        if search := self.record.get(number, "search"):
            return int(search.summary["trees"])
        pairs = self.record.require(number, "pairs")
        return 0 if pairs.settings["train.data"] else int(pairs.summary["problems"])
