"""What GRPO and PPO share: a clipped policy gradient on the model's own samples."""

from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat, PositiveFloat

from mcts_core.config.effects import Trains
from mcts_core.learning import groups, losses
from mcts_core.learning.objectives.batch import Batch, Figures

if TYPE_CHECKING:
    from torch import Tensor


class ClipSettings(groups.Settings):
    ratio_clip: Trains[PositiveFloat] = 0.2
    """GRPO and PPO clip the probability ratio to 1 plus or minus this."""
    kl_weight: Trains[NonNegativeFloat | None] = None
    """GRPO's KL term, by default 0, and PPO's per-token penalty, by default 0.02."""


def surrogate(batch: Batch, config: ClipSettings, advantages: "Tensor", extra_clip: float = 0) -> Figures:
    """The clipped policy-gradient loss of each trace, with the figures to log.

    A token that the search forced has a ratio of 1. It is imitated if it paid, and never pushed down, since the model
    did not take it.
    """
    answers = batch.answers
    forced = batch.forced
    old = answers.logprobs.detach().where(forced, batch.sampled_logprobs)
    advantages = advantages.clamp(min=0).where(forced, advantages)
    loss = losses.clipped_policy(answers.logprobs, old, advantages, answers.mask, config.ratio_clip, extra_clip)
    ratio = (answers.logprobs.detach() - old).exp()
    too_far = (ratio > 1 + config.ratio_clip + extra_clip).where(advantages > 0, ratio < 1 - config.ratio_clip)
    clipped = losses.masked_mean((too_far & (advantages != 0)).float(), answers.mask)
    figures = {"loss": loss, "logprob": -answers.nll, "clipped_share": clipped}
    if batch.baseline.reference is not None:
        figures["kl"] = losses.kl_estimate(answers.logprobs, answers.reference, answers.mask & ~forced)
    return figures
