"""Finding training problems that repeat a held-out one, exactly or nearly."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat

import numpy
from scipy.sparse import csr_array

from mcts_core.problems.types import Problem, normalise

_TOKEN = re.compile(r"\w+|[-+*/^=<>]")
Trigram = tuple[str, ...]
Match = tuple[str, Problem] | None
BATCH = 256
PAIRS_AT_ONCE = 1 << 16


def _trigrams(problem: Problem) -> set[Trigram]:
    found: set[Trigram] = set()
    for text in (problem.question, *problem.choices):  # apart, so that the order of options does not matter
        words = _TOKEN.findall(normalise(text))
        found.update(zip(words, words[1:], words[2:], strict=False) if len(words) > 2 else [tuple(words)])
    return found


class HeldOut:
    """An index of held-out problems.

    Put all trigrams in one order, rarest first. Two sets that are similar enough must then share one of the first few
    of each, so only those are indexed and looked up, and a look-up does not slow down as common phrases pile up.
    """

    def __init__(self, problems: Iterable[Problem], threshold: float) -> None:
        self.threshold = threshold
        self._problems = list(problems)
        self._keys = {problem.key: problem for problem in self._problems}
        self._groups = {problem.group: problem for problem in self._problems if problem.group}
        sets = [_trigrams(problem) for problem in self._problems]
        frequency = Counter(trigram for trigrams in sets for trigram in trigrams)
        self._ranks = {trigram: rank for rank, trigram in enumerate(sorted(frequency, key=frequency.__getitem__))}
        self._sizes, self._sets, rarest = self._matrices(sets)
        self._index = rarest.T.tocsr()

    def _matrices(self, sets: Sequence[set[Trigram]]) -> tuple[numpy.ndarray, csr_array, csr_array]:
        """The sets' sizes, and two [sets, held-out trigrams] matrices: all that each set has, and its first few."""
        sizes = numpy.array([len(trigrams) for trigrams in sets], int)
        ranks = numpy.fromiter(map(self._ranks.get, chain.from_iterable(sets), repeat(-1)), int, sizes.sum())
        rows, known = numpy.arange(len(sets)).repeat(sizes), ranks >= 0
        whole = csr_array(
            (numpy.ones(known.sum(), "int32"), (rows[known], ranks[known])), (len(sets), len(self._ranks))
        )
        # A match shares this many trigrams at least, so the rarest of them has that many from it to the row's end.
        needed, counts = numpy.ceil(self.threshold * sizes - 1e-9), numpy.diff(whole.indptr)
        rarest = whole.copy()
        rarest.data *= numpy.arange(whole.nnz) <= (whole.indptr[1:] - needed).repeat(counts)
        rarest.eliminate_zeros()
        return sizes, whole, rarest

    def _near_matches(self, problems: Sequence[Problem]) -> dict[int, int]:
        """From a problem's place to that of the first held-out problem that is similar enough, if any is."""
        sizes, sets, rarest = self._matrices([_trigrams(problem) for problem in problems])
        found: dict[int, int] = {}
        candidates = numpy.array((rarest @ self._index).nonzero())
        for start in range(0, candidates.shape[1], PAIRS_AT_ONCE):
            mine, theirs = pairs = candidates[:, start : start + PAIRS_AT_ONCE]
            shared = (sets[mine] * self._sets[theirs]).sum(1)
            similar = shared >= self.threshold * (sizes[mine] + self._sizes[theirs] - shared)
            for place, other in pairs[:, similar].T.tolist():
                found[place] = min(other, found.get(place, other))
        return found

    def matches(self, problems: Sequence[Problem]) -> Iterator[Match]:
        """For each problem: how it overlaps the held-out set, and with which of its problems."""
        for start in range(0, len(problems), BATCH):
            batch = problems[start : start + BATCH]
            near = self._near_matches(batch) if self._problems else {}
            for place, problem in enumerate(batch):
                if same := self._keys.get(problem.key):
                    yield "matches a held-out problem", same
                elif related := self._groups.get(problem.group):
                    yield "shares a group with a held-out problem", related
                else:
                    yield ("nearly matches a held-out problem", self._problems[near[place]]) if place in near else None

    def match(self, problem: Problem) -> Match:
        return next(self.matches([problem]))

    def apart(self, problems: Sequence[Problem]) -> list[Problem]:
        """Those that match nothing."""
        return [problem for problem, match in zip(problems, self.matches(problems), strict=True) if not match]
