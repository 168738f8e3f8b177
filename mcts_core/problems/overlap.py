"""Finding training problems that repeat a held-out one, exactly or nearly."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from mcts_core.problems.types import Problem, normalise

_TOKEN = re.compile(r"\w+|[-+*/^=<>]")
Trigram = tuple[str, ...]


def _trigrams(problem: Problem) -> set[Trigram]:
    found: set[Trigram] = set()
    for text in (problem.question, *problem.choices):  # apart, so that the order of options does not matter
        words = _TOKEN.findall(normalise(text))
        found.update(zip(words, words[1:], words[2:], strict=False) if len(words) > 2 else [tuple(words)])
    return found


class HeldOut:
    """An index of held-out problems.

    A set that is similar enough must share one of a problem's few rarest trigrams, so only those are indexed, and
    a look-up does not slow down as common phrases pile up.
    """

    def __init__(self, problems: Iterable[Problem], threshold: float) -> None:
        self.threshold = threshold
        self._problems = list(problems)
        self._keys = {problem.key: problem for problem in self._problems}
        self._groups = {problem.group: problem for problem in self._problems if problem.group}
        self._sets = [_trigrams(problem) for problem in self._problems]
        frequency = Counter(trigram for trigrams in self._sets for trigram in trigrams)
        self._index: defaultdict[Trigram, list[int]] = defaultdict(list)
        for number, trigrams in enumerate(self._sets):
            rarest = sorted(trigrams, key=lambda trigram: (frequency[trigram], trigram))
            for trigram in rarest[: len(rarest) - math.ceil(threshold * len(rarest) - 1e-9) + 1]:
                self._index[trigram].append(number)

    def match(self, problem: Problem) -> tuple[str, Problem] | None:
        """How `problem` overlaps the held-out set, and with which of its problems."""
        if same := self._keys.get(problem.key):
            return "matches a held-out problem", same
        if related := self._groups.get(problem.group):
            return "shares a group with a held-out problem", related
        trigrams = _trigrams(problem)
        for number in sorted({number for trigram in trigrams & self._index.keys() for number in self._index[trigram]}):
            shared = len(trigrams & self._sets[number])
            if shared >= self.threshold * (len(trigrams) + len(self._sets[number]) - shared):
                return "nearly matches a held-out problem", self._problems[number]
        return None
