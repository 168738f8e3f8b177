"""Where a round's time went: its tokens a second, and the share in which neither the engine nor the trainer worked."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from infra.runs.ledger import Ledger
from infra.runs.manifest import Manifest

NEAR_ROUNDS = 3  # no stage of a round further away runs at the same time
Span = tuple[float, float]


def _extents(manifest: Manifest) -> Iterator[tuple[float, Span]]:
    """Yield the spans of time in which a stage ran, each with the start of the command that ran it.

    Of an attempt that was cut off, only the busy spans are known.
    """
    command, busy = manifest.details["taken_at"], manifest.details.get("busy", ())
    yield command, (max(manifest.time - manifest.seconds, command), manifest.time)
    yield from ((min(command, start), (start, end)) for start, end, _ in busy)


def _idle_seconds(span: Span, busy: list[list[float]]) -> float:
    """The seconds of `span` in which nothing computed. Within a busy span, pauses are taken to lie evenly."""
    inside = [each for each in busy if each[0] < span[1] and span[0] < each[1]]
    edges = sorted({*span, *(edge for each in inside for edge in each[:2] if span[0] < edge < span[1])})
    return sum(
        (right - left)
        * math.prod(max(0, 1 - work / (end - start)) for start, end, work in inside if start <= left and right <= end)
        for left, right in pairwise(edges)
    )


def pace(record: Ledger, number: int) -> dict[str, float]:
    """A round's seconds, sampled tokens a second, and idle share.

    They count from the start of its search to the commit of its training, without the pauses between commands. The
    result is empty for round 0, an unfinished round, and one from before these were recorded.
    """
    stages = list(filter(None, (record.get(number, name) for name in ("search", "pairs", "train"))))
    if not (number and stages and stages[-1].stage == "train" and all("taken_at" in m.details for m in stages)):
        return {}
    by_command: dict[float, list[float]] = defaultdict(list)
    for manifest in stages:
        for command, extent in _extents(manifest):
            by_command[command] += extent
    spans = [(min(edges), max(edges)) for edges in by_command.values()]
    near = (m for m in record.manifests.values() if abs(m.round - number) <= NEAR_ROUNDS)
    busy = [each for manifest in near for each in manifest.details.get("busy", ())]
    seconds = sum(end - start for start, end in spans)
    return {
        "seconds": seconds,
        "tokens_per_second": record.summary(number, "search").get("sampled_tokens", 0) / seconds,
        "idle_share": sum(_idle_seconds(span, busy) for span in spans) / seconds,
    }
