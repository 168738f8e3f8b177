"""Which examples make up each update, and which rank runs which of them. Examples stay on disk until needed."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from infra.trainer.job import Job
from mcts_core import records
from mcts_core.learning.examples import Bundle
from mcts_core.learning.row_loss import example_count
from mcts_core.modelling.packing import cost, plan_rows, split
from mcts_core.seeds import derive_seed


class BundleFile:
    def __init__(self, path: Path) -> None:
        self.path, self.offsets, self.sizes = path, [0], []
        with path.open("rb") as lines:
            for line in lines:
                self.offsets.append(self.offsets[-1] + len(line))
                self.sizes.append(records.load(Bundle, line).size)

    def read(self, indices: list[int]) -> Iterator[Bundle]:
        with self.path.open("rb") as lines:
            for index in indices:
                lines.seek(self.offsets[index])
                yield records.load(Bundle, lines.readline())

    def batches(self, size: int, seed: int) -> list[list[int]]:
        """Whole bundles, at least `size` examples a batch. A small remainder joins the last batch."""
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
        """`count` batches of as many bundles each, or one for each bundle if there are fewer."""
        order = random.Random(seed).sample(range(len(self.sizes)), len(self.sizes))
        return [order[start::count] for start in range(min(count, len(order)))]


@dataclass(frozen=True, slots=True)
class Batch:
    """This rank's rows, and the number of examples and lessons over all ranks."""

    rows: list[list[Bundle]]
    examples: int
    lessons: int
    mean_length: float
    """The mean number of tokens in a trace, over all ranks."""


class Batches:
    """The same on every rank. Batches keep their members across epochs, so the reference scores each once."""

    def __init__(self, job: Job, examples: Path, rank: int, ranks: int) -> None:
        self.job, self.rank, self.ranks = job, rank, ranks
        self.file = BundleFile(examples)
        size, updates = job.train.batch_size, job.train.updates
        self.members = self.file.parts(updates, job.seed) if updates else self.file.batches(size, job.seed)
        self.lessons = BundleFile(job.ptx_examples) if job.ptx_examples and examples == job.examples else None

    def __len__(self) -> int:
        return len(self.members)

    def order(self) -> list[int]:
        """The batch of each update in the round."""
        rng = random.Random(derive_seed(self.job.seed, "epochs"))
        return [batch for _ in range(self.job.train.epochs) for batch in rng.sample(range(len(self)), len(self))]

    def load(self, number: int, packed: bool) -> Batch:
        bundles = list(self.file.read(self.members[number]))
        if self.lessons and (available := len(self.lessons.sizes)):
            rng = random.Random(derive_seed(self.job.seed, "lessons", number))
            drawn = rng.sample(range(available), min(available, self.job.train.ptx_batch_size))
            bundles += [replace(bundle, traces=[], lessons=bundle.traces) for bundle in self.lessons.read(drawn)]
        examples, lessons = sum(map(example_count, bundles)), sum(len(bundle.lessons) for bundle in bundles)
        tokens = sum(trace.count * trace.scored for bundle in bundles for trace in bundle.traces)
        if self.job.split_trees or not packed:
            bundles = [part for bundle in bundles for part in split(bundle, self.job.row_tokens, packed)]
        plan = plan_rows([cost(bundle, packed) for bundle in bundles], self.job.row_tokens, self.ranks)
        rows = [[bundles[index] for index in row] for row in plan[self.rank]]
        return Batch(rows, examples, lessons, tokens / max(1, examples))
