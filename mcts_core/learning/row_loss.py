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


def example_count(bundle: ExampleGroup) -> int:
    """What a bundle's summed loss is averaged over."""
    return sum(trace.count for trace in bundle.traces) or len(bundle.pairs)


class RowLoss:
    """A config's loss, summed over a row's examples: `loss`, the PTX examples' `ptx_loss`, and figures to log."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config.own
        self._loss = loading.with_options(config.definition.loss, self.config.options, "train.options", "batch, config")

    def __call__(
        self, bundles: Sequence[ExampleGroup], scores: "Scores", baseline: Baseline, mean_length: float = 1
    ) -> Figures:
        batch, figures = Batch(bundles, scores, baseline, mean_length), {"loss": scores.scores.new_zeros(())}
        if counts := [trace.count for trace in batch.traces] or [1] * len(batch.pairs):
            found = self._checked(self._loss(batch, self.config), len(counts))
            figures = {name: (scores.scores.new_tensor(counts) * figure).sum() for name, figure in found.items()}
        return figures | {"ptx_loss": batch.ptx.nll.sum()}

    def _checked(self, result: Any, examples: int) -> Figures:
        figures = result if isinstance(result, dict) else {"loss": result}
        for name, figure in ({"loss": None} | figures).items():
            if (shape := getattr(figure, "shape", None)) != (examples,):
                found = type(figure).__name__ if shape is None else f"the shape {tuple(shape)}"
                raise PluginError(
                    f"train.objective {self.config.objective} must give a tensor with one `{name}` for each of the "
                    f"batch's {examples} examples, and gave {found}"
                )
        return figures
