"""Merging siblings that say the same thing."""

import asyncio
import re
import threading
from collections.abc import Callable
from typing import Any

from mcts_core.config import MergeConfig
from mcts_core.config.data import Kind
from mcts_core.modelling.threads import on_passing_thread
from mcts_core.search.tree import Node

Similarity = Callable[[str, str], float]
_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion dozen "
    "half third quarter twice double triple plus minus times divided add added subtract subtracted multiply "
    "multiplied divide sum difference product more less fewer not no yes true false"
)
_SUBSTANCE = re.compile(
    r"\d+(?:[.,]\d+)*|[-+*/^=<>%!×÷−±≤≥≠√()\[\]]|\\[a-zA-Z]+|\b[A-Za-z]\b(?<!\ba)|(?i:\b(?:{})\b)".format(
        _WORDS.replace(" ", "|")
    )
)


def substance(text: str, choices: tuple[str, ...] = ()) -> list[str]:
    """A step's numbers, operators, variables and options, in order.

    BERTScore rates a wrong number above a right paraphrase, so similarity alone would merge the best pairs.
    """
    lowered = text.casefold()
    places = ((lowered.rfind(choice.casefold()), choice) for choice in choices)
    named = sorted((place, choice) for place, choice in places if place >= 0)
    return _SUBSTANCE.findall(text) + [choice for _, choice in named]


class BertSimilarity:
    """Rates how alike two texts are, by BERTScore F1. The encoder loads on first use, which many rounds never reach."""

    def __init__(self, config: MergeConfig) -> None:
        self.config = config
        self._scorer: Any = None
        self._lock = threading.Lock()

    def __call__(self, first: str, second: str) -> float:
        with self._lock:
            if self._scorer is None:
                from bert_score import BERTScorer

                self._scorer = BERTScorer(
                    model_type=self.config.model, num_layers=self.config.layer, device="cpu", nthreads=0
                )
            # bert-score crashes on blank text, and ignores what lies past the encoder's limit.
            tokenizer = self._scorer._tokenizer
            if any(not 0 < len(tokenizer.tokenize(text)) < tokenizer.model_max_length - 2 for text in (first, second)):
                return 0.0
            return float(self._scorer.score([first], [second])[2])


class Merger:
    """Merges the candidates for a step that say the same thing, so that the search does not try one step twice."""

    def __init__(self, config: MergeConfig, similarity: Similarity | None = None) -> None:
        self.threshold = config.threshold
        self.similarity = similarity or BertSimilarity(config)

    async def merge(self, candidates: list[Node], kind: Kind, choices: tuple[str, ...] = ()) -> list[Node]:
        """Keep the first of each set of duplicates, and count the others on it."""
        kept: list[Node] = []
        for candidate in candidates:
            for other in kept:
                if await self._same(other, candidate, kind, choices):
                    other.count += 1
                    break
            else:
                kept.append(candidate)
        return kept

    async def _same(self, first: Node, second: Node, kind: Kind, choices: tuple[str, ...]) -> bool:
        """Whether two candidates are duplicates: they end alike, and are equal, or similar with the same substance."""
        if first.ending != second.ending:
            return False
        if first.text == second.text:
            return True
        if self.threshold is None or kind in ("code", "program"):  # in code, any character can matter
            return False
        if substance(first.text, choices) != substance(second.text, choices):
            return False
        return await asyncio.to_thread(on_passing_thread, self.similarity, first.text, second.text) > self.threshold
