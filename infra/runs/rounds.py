"""What a round works on, as it follows from the rounds that a run has stored: which problems, and which weights."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from infra.runs.manifest import Manifest, evaluation_stage
from infra.runs.record import RunRecord
from mcts_core import records
from mcts_core.config import Config
from mcts_core.evaluation.promotion import is_setback
from mcts_core.problems.splits import TRAIN, VALIDATION
from mcts_core.problems.types import Problem
from mcts_core.search.curriculum import Backlog, balanced

BACKLOG = "backlog.json"


@dataclass(frozen=True)
class RoundPlan:
    """What one round works on. It is worked out anew from the record, so every machine comes to the same."""

    record: RunRecord
    config: Config
    number: int

    @property
    def size(self) -> int:
        """How many problems the round takes; under a token budget, the most."""
        return min(self.config.search.problems, self.record.sets.get(TRAIN, 0))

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
        best = record.best(up_to=last)
        if not self.config.leaves_setbacks or best in (None, last) or last not in record.validation_scores():
            return last
        before, after = (record.predictions(each, evaluation_stage(VALIDATION)) for each in (best, last))
        return best if is_setback(before, after, train.promotion_alpha) else last

    @property
    def sampled_by(self) -> int:
        """The round whose weights search it. That is round 0 if a judge is trained, since a judge cannot sample."""
        if self.config.search.sampling == "offline" or self.config.train.definition.makes_judge:
            return 0
        return max(0, self.number - self.config.lag) if self.config.overlaps else self.start

    def training_inputs(self) -> list[Manifest]:
        """The stages that its training depends on."""
        if self.number == 0:
            return [self.record.require(0, "prepare")]
        return [self.record.require(self.number, "pairs"), self.record.require(self.start, "train")]

    def has_unseen_problems(self) -> bool:
        """Whether enough training problems are left that no earlier round has had."""
        needed = 1 if self.config.search.tokens else self.size
        return bool(self.config.train.data) or self.backlog().fresh + needed <= self.record.sets.get(TRAIN, 0)

    def backlog(self) -> Backlog:
        """How far the earlier rounds have come through the training set, and which problems they left unsolved."""
        since = 0
        for earlier in reversed(range(1, self.number)):
            search = self.record.get(earlier, "search")
            if search and BACKLOG in search.files:
                stored = records.load(Backlog, self.record.fetch(search, BACKLOG).read_bytes())
                revisits = self.config.searches and self.config.search.revisit_share
                return Backlog(stored.fresh + since, stored.unsolved if revisits else [])
            since += self._drawn(earlier)
        return Backlog(len(self._warm_started()) + since, [])

    def problems(self) -> Iterator[Problem]:
        """The round's problems: the next stretch of the training set, which begins anew once all have been seen."""
        order = self._balanced() if self.config.search.balance_origins else self._in_order()
        wanted = set(order)
        with self.record.fetch(self.record.require(0, "prepare"), f"data/{TRAIN}.jsonl").open("rb") as file:
            numbered = enumerate(islice(file, max(wanted) + 1))
            lines: Iterable[tuple[int, bytes]] = (line for line in numbered if line[0] in wanted)
            if self.carries_over:
                found = dict(lines)
                lines = ((place, found[place]) for place in order)
            yield from (records.load(Problem, line) for _, line in lines)

    def _in_order(self) -> list[int]:
        """The places of the round's problems in the training set. The warm start's count as the first ones."""
        total = self.record.sets[TRAIN]
        taken = dict.fromkeys(place for place in self._warm_started() if place < total)
        places = [*taken, *(place for place in range(total) if place not in taken)]
        return [
            places[place % total]
            for place, _ in self.backlog().draw(self.size, total, self.config.search.revisit_share)
        ]

    def _balanced(self) -> list[int]:
        """The places of the round's problems, with an equal share from each origin."""
        by_origin = defaultdict(list)
        for place, problem in enumerate(self.record.problems(TRAIN)):
            by_origin[problem.origin].append(place)
        return list(balanced(list(by_origin.values()), [*map(self._drawn, range(1, self.number)), self.size]))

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
