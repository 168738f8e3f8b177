"""Conservative DPO, the paper's loss: a pair's label may be wrong, by as much as its visits say."""

from mcts_core.learning import losses
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.dpo import Settings, figures
from mcts_core.learning.objectives.objective import Objective


def _loss(batch: Batch, config: Settings) -> Figures:
    margin = batch.margin(config.length_exponent or 0)
    return figures(batch, config, margin, losses.dpo(margin, config.beta, batch.smoothing))


cdpo = Objective(_loss, needs_reference=True, settings=Settings)
