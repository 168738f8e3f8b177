"""A data source: sums, made on the spot. Its rows have no answer column, since grader.py reads `total`."""

import random
from collections.abc import Iterator

from mcts_core import SourceRequest


def sums(request: SourceRequest, *, largest: int = 5) -> Iterator[dict[str, object]]:
    rng = random.Random(f"{request.seed} {request.split}")
    for _ in range(request.count or 500):
        start, gain, loss = rng.randint(10, 90), rng.randint(1, largest), rng.randint(1, largest)
        yield {"question": f"{start}+{gain}-{loss}", "total": start + gain - loss}
