"""IPO: a pair's margin is pulled to a fixed size, and not pushed up without end."""

from mcts_core.learning import losses
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.dpo import Settings, figures
from mcts_core.learning.objectives.objective import Objective


def _loss(batch: Batch, config: Settings) -> Figures:
    margin = batch.margin(1 if config.length_exponent is None else config.length_exponent)
    return figures(batch, config, margin, losses.ipo(margin, config.beta))


ipo = Objective(_loss, needs_reference=True, settings=Settings)
