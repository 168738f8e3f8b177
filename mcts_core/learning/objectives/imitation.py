"""Objectives that raise the likelihood of good answers."""

from mcts_core.config import TrainConfig
from mcts_core.learning import groups, losses, whole_tree
from mcts_core.learning.objectives import Objective
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.preference import dpo_loss


def _weighted_likelihood(batch: Batch, config: TrainConfig) -> Figures:
    return {"loss": batch.weights * batch.answers.nll, "logprob": -batch.answers.nll}


def _with_contrast(batch: Batch, config: TrainConfig) -> Figures:
    """The right answers' likelihood, and a contrast at each fork, which the row's answers share."""
    figures = _weighted_likelihood(batch, config)
    if not batch.pairs:
        return figures
    if config.contrast == "dpo":
        contrasts = dpo_loss(batch, config)["loss"]
    else:
        contrasts = losses.dpo(batch.chosen.logprobs[:, 0] - batch.rejected.logprobs[:, 0], 1.0)
    share = (contrasts.sum() / len(batch.traces)).expand(len(batch.traces))
    return figures | {"loss": figures["loss"] + config.contrast_weight * share, "contrast": share}


sft = Objective(_weighted_likelihood, groups.best, imitates=True)
rwr = Objective(_weighted_likelihood, groups.rewarded)
tree = Objective(
    _with_contrast,
    groups.each_tree(whole_tree.right_answers),
    lambda config: config.contrast == "dpo",
    needs_right_answers=True,
)
