"""What a round works on: which problems, which weights, and whether it should happen at all."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from infra.runs.record import evaluation_stage
from infra.runs.run import Run
from mcts_core import records
from mcts_core.evaluation.summary import change_between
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


def _warm_started(run: Run) -> Sequence[int]:
    """The places in the frozen order of the problems that the warm start took."""
    return run.require(0, "train").details.get("taken") or range(run.config.warm_start.problems)


def _drawn(run: Run, number: int) -> int:
    """How many problems a finished round took. In a fork, that need not be what the config says."""
    if run.get(number, "search"):
        return int(run.summary(number, "search")["trees"])
    pairs = run.require(number, "pairs")
    return 0 if pairs.settings["train.data"] else int(pairs.summary["problems"])


def backlog_before(run: Run, number: int) -> Backlog:
    since = 0
    for earlier in reversed(range(1, number)):
        if (search := run.get(earlier, "search")) and BACKLOG in search.files:
            stored = records.load(Backlog, run.fetch(search, BACKLOG).read_bytes())
            revisits = run.config.searches and run.config.search.revisit_share
            return Backlog(stored.fresh + since, stored.unsolved if revisits else [])
        since += _drawn(run, earlier)
    return Backlog(len(_warm_started(run)) + since, [])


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
        taken = dict.fromkeys(place for place in _warm_started(run) if place < total)
        places = [*taken, *(place for place in range(total) if place not in taken)]
        drawn = backlog_before(run, number).draw(size, total, search.revisit_share)
        order = [places[place % total] for place, _ in drawn]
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
    origins, gone = sorted(by_origin.values(), key=len), Counter[int]()
    for count in [*(_drawn(run, earlier) for earlier in range(1, number)), size]:
        wanted: set[int] = set()
        for place, indices in enumerate(origins):
            share = min(len(indices), (count - len(wanted)) // (len(origins) - place))
            wanted.update(indices[(gone[place] + step) % len(indices)] for step in range(share))
            gone[place] += share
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
    change = change_between(*(run.predictions(each, evaluation_stage(VALIDATION)) for each in (best, last)))
    return best if change.mean < 0 and change.p_value < train.promotion_alpha else last


def sampling_round(run: Run, number: int) -> int:
    """The round whose weights search round `number`. A reward model cannot sample."""
    offline = run.config.search.sampling == "offline" or run.config.train.definition.makes_judge
    return 0 if offline else starting_round(run, number)


def has_stalled(run: Run) -> bool:
    patience, best = run.config.flow.patience, run.best() or 0
    return patience is not None and sum(number > best for number in run.validation_scores()) >= patience
