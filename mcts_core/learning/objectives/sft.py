"""Fine-tuning on each group's best answer, on reference solutions, or on given text."""

from mcts_core.config.train import TrainSettings
from mcts_core.learning import groups
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.objective import Objective


def weighted_likelihood(batch: Batch, config: TrainSettings) -> Figures:
    """The loss of imitation: each trace's mean negative log-likelihood, times its weight."""
    return {"loss": batch.weights * batch.answers.nll, "logprob": -batch.answers.nll}


sft = Objective(
    weighted_likelihood,
    groups.best,
    imitates=True,
    takes_shares=lambda config: config.group.reward_floor is None,
    settings=groups.Settings,
    ignores=lambda config: ["group.deviation"],
)
