"""An objective is one record: what it trains on, what it needs, and its loss.

Importing one does not import PyTorch, since a config and every stage ask what their objective needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from mcts_core.config import TrainConfig
from mcts_core.config.built_in import OBJECTIVES
from mcts_core.errors import PluginError
from mcts_core.learning import losses
from mcts_core.learning.examples import Bundle
from mcts_core.learning.groups import TraceView
from mcts_core.learning.objectives.batch import Baseline, Batch, Figures
from mcts_core.plugins import loading

if TYPE_CHECKING:
    from torch import Tensor

    from mcts_core.learning.scoring import Scores

__all__ = [
    "Baseline",
    "Batch",
    "Objective",
    "RowLoss",
    "estimate_advantages",
    "example_count",
    "objective_of",
    "row_loss",
]


@dataclass(frozen=True)
class Objective:
    loss: Callable[..., "Tensor | Figures"]
    """Called as `loss(batch, config, **options)`. It returns one number an example, alone or under "loss" beside
    figures to log."""
    trains_on: Literal["pairs"] | TraceView = "pairs"
    """Pairs, or the weighted answers that this function reads off the trees."""
    needs_reference: bool | Callable[[TrainConfig], bool] = False
    """Whether the batch must hold the reference model's log-probabilities."""
    head: Literal["language", "critic", "value", "reward"] = "language"
    """What is trained beside the model: nothing, PPO's critic, a judge's value head, or in place of the language head,
    one that scores whole responses."""
    imitates: bool = False
    """It learns from any text: given instruction data, and reference solutions."""
    takes_step_advantages: bool = False
    """It can be given `train.group.of=tree`."""
    needs_right_answers: bool = False
    """It learns nothing from prompts that only a judge can score."""

    @property
    def on_pairs(self) -> bool:
        return self.trains_on == "pairs"

    @property
    def makes_judge(self) -> bool:
        """What it trains scores answers, and writes none."""
        return self.head in ("value", "reward")

    def conflict(self, config: TrainConfig) -> str | None:
        """Why it cannot be used with these settings."""
        if config.group.of == "tree" and not self.takes_step_advantages:
            return "train.group.of=tree needs train.objective=grpo"
        if config.data and not (self.on_pairs or self.imitates or self.makes_judge):
            return (
                f"train.objective={config.objective} learns from the model's own samples; remove train.data, or set "
                "train.objective to sft for instructions or to dpo for pairs"
            )
        if self.head == "reward" and config.ptx_data:
            return "a reward model has no language head to train on train.ptx_data"
        return None


def objective_of(config: TrainConfig) -> Objective:
    """A bare function is taken for a loss on pairs, with a reference model."""
    found = loading.load(config.objective, "train.objective", OBJECTIVES)
    return found if isinstance(found, Objective) else Objective(found, needs_reference=True)


def example_count(bundle: Bundle) -> int:
    """What a bundle's summed loss is averaged over."""
    return sum(trace.count for trace in bundle.traces) or len(bundle.pairs)


class RowLoss:
    """A config's loss, summed over a row's examples: `loss`, the lessons' `ptx_loss`, and figures to log."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self._loss = loading.with_options(config.definition.loss, config.options, "train.options", "batch, config")

    def __call__(
        self, bundles: Sequence[Bundle], scores: "Scores", baseline: Baseline, mean_length: float = 1
    ) -> Figures:
        batch, figures = Batch(bundles, scores, baseline, mean_length), {"loss": scores.scores.new_zeros(())}
        if counts := [trace.count for trace in batch.traces] or [1] * len(batch.pairs):
            found = self._checked(self._loss(batch, self.config), len(counts))
            figures = {name: (scores.scores.new_tensor(counts) * figure).sum() for name, figure in found.items()}
        return figures | {"ptx_loss": batch.lessons.nll.sum()}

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


def row_loss(bundles: Sequence[Bundle], scores: "Scores", baseline: Baseline, config: TrainConfig) -> Figures:
    return RowLoss(config)(bundles, scores, baseline)


def estimate_advantages(bundles: Sequence[Bundle], scores: "Scores", baseline: Baseline, config: TrainConfig) -> None:
    """Fill in PPO's values, advantages and returns, from the critic as it stood when the round began."""
    batch, ppo = Batch(bundles, scores, baseline), config.ppo
    answers, old = batch.answers, batch.sampled_logprobs
    reference = old if baseline.reference is None else answers.reference
    rewards = losses.token_rewards(batch.weights, old, reference, answers.mask, config.kl_penalty, ppo.score_clip)
    baseline.values = answers.values
    baseline.advantages, baseline.returns = losses.gae(rewards, answers.values, answers.mask, ppo.gamma, ppo.gae_lambda)
