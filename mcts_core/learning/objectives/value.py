"""A value model: it predicts whether the beginning of a response will end right."""

from mcts_core.learning import groups, losses, whole_tree
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.dpo import LikelihoodSettings
from mcts_core.learning.objectives.objective import Objective


def _loss(batch: Batch, config: LikelihoodSettings) -> Figures:
    """The cross-entropy of the predicted odds with each trace's target, plus `nll_weight`'s term where that is 1."""
    answers = batch.answers
    shares = batch.weights
    odds = losses.log_odds(answers.logprobs, answers.values, answers.mask)
    cross_entropy = losses.dpo(odds, 1.0, smoothing=1 - shares)
    loss = cross_entropy + config.nll_weight * (shares == 1) * answers.nll
    return {"loss": loss, "value_loss": cross_entropy, "logprob": -answers.nll}


value = Objective(
    _loss,
    groups.each_tree(lambda tree, _: whole_tree.value_targets(tree)),
    head="value",
    takes_shares=lambda config: True,
    settings=LikelihoodSettings,
)
