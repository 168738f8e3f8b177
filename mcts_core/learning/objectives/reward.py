"""A reward model: one score a response, trained to rank each pair's chosen side first."""

from mcts_core.config.train import TrainSettings
from mcts_core.learning import losses
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.objective import Objective


def _loss(batch: Batch, config: TrainSettings) -> Figures:
    margin = batch.chosen.logprobs[:, 0] - batch.rejected.logprobs[:, 0]  # this head gives one score, in column 0
    return {"loss": losses.dpo(margin, 1.0), "accuracy": margin > 0, "margin": margin}


reward = Objective(_loss, head="reward")
