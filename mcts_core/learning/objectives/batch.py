"""What a loss is given: a row's examples, with the model's scores for their tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mcts_core.errors import PluginError
from mcts_core.learning import losses
from mcts_core.learning.examples import ExampleGroup

if TYPE_CHECKING:
    from torch import Tensor

    from mcts_core.modelling.scoring import Scores

Figures = dict[str, "Tensor"]


@dataclass(slots=True)
class Baseline:
    """What is computed once for a row, before any update. Shapes are those of its `Scores`."""

    reference: Tensor | None = None
    """The log-probabilities under the reference model, or under the teacher that takes its place."""
    values: Tensor | None = None
    """For PPO: the critic's value at each token."""
    advantages: Tensor | None = None
    """For PPO: each token's advantage."""
    returns: Tensor | None = None
    """For PPO: each token's return, which the critic learns to predict."""
    candidates: Tensor | None = None
    """A teacher's likeliest tokens at each position."""
    candidate_scores: Tensor | None = None
    """The teacher's log-probabilities of those tokens."""
    tempering: Tensor | None = None
    """What the sampling temperature adds to each log-probability. Engines report them as at a temperature of 1."""


class Scored:
    """The model's scores for some continuations, as [examples, tokens] tensors.

    Past each continuation's end, `mask` is false and the other tensors are 0.
    """

    def __init__(self, scores: Scores, baseline: Baseline, rows: slice) -> None:
        self.logprobs = scores.scores[rows]
        self.mask = scores.mask[rows]
        self._values = scores.values
        self._reference = baseline.reference
        self._rows = rows
        self._candidate_scores = scores.candidate_scores, baseline.candidate_scores

    @property
    def reference(self) -> Tensor:
        """The reference model's log-probabilities."""
        if self._reference is None:
            raise PluginError("the loss reads the reference model, so its Objective needs needs_reference=True")
        return self._reference[self._rows]

    @property
    def values(self) -> Tensor:
        """The output of the critic or the value head."""
        assert self._values is not None
        return self._values[self._rows]

    @property
    def at_teachers_tokens(self) -> tuple[Tensor, Tensor]:
        """The model's log-probabilities and the teacher's, as [examples, tokens, the teacher's likeliest there]."""
        own, teachers = self._candidate_scores
        assert own is not None and teachers is not None
        return own[self._rows], teachers[self._rows]

    @property
    def nll(self) -> Tensor:
        """Each continuation's mean negative log-likelihood."""
        return losses.nll(self.logprobs, self.mask)


class Batch:
    """The examples of one row, with the model's scores for their tokens.

    `chosen` and `rejected` hold the scores of `pairs`, `answers` those of `traces`, and `ptx` those of the supervised
    examples that are mixed in.
    """

    def __init__(
        self, groups: Sequence[ExampleGroup], scores: Scores, baseline: Baseline, mean_length: float = 1
    ) -> None:
        self.mean_length = mean_length
        """The mean number of tokens in a trace of the whole update, of which this row is a part."""
        self.pairs = [pair for group in groups for pair in group.pairs]
        self.traces = [trace for group in groups for trace in group.traces]
        self.baseline = baseline
        self._like = scores.scores
        sides = len(self.pairs)
        end = 2 * len(self.pairs) + len(self.traces)
        parts = (slice(sides), slice(sides, 2 * sides), slice(2 * sides, end), slice(end, None))
        self.chosen, self.rejected, self.answers, self.ptx = (Scored(scores, baseline, rows) for rows in parts)

    def margin(self, length_exponent: float = 0) -> Tensor:
        """The chosen side's log-ratio to the reference, minus the rejected side's.

        The tokens that both sides begin with say nothing about the preference, and do not count towards length.
        """
        shared = self._like.new_tensor([pair.shared for pair in self.pairs])
        won, lost = (
            losses.log_ratio(s.logprobs, s.reference, s.mask & (s.mask.cumsum(-1) > shared[:, None]), length_exponent)
            for s in (self.chosen, self.rejected)
        )
        return won - lost

    @property
    def smoothing(self) -> Tensor:
        """For each pair, the chance that its preference is wrong."""
        return self._like.new_tensor([pair.smoothing for pair in self.pairs])

    @property
    def weights(self) -> Tensor:
        """Each trace's reward or advantage."""
        return self._like.new_tensor([trace.weight for trace in self.traces])

    @property
    def sampled_logprobs(self) -> Tensor:
        """The traces' log-probabilities under the model that sampled them, at the temperature of `answers`."""
        width = self._like.shape[1]
        tempering = self.baseline.tempering
        stored = self._like.new_tensor([t.logprobs + [0.0] * (width - len(t.logprobs)) for t in self.traces])
        return stored if tempering is None else stored + tempering[2 * len(self.pairs) :][: len(self.traces)]

    @property
    def forced(self) -> Tensor:
        """Which of the traces' tokens the search chose."""
        forced = self.answers.mask.new_zeros(self.answers.mask.shape)
        for row, trace in enumerate(self.traces):
            if trace.forced:
                forced[row, trace.forced] = True
        return forced
