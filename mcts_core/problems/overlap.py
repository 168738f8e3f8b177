"""Finding training problems that repeat a held-out one: exactly, nearly, or with an instruction around one of them."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from os.path import commonprefix

import numpy
from scipy.sparse import csr_array

from mcts_core.problems.types import Problem, normalise

_TOKEN = re.compile(r"\w+|[-+*/^=<>]")
Trigram = tuple[str, ...]
Match = tuple[str, Problem] | None
BATCH = 256
MIN_WRAPPED_CHARS = 24
PAIRS_AT_ONCE = 1 << 16


@functools.lru_cache(BATCH)
def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(normalise(text))


def _words(text: str) -> str:
    return f" {' '.join(_tokens(text))} "


def _without_frames(problems: list[Problem]) -> list[str]:
    """The questions' words, without those that all of one origin begin and end with."""
    texts, by_origin = [_words(problem.question).split() for problem in problems], defaultdict(list)
    for problem, words in zip(problems, texts, strict=True):
        by_origin[problem.origin].append(words)
    frames = {
        origin: [len(commonprefix([words[::step] for words in found])) * (len(found) > 1) for step in (1, -1)]  # noqa: RUF071
        for origin, found in by_origin.items()
    }
    cut = ((words, frames[problem.origin]) for problem, words in zip(problems, texts, strict=True))
    return [f" {' '.join(words[start : len(words) - end])} " for words, (start, end) in cut]


def _is_telling(words: str) -> bool:
    """Whether a question is long enough that another which holds it word for word is no accident."""
    return len(words) >= MIN_WRAPPED_CHARS and len(re.findall(r"[^\W\d]{2}", words)) >= 5


def _trigrams(problem: Problem) -> set[Trigram]:
    found: set[Trigram] = set()
    for text in (problem.question, *problem.choices):  # apart, so that the order of options does not matter
        words = _tokens(text)
        found.update(zip(words, words[1:], words[2:], strict=False) if len(words) > 2 else [tuple(words)])
    return found


def _parted_by_context(first: Problem, second: Problem) -> bool:
    """As when one question is asked of two documents. With the same answer, only the preamble may be what differs."""
    contexts = (first.earlier, second.earlier), (first.situation, second.situation)
    if not any(one and other and one != other for one, other in contexts):
        return False
    return not first.answer or first.answer != second.answer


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
        self._index, self._holders = rarest.T.tocsr(), self._sets.T.tocsr()
        # A question that stands whole inside another is found by its rarest trigram.
        self._texts, self._cores = [_words(p.question) for p in self._problems], _without_frames(self._problems)
        self._anchors: dict[int, list[int]] = defaultdict(list)
        for place, core in enumerate(self._cores):
            words = core.split()
            if _is_telling(core) and len(words) > 2:
                trigrams = zip(words, words[1:], words[2:], strict=False)
                self._anchors[min(map(self._ranks.__getitem__, trigrams))].append(place)
        self._is_anchor = numpy.isin(numpy.arange(len(self._ranks)), list(self._anchors))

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
                if not _parted_by_context(problems[place], self._problems[other]):
                    found[place] = min(other, found.get(place, other))
        return self._wrapped(problems, sizes, sets) | found

    def _wrapped(self, problems: Sequence[Problem], sizes: numpy.ndarray, sets: csr_array) -> dict[int, int]:
        """Likewise, where one question holds the other word for word, and the options are the same."""
        found, counts = dict[int, int](), numpy.diff(sets.indptr)
        rows, anchored = numpy.arange(len(problems)).repeat(counts), self._is_anchor[sets.indices]
        outer = [
            (place, other)
            for place, rank in zip(rows[anchored].tolist(), sets.indices[anchored].tolist(), strict=True)
            for other in self._anchors[rank]
        ]
        words = functools.cache(lambda place: _words(problems[place].question))
        hits = [(place, other) for place, other in outer if self._cores[other] in words(place)]
        for place in numpy.flatnonzero(counts == sizes).tolist():  # all its trigrams occur in held-out problems
            rarest = sets.indices[sets.indptr[place]]
            holders = self._holders.indices[self._holders.indptr[rarest] : self._holders.indptr[rarest + 1]].tolist()
            if _is_telling(words(place)):
                hits += [(place, other) for other in holders if words(place) in self._texts[other]]
        for place, other in hits:
            mine, theirs = ({*map(normalise, p.choices)} for p in (problems[place], self._problems[other]))
            alike = mine == theirs or not (mine and theirs)
            if alike and not _parted_by_context(problems[place], self._problems[other]):
                found.setdefault(place, other)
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
