"""An objective: SimPO (arXiv 2405.14734), which compares mean log-probabilities and needs no reference model."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from mcts_core import Batch, Objective
from mcts_core.config import TrainConfig


def loss(batch: Batch, config: TrainConfig, *, gamma: float = 0.5) -> dict[str, Tensor]:
    margin = batch.rejected.nll - batch.chosen.nll
    return {"loss": -logsigmoid(config.beta * margin - gamma), "margin": margin}


simpo = Objective(loss, trains_on="pairs", needs_reference=False)
