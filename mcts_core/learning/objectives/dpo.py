"""DPO: make a pair's chosen side likelier than its rejected side, relative to a reference model."""

from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat, PositiveFloat

from mcts_core.config.effects import Trains
from mcts_core.config.train import TrainSettings
from mcts_core.learning import losses
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor


class LikelihoodSettings(TrainSettings):
    nll_weight: Trains[NonNegativeFloat] = 0
    """The weight of the chosen step's mean negative log-likelihood."""


class Settings(LikelihoodSettings):
    beta: Trains[PositiveFloat] = 0.1
    """DPO's beta."""
    length_exponent: Trains[NonNegativeFloat | None] = None
    """Log-ratios are divided by length ** this. By default 1 under `ipo`, else 0."""


def figures(batch: Batch, config: Settings, margin: "Tensor", loss: "Tensor") -> Figures:
    """What a loss of the DPO family returns: `loss` plus the `nll_weight` term, and the figures to log."""
    chosen = batch.chosen
    return {
        "loss": loss + config.nll_weight * chosen.nll,
        "accuracy": margin > 0,
        "margin": margin,
        "chosen_logprob": -chosen.nll,
        "rejected_logprob": -batch.rejected.nll,
        "chosen_reference_logprob": losses.masked_mean(chosen.reference, chosen.mask),
    }


def loss(batch: Batch, config: Settings) -> Figures:
    """The DPO loss of each pair, with the figures to log."""
    margin = batch.margin(config.length_exponent or 0)
    return figures(batch, config, margin, losses.dpo(margin, config.beta))


dpo = Objective(loss, needs_reference=True, settings=Settings)
