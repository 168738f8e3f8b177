"""A run's training problems as of one round: those that it began with, and the changes of every intake since.

A problem's *number* is its line in the first training file, counted on through the files that intakes have added.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from infra.runs.ledger import Ledger
from infra.runs.manifest import Manifest
from mcts_core import records
from mcts_core.problems.splits import TRAIN
from mcts_core.problems.types import Problem

INTAKE = "intake"
PROBLEMS, KEYS, QUEUE = f"data/{TRAIN}.jsonl", "keys.txt", "queue.json"
Ranges = list[tuple[int, int]]  # numbers in some order, as runs that go from a start to before a stop


def as_ranges(numbers: Iterable[int]) -> Ranges:
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return [(start, stop) for start, stop in ranges]


def numbers_in(ranges: Ranges) -> list[int]:
    return [number for start, stop in ranges for number in range(start, stop)]


@dataclass(frozen=True)
class Queue:
    """The order in which the rounds from an intake on draw their problems."""

    order: Ranges
    """All problems that are now in the set. Those that no round has had come first."""
    unseen: int
    """How many those are."""
    unsolved: list[int] = field(default_factory=list)
    """The places in `order` of the problems that wait for a revisit."""
    seen_and_removed: Ranges = field(default_factory=list)
    """The problems that a round has had, and that are gone. One that comes back is not new."""


class TrainingSet:
    """The training problems that a round draws from."""

    def __init__(self, record: Ledger, number: int) -> None:
        """The set as of the round `number`, with that round's intake."""
        self._record = record
        intakes = (m for m in record.manifests.values() if m.stage == INTAKE and m.round <= number)
        self.stages: list[Manifest] = [record.require(0, "prepare"), *intakes]
        self.latest = self.stages[-1]
        """The stage that last changed the set."""
        self.size = int(self.latest.summary["sets"].get(TRAIN, 0))

    @functools.cached_property
    def queue(self) -> Queue:
        if self.latest.stage != INTAKE:
            return Queue([(0, self.size)], self.size)
        return records.load(Queue, self._record.fetch(self.latest, QUEUE).read_bytes())

    @property
    def next_number(self) -> int:
        """The number of the next problem to be added."""
        return sum(map(_lines_of, self.stages))

    def problems(self, numbers: Sequence[int]) -> Iterator[Problem]:
        """The problems with these numbers, in the order given."""
        wanted, lines, first = set(numbers), dict[int, bytes](), 0
        for stage in self.stages:
            stop = first + _lines_of(stage)
            last = max((number for number in wanted if first <= number < stop), default=None)
            if last is not None:
                with self._file(stage).open("rb") as file:
                    numbered = enumerate(islice(file, last - first + 1), first)
                    lines |= {number: line for number, line in numbered if number in wanted}
            first = stop
        return (records.load(Problem, lines[number]) for number in numbers)

    def ever(self) -> Iterator[Problem]:
        """Every problem that has been in the set, removed ones too, in the order of their numbers."""
        for stage in filter(_lines_of, self.stages):
            yield from records.read_lines(Problem, self._file(stage))

    def keys(self) -> Iterator[str]:
        """The keys of `ever()`, which are much quicker to read."""
        for stage in filter(_lines_of, self.stages):
            if stage.has(KEYS):
                yield from self._record.fetch(stage, KEYS).read_text().split()
            else:
                yield from (problem.key for problem in records.read_lines(Problem, self._file(stage)))

    def _file(self, stage: Manifest) -> Path:
        return self._record.fetch(stage, PROBLEMS)


def _lines_of(stage: Manifest) -> int:
    return int(stage.summary["stored"] if stage.stage == INTAKE else stage.summary["sets"].get(TRAIN, 0))


def write_keys(folder: Path, problems: Iterable[Problem]) -> None:
    """Write the keys of a stage's training problems into its folder."""
    (folder / KEYS).write_text("".join(f"{problem.key}\n" for problem in problems))
