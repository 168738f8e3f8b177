"""The DPO family: make a pair's chosen side likelier than its rejected side, relative to a reference model."""

from typing import TYPE_CHECKING

from mcts_core.config import TrainConfig
from mcts_core.learning import losses
from mcts_core.learning.objectives import Objective
from mcts_core.learning.objectives.batch import Batch, Figures

if TYPE_CHECKING:
    from torch import Tensor


def _figures(batch: Batch, config: TrainConfig, margin: "Tensor", loss: "Tensor") -> Figures:
    chosen = batch.chosen
    return {
        "loss": loss + config.nll_weight * chosen.nll,
        "accuracy": margin > 0,
        "margin": margin,
        "chosen_logprob": -chosen.nll,
        "rejected_logprob": -batch.rejected.nll,
        "chosen_reference_logprob": losses.masked_mean(chosen.reference, chosen.mask),
    }


def dpo_loss(batch: Batch, config: TrainConfig) -> Figures:
    margin = batch.margin(config.length_exponent or 0)
    return _figures(batch, config, margin, losses.dpo(margin, config.beta))


def _cdpo_loss(batch: Batch, config: TrainConfig) -> Figures:
    margin = batch.margin(config.length_exponent or 0)
    return _figures(batch, config, margin, losses.dpo(margin, config.beta, batch.smoothing))


def _ipo_loss(batch: Batch, config: TrainConfig) -> Figures:
    margin = batch.margin(1 if config.length_exponent is None else config.length_exponent)
    return _figures(batch, config, margin, losses.ipo(margin, config.beta))


dpo = Objective(dpo_loss, needs_reference=True)
cdpo = Objective(_cdpo_loss, needs_reference=True)
ipo = Objective(_ipo_loss, needs_reference=True)
