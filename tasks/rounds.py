"""What a round works on: which problems, which weights, and whether it should happen at all."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from mcts_core import records
from mcts_core.evaluation.statistics import paired_difference
from mcts_core.problems.splits import TRAIN, VALIDATION
from mcts_core.problems.types import Problem
from tasks.record import evaluation_stage
from tasks.run import Run


def round_size(run: Run) -> int:
    return min(run.config.search.problems, run.sets.get(TRAIN, 0))


def problems_of(run: Run, number: int) -> Iterator[Problem]:
    """The next stretch of the frozen order, after the warm start's; it wraps round when all have been seen."""
    file = run.fetch(run.require(0, "prepare"), f"data/{TRAIN}.jsonl")
    size, total = round_size(run), run.sets[TRAIN]
    if run.config.search.balance_origins:
        wanted = _balanced(run, number, size)
    else:
        start = (run.config.warm_start.problems + (number - 1) * size) % total
        wanted = {index % total for index in range(start, start + size)}
    with file.open("rb") as lines:
        for index, line in enumerate(islice(lines, max(wanted) + 1)):
            if index in wanted:
                yield records.load(Problem, line)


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
    return run.config.warm_start.problems + number * round_size(run) <= run.sets.get(TRAIN, 0)


def starting_round(run: Run, number: int) -> int:
    """The round whose weights round `number` builds on."""
    for stage in ("search", "train"):  # once settled, a later evaluation does not change it
        if manifest := run.get(number, stage):
            return int(manifest.details["start"])
    last, best, train = number - 1, run.best(up_to=number - 1), run.config.train
    if train.promotion == "latest" or best is None or best == last or last not in run.validation_scores():
        return last
    before, after = ([p.merit or 0.0 for p in run.predictions(n, evaluation_stage(VALIDATION))] for n in (best, last))
    change = paired_difference(before, after)
    return best if change.mean < 0 and change.p_value < train.promotion_alpha else last


def sampling_round(run: Run, number: int) -> int:
    """The round whose weights search round `number`. A reward model cannot sample."""
    offline = run.config.search.sampling == "offline" or run.config.train.objective == "reward"
    return 0 if offline else starting_round(run, number)


def has_stalled(run: Run) -> bool:
    patience, best = run.config.flow.patience, run.best() or 0
    return patience is not None and sum(number > best for number in run.validation_scores()) >= patience
