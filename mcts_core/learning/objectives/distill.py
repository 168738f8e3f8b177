"""Learning from a teacher: each token that the model wrote is made as likely as a larger model finds it."""

from mcts_core.config.effects import Trains
from mcts_core.config.train import TrainSettings
from mcts_core.learning import groups, whole_tree
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.objective import Objective


class Settings(TrainSettings):
    teacher: Trains[str | None] = None
    """The model that `distill` learns from: a hub name, a folder or `RUN@ROUND`, with the same vocabulary."""


def _loss(batch: Batch, config: Settings) -> Figures:
    """Half the squared gap in log-probability, as a mean over the update's tokens.

    On sampled tokens its gradient is that of the KL divergence to the teacher. On greedy or forced ones, and after
    earlier updates, it still pulls only towards the teacher's value, so it needs no ratio and no clip.
    """
    gap = batch.answers.logprobs - batch.answers.reference
    return {"loss": gap.square().sum(-1) / 2 / batch.mean_length, "divergence": gap.sum(-1) / batch.mean_length}


distill = Objective(
    _loss,
    groups.each_tree(lambda tree, _: whole_tree.every_token(tree)),
    needs_reference=True,
    teacher=lambda config: config.teacher,
    settings=Settings,
    ignores=lambda config: ["reference"],
)
