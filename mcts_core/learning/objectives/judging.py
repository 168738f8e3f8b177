"""Objectives that train a judge: a model that scores answers."""

from mcts_core.config import TrainConfig
from mcts_core.learning import groups, losses, whole_tree
from mcts_core.learning.objectives import Objective
from mcts_core.learning.objectives.batch import Batch, Figures


def _reward_loss(batch: Batch, config: TrainConfig) -> Figures:
    margin = batch.chosen.logprobs[:, 0] - batch.rejected.logprobs[:, 0]  # this head gives one score, in column 0
    return {"loss": losses.dpo(margin, 1.0), "accuracy": margin > 0, "margin": margin}


def _value_loss(batch: Batch, config: TrainConfig) -> Figures:
    answers, shares = batch.answers, batch.weights
    odds = losses.log_odds(answers.logprobs, answers.values, answers.mask)
    cross_entropy = losses.dpo(odds, 1.0, smoothing=1 - shares)
    loss = cross_entropy + config.nll_weight * (shares == 1) * answers.nll
    return {"loss": loss, "value_loss": cross_entropy, "logprob": -answers.nll}


reward = Objective(_reward_loss, head="reward")
value = Objective(_value_loss, groups.each_tree(lambda tree, _: whole_tree.value_targets(tree)), head="value")
