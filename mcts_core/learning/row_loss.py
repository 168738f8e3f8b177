"""A config's loss on one row of examples."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mcts_core.config.methods import TrainConfig
from mcts_core.errors import PluginError
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.objectives.batch import Baseline, Batch, Figures
from mcts_core.plugins import loading

if TYPE_CHECKING:
    from mcts_core.modelling.scoring import Scores


def example_count(group: ExampleGroup) -> int:
    """How many examples a group counts for when the loss is averaged. A trace counts as often as it was sampled."""
    return sum(trace.count for trace in group.traces) or len(group.pairs)


class RowLoss:
    """Computes a config's loss, summed over the examples of one row, which is one forward pass.

    A call returns `loss`, the PTX examples' `ptx_loss`, and figures to log.
    """

    def __init__(self, config: TrainConfig) -> None:
        self.config = config.own
        self._loss = loading.with_options(config.definition.loss, self.config.options, "train.options", "batch, config")

    def __call__(
        self, groups: Sequence[ExampleGroup], scores: "Scores", baseline: Baseline, mean_length: float = 1
    ) -> Figures:
        batch = Batch(groups, scores, baseline, mean_length)
        figures = {"loss": scores.scores.new_zeros(())}
        counts = [trace.count for trace in batch.traces] or [1] * len(batch.pairs)
        if counts:
            found = self._checked(self._loss(batch, self.config), len(counts))
            figures = {name: (scores.scores.new_tensor(counts) * figure).sum() for name, figure in found.items()}
        return figures | {"ptx_loss": batch.ptx.nll.sum()}

    def _checked(self, result: Any, examples: int) -> Figures:
        """What a loss returned, as figures by name. Raises `PluginError` unless each has one number an example."""
        figures = result if isinstance(result, dict) else {"loss": result}
        for name, figure in ({"loss": None} | figures).items():
            shape = getattr(figure, "shape", None)
            if shape != (examples,):
                found = type(figure).__name__ if shape is None else f"the shape {tuple(shape)}"
                raise PluginError(
                    f"train.objective {self.config.objective} must give a tensor with one `{name}` for each of the "
                    f"batch's {examples} examples, and gave {found}"
                )
        return figures
