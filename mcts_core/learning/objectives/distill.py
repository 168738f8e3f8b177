"""Learning from a teacher: all along the model's own answers, its odds are brought closer to a larger model's."""

from mcts_core.config.effects import Trains
from mcts_core.config.train import TrainSettings
from mcts_core.learning import groups, losses, whole_tree
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.objective import Objective


class Settings(TrainSettings):
    teacher: Trains[str | None] = None
    """The model that `distill` learns from: a hub name, a folder or `RUN@ROUND`, with the same vocabulary."""


def _loss(batch: Batch, config: Settings) -> Figures:
    """The KL divergence from the teacher at each position, as a mean over tokens.

    That is the gap in log-probability that the model would show there on average. The gap at the one token that was
    sampled estimates the same, but so noisily that short runs drift away.
    """
    answers = batch.answers
    expected = losses.divergence(*answers.at_teachers_tokens) * answers.mask
    sampled = answers.logprobs - answers.reference
    return {"loss": expected.sum(-1) / batch.mean_length, "divergence": sampled.sum(-1) / batch.mean_length}


distill = Objective(
    _loss,
    groups.each_tree(lambda tree, _: whole_tree.every_token(tree)),
    needs_reference=True,
    teacher=lambda config: config.teacher,
    settings=Settings,
    ignores=lambda config: ["reference"],
)
