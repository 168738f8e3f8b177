"""Finding training problems that repeat a held-out one: exactly, nearly, or with an instruction around one of them."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from os.path import commonprefix

import numpy
from scipy.sparse import csr_array

from mcts_core.problems.types import COPY_MARK, Problem, normalise

_TOKEN = re.compile(r"\w+|[-+*/^=<>]")
Trigram = tuple[str, ...]
Match = tuple[str, Problem] | None
BATCH = 256
MIN_WRAPPED_CHARS = 24
MIN_FRAME_WORDS, MIN_FRAMED_QUESTIONS = 12, 3
NEARLY = "nearly matches a held-out problem"
PAIRS_AT_ONCE = 1 << 16


@functools.lru_cache(BATCH)
def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(normalise(text))


def _words(text: str) -> str:
    return f" {' '.join(_tokens(text))} "


def _frames(problems: list[Problem]) -> dict[str, tuple[list[str], list[str], int]]:
    """By origin: the words that all its questions begin with, those that all end with, and how many differ."""
    by_origin = defaultdict[str, dict[str, list[str]]](dict)
    for problem in problems:
        by_origin[problem.origin][problem.question] = _tokens(problem.question)

    def shared(texts: list[list[str]], step: int) -> list[str]:
        return list(commonprefix([words[::step] for words in texts]))[::step] if len(texts) > 1 else []  # noqa: RUF071

    texts = {origin: list(found.values()) for origin, found in by_origin.items()}
    return {origin: (shared(found, 1), shared(found, -1), len(found)) for origin, found in texts.items()}


def _is_telling(words: str) -> bool:
    """Whether a question is long enough that another which holds it word for word is no accident."""
    return len(words) >= MIN_WRAPPED_CHARS and len(re.findall(r"[^\W\d]{2}", words)) >= 5


class HeldOut:
    """An index of held-out problems.

    Put all trigrams in one order, rarest first. Two sets that are similar enough must then share one of the first few
    of each, so only those are indexed and looked up, and a look-up does not slow down as common phrases pile up.
    """

    def __init__(self, problems: Iterable[Problem], threshold: float, trusts_situations: bool = False) -> None:
        """With `trusts_situations`, the situations alone say whether two similar questions are one task."""
        self.threshold, self._trusts_situations = threshold, trusts_situations
        self._problems = list(problems)
        frames = _frames(self._problems)
        # A long instruction around every question would make all of them nearly the same.
        common = [frame for frame in frames.values() if frame[2] >= MIN_FRAMED_QUESTIONS]
        self._heads = [head for head, _, _ in common if len(head) >= MIN_FRAME_WORDS]
        self._tails = [tail for _, tail, _ in common if len(tail) >= MIN_FRAME_WORDS]
        self._keys = {problem.task_key: problem for problem in self._problems}
        self._groups = {problem.group: problem for problem in self._problems if problem.group}
        sets = list(map(self._trigrams, self._problems))
        frequency = Counter(trigram for trigrams in sets for trigram in trigrams)
        self._ranks = {trigram: rank for rank, trigram in enumerate(sorted(frequency, key=frequency.__getitem__))}
        self._sizes, self._sets, rarest = self._matrices(sets)
        self._index, self._holders = rarest.T.tocsr(), self._sets.T.tocsr()
        # A question that stands whole inside another is found by its rarest trigram.
        self._texts, self._cores = [_words(problem.question) for problem in self._problems], []
        for problem in self._problems:
            (head, tail, _), words = frames[problem.origin], _tokens(problem.question)
            self._cores.append(f" {' '.join(words[len(head) : len(words) - len(tail)])} ")
        self._anchors: dict[int, list[int]] = defaultdict(list)
        for place, core in enumerate(self._cores):
            words = core.split()
            if _is_telling(core) and len(words) > 2:
                ranks = map(self._ranks.get, zip(words, words[1:], words[2:], strict=False))
                self._anchors[min((rank for rank in ranks if rank is not None), default=-1)].append(place)
        self._is_anchor = numpy.isin(numpy.arange(len(self._ranks)), list(self._anchors))

    def _trigrams(self, problem: Problem) -> set[Trigram]:
        asked = _tokens(problem.question)
        start = max((len(head) for head in self._heads if asked[: len(head)] == head), default=0)
        end = min((len(asked) - len(tail) for tail in self._tails if asked[-len(tail) :] == tail), default=None)
        found: set[Trigram] = set()
        for words in (asked[start:end] or asked, *map(_tokens, problem.choices)):  # so their order does not matter
            found.update(zip(words, words[1:], words[2:], strict=False) if len(words) > 2 else [tuple(words)])
        return found

    def _parted_by_context(self, first: Problem, second: Problem) -> bool:
        """As when one question is asked of two documents, or in two states of an environment."""
        mine, theirs = (problem.situation.partition(COPY_MARK)[0] for problem in (first, second))
        if mine and theirs and self._trusts_situations:
            return mine != theirs
        if mine and theirs and mine != theirs and normalise(first.question) == normalise(second.question):
            return True
        # With the same answer, only the preamble may be what differs.
        has_other_preamble = bool(first.earlier and second.earlier) and first.earlier != second.earlier
        return has_other_preamble and (not first.answer or first.answer != second.answer)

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
        sizes, sets, rarest = self._matrices(list(map(self._trigrams, problems)))
        found: dict[int, int] = {}
        candidates = numpy.array((rarest @ self._index).nonzero())
        for start in range(0, candidates.shape[1], PAIRS_AT_ONCE):
            mine, theirs = pairs = candidates[:, start : start + PAIRS_AT_ONCE]
            shared = (sets[mine] * self._sets[theirs]).sum(1)
            similar = shared >= self.threshold * (sizes[mine] + self._sizes[theirs] - shared)
            for place, other in pairs[:, similar].T.tolist():
                if not self._parted_by_context(problems[place], self._problems[other]):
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
            if alike and not self._parted_by_context(problems[place], self._problems[other]):
                found.setdefault(place, other)
        return found

    def matches(self, problems: Sequence[Problem]) -> Iterator[Match]:
        """For each problem: how it overlaps the held-out set, and with which of its problems."""
        for start in range(0, len(problems), BATCH):
            batch = problems[start : start + BATCH]
            near = self._near_matches(batch) if self._problems else {}
            for place, problem in enumerate(batch):
                if same := self._keys.get(problem.task_key):
                    yield "matches a held-out problem", same
                elif related := self._groups.get(problem.group):
                    yield "shares a group with a held-out problem", related
                else:
                    yield (NEARLY, self._problems[near[place]]) if place in near else None

    def match(self, problem: Problem) -> Match:
        return next(self.matches([problem]))

    def apart(self, problems: Sequence[Problem]) -> list[Problem]:
        """Those that match nothing."""
        return [problem for problem, match in zip(problems, self.matches(problems), strict=True) if not match]
