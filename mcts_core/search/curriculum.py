"""Which problems a round takes. A problem is known here by its place in the frozen order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Backlog:
    """Where the frozen order goes on, and the places in it of the problems that were left unsolved, oldest first."""

    fresh: int
    """The place of the next problem that is no revisit. Past the end of the order, it counts on."""
    unsolved: list[int]

    def draw(self, size: int, total: int, revisit_share: float) -> Iterator[tuple[int, bool]]:
        """Yield the places of a round's problems, each with whether it is a revisit.

        Revisits are spread evenly, so that a round may end anywhere.
        """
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

    def after(self, solved: Sequence[bool], total: int, revisit_share: float) -> "Backlog":
        """The backlog that a round leaves. `solved` has an entry for each problem that it drew."""
        drawn = list(self.draw(len(solved), total, revisit_share))
        failed = [
            place % total for (place, _), success in zip(drawn, solved, strict=True) if revisit_share and not success
        ]
        fresh = max((place + 1 for place, revisit in drawn if not revisit), default=self.fresh)
        return Backlog(fresh, self.unsolved[sum(revisit for _, revisit in drawn) :] + failed)


def balanced(origins: Sequence[Sequence[int]], sizes: Sequence[int]) -> Iterator[set[int]]:
    """The places that each of some rounds of these sizes takes, with an equal share from each origin.

    A small origin fills its share by going round; what it cannot fill, others do.
    """
    gone = Counter[int]()
    for size in sizes:
        wanted = set[int]()
        for rank, places in enumerate(sorted(origins, key=len)):
            share = min(len(places), (size - len(wanted)) // (len(origins) - rank))
            wanted.update(places[(gone[rank] + step) % len(places)] for step in range(share))
            gone[rank] += share
        yield wanted
