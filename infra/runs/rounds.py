"""What a round works on: which problems, which weights, and whether it should happen at all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from infra.runs.record import evaluation_stage
from infra.runs.run import Run
from mcts_core import records
from mcts_core.evaluation.statistics import paired_difference
from mcts_core.problems.splits import TRAIN, VALIDATION
from mcts_core.problems.types import Problem

BACKLOG = "backlog.json"


def round_size(run: Run) -> int:
    return min(run.config.search.problems, run.sets.get(TRAIN, 0))


def carries_over(run: Run) -> bool:
    """Whether a round's problems depend on how the last search went."""
    search = run.config.search
    return run.config.searches and bool(search.tokens or search.revisit_share)


@dataclass(frozen=True)
class Backlog:
    """Where the frozen order goes on, and the places in it of the problems that were left unsolved, oldest first."""

    fresh: int
    unsolved: list[int]

    def draw(self, size: int, total: int, revisit_share: float) -> Iterator[tuple[int, bool]]:
        """Places, and whether each is a revisit. Those are evenly spread, so that a round may end anywhere."""
        back, fresh, waiting = 0, self.fresh, set(self.unsolved)
        for count in range(1, size + 1):
            if back < len(self.unsolved) and (back + 1 <= count * revisit_share or count - back > total - len(waiting)):
                yield self.unsolved[back], True
                back += 1
            else:
                while fresh % total in waiting:
                    fresh += 1
                yield fresh, False
                fresh += 1


def backlog_before(run: Run, number: int) -> Backlog:
    if number > 1 and carries_over(run):
        return records.load(Backlog, run.fetch(run.require(number - 1, "search"), BACKLOG).read_bytes())
    return Backlog(run.config.warm_start.problems + (number - 1) * round_size(run), [])


def backlog_after(run: Run, number: int, solved: Sequence[bool]) -> Backlog:
    """`solved` has an entry for each problem that the round searched."""
    before, total, share = backlog_before(run, number), run.sets[TRAIN], run.config.search.revisit_share
    drawn = list(before.draw(len(solved), total, share))
    failed = [place % total for (place, _), success in zip(drawn, solved, strict=True) if share and not success]
    fresh = max((place + 1 for place, revisit in drawn if not revisit), default=before.fresh)
    return Backlog(fresh, before.unsolved[sum(revisit for _, revisit in drawn) :] + failed)


def problems_of(run: Run, number: int) -> Iterator[Problem]:
    """The next stretch of the frozen order, after the warm start's; it wraps round when all have been seen."""
    size, total, search = round_size(run), run.sets[TRAIN], run.config.search
    if search.balance_origins:
        order = list(_balanced(run, number, size))
    else:
        order = [place % total for place, _ in backlog_before(run, number).draw(size, total, search.revisit_share)]
    wanted = set(order)
    with run.fetch(run.require(0, "prepare"), f"data/{TRAIN}.jsonl").open("rb") as file:
        lines: Iterable[tuple[int, bytes]] = (i for i in enumerate(islice(file, max(wanted) + 1)) if i[0] in wanted)
        if carries_over(run):
            found = dict(lines)
            lines = ((place, found[place]) for place in order)
        yield from (records.load(Problem, line) for _, line in lines)


def _balanced(run: Run, number: int, size: int) -> set[int]:
    """An equal share from each origin, which a small origin fills by going round; what it cannot fill, others do."""
    by_origin = defaultdict(list)
    for index, problem in enumerate(run.problems(TRAIN)):
        by_origin[problem.origin].append(index)
    wanted: set[int] = set()
    for left, indices in zip(range(len(by_origin), 0, -1), sorted(by_origin.values(), key=len), strict=True):
        share = min(len(indices), (size - len(wanted)) // left)
        wanted.update(indices[((number - 1) * share + step) % len(indices)] for step in range(share))
    return wanted


def has_unseen_problems(run: Run, number: int) -> bool:
    if run.config.train.data:
        return True
    needed = 1 if run.config.search.tokens else round_size(run)
    return backlog_before(run, number).fresh + needed <= run.sets.get(TRAIN, 0)


def starting_round(run: Run, number: int) -> int:
    """The round whose weights round `number` builds on."""
    for stage in ("search", "train"):  # once settled, a later evaluation does not change it
        if manifest := run.get(number, stage):
            return int(manifest.details["start"])
    last, best, train = number - 1, run.best(up_to=number - 1), run.config.train
    if train.promotion == "latest" or best is None or best == last or last not in run.validation_scores():
        return last
    before, after = ([p.earned for p in run.predictions(n, evaluation_stage(VALIDATION))] for n in (best, last))
    change = paired_difference(before, after)
    return best if change.mean < 0 and change.p_value < train.promotion_alpha else last


def sampling_round(run: Run, number: int) -> int:
    """The round whose weights search round `number`. A reward model cannot sample."""
    offline = run.config.search.sampling == "offline" or run.config.train.definition.makes_judge
    return 0 if offline else starting_round(run, number)


def has_stalled(run: Run) -> bool:
    patience, best = run.config.flow.patience, run.best() or 0
    return patience is not None and sum(number > best for number in run.validation_scores()) >= patience
