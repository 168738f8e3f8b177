"""Which examples make up each update, and which rank runs which of them. Examples stay on disk until needed."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from infra.trainer.job import Job
from mcts_core import records
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.row_loss import example_count
from mcts_core.modelling.packing import cost, plan_rows, split
from mcts_core.seeds import derive_seed


class ExampleFile:
    """A file with one `ExampleGroup` a line, which is read by place."""

    def __init__(self, path: Path) -> None:
        self.path, self.offsets, self.sizes = path, [0], []
        with path.open("rb") as lines:
            for line in lines:
                self.offsets.append(self.offsets[-1] + len(line))
                self.sizes.append(records.load(ExampleGroup, line).size)

    def read(self, indices: list[int]) -> Iterator[ExampleGroup]:
        with self.path.open("rb") as lines:
            for index in indices:
                lines.seek(self.offsets[index])
                yield records.load(ExampleGroup, lines.readline())

    def batches(self, size: int, seed: int) -> list[list[int]]:
        """Shuffle the groups into batches of at least `size` examples. A small remainder joins the last batch."""
        order = list(range(len(self.sizes)))
        random.Random(seed).shuffle(order)
        batches: list[list[int]] = [[]]
        filled = 0
        for index in order:
            if filled >= size:
                batches.append([])
                filled = 0
            batches[-1].append(index)
            filled += self.sizes[index]
        if len(batches) > 1 and filled < size / 2:
            batches[-2].extend(batches.pop())
        return [batch for batch in batches if batch]

    def parts(self, count: int, seed: int) -> list[list[int]]:
        """Shuffle the groups into `count` batches of equal size, or into one each if there are fewer."""
        order = random.Random(seed).sample(range(len(self.sizes)), len(self.sizes))
        return [order[start::count] for start in range(min(count, len(order)))]


@dataclass(frozen=True, slots=True)
class Update:
    """The examples of one optimizer step: this rank's rows, and counts over all ranks."""

    rows: list[list[ExampleGroup]]
    examples: int
    ptx: int
    mean_length: float
    """The mean number of tokens in a trace, over all ranks."""


class Batches:
    """A round's examples, divided into updates. Every rank makes the same division.

    A batch keeps its members from one pass to the next, so that the reference model scores it only once.
    """

    def __init__(self, job: Job, examples: Path, rank: int, ranks: int) -> None:
        self.job, self.rank, self.ranks = job, rank, ranks
        self.file = ExampleFile(examples)
        size, updates = job.train.batch_size, job.train.updates
        self.members = self.file.parts(updates, job.seed) if updates else self.file.batches(size, job.seed)
        self.ptx = ExampleFile(job.ptx_examples) if job.ptx_examples and examples == job.examples else None

    def __len__(self) -> int:
        return len(self.members)

    def order(self) -> list[int]:
        """The batch of each update in the round."""
        rng = random.Random(derive_seed(self.job.seed, "epochs"))
        return [batch for _ in range(self.job.train.epochs) for batch in rng.sample(range(len(self)), len(self))]

    def load(self, number: int, packed: bool) -> Update:
        """Read the batch `number`, add any PTX examples, and lay out this rank's share of it in rows."""
        groups = list(self.file.read(self.members[number]))
        if self.ptx and (available := len(self.ptx.sizes)):
            rng = random.Random(derive_seed(self.job.seed, "lessons", number))
            drawn = rng.sample(range(available), min(available, self.job.train.ptx_batch_size))
            groups += [replace(group, traces=[], lessons=group.traces) for group in self.ptx.read(drawn)]
        examples, ptx = sum(map(example_count, groups)), sum(len(group.lessons) for group in groups)
        tokens = sum(trace.count * trace.scored for group in groups for trace in group.traces)
        if self.job.split_trees or not packed:
            groups = [part for group in groups for part in split(group, self.job.row_tokens, packed)]
        plan = plan_rows([cost(group, packed) for group in groups], self.job.row_tokens, self.ranks)
        rows = [[groups[index] for index in row] for row in plan[self.rank]]
        return Update(rows, examples, ptx, tokens / max(1, examples))
