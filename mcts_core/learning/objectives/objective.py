"""The record that describes an objective."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from mcts_core.config.train import TrainSettings
from mcts_core.learning.groups import TraceView
from mcts_core.learning.objectives.batch import Figures

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Objective:
    """One choice of `train.objective`: its loss, what it trains on, and what it needs."""

    loss: Callable[..., "Tensor | Figures"]
    """The loss, which is called as `loss(batch, config, **options)`.

    It returns one number an example, alone or under "loss" beside figures to log.
    """
    trains_on: Literal["pairs"] | TraceView = "pairs"
    """What it learns from: pairs, or the weighted answers that this function reads off the trees."""
    needs_reference: bool | Callable[[Any], bool] = False
    """Whether the batch must hold the reference model's log-probabilities."""
    head: Literal["language", "critic", "value", "reward"] = "language"
    """What is trained beside the model: nothing, PPO's critic, a judge's value head, or in place of the language head,
    one that scores whole responses."""
    imitates: bool = False
    """Whether it can learn from any text, such as given instruction data and reference solutions."""
    takes_step_advantages: bool = False
    """Whether it can be given `train.group.of=tree`."""
    needs_right_answers: bool = False
    """Whether it learns only from right answers, and so nothing from prompts that only a judge can score."""
    settings: type[TrainSettings] = TrainSettings
    """The class of the settings that it reads, from the `config` that its loss and its view are given."""
    ignores: Callable[[Any], Collection[str]] = lambda config: ()
    """Names those of its settings that it has no use for under the given config."""
    teacher: Callable[[Any], str | None] | None = None
    """Names the model that takes the reference's place. Its scores are all that is learned from, so no label is."""
    on_policy: bool = False
    """Whether it is a policy gradient, whose answers are scored at the temperature at which they were sampled."""
    takes_shares: Callable[[Any], bool] = lambda config: False
    """Whether it needs rewards from 0 to 1. Those that have no threshold are then shares of the run's range."""

    @property
    def on_pairs(self) -> bool:
        return self.trains_on == "pairs"

    @property
    def makes_judge(self) -> bool:
        """Whether the model that it trains scores answers, and writes none."""
        return self.head in ("value", "reward")

    def conflict(self, config: Any) -> str | None:
        """Why it cannot be used with these settings, or None if it can."""
        if config.group.of == "tree" and not self.takes_step_advantages:
            return "train.group.of=tree needs train.objective=grpo"
        if config.data and not (self.on_pairs or self.imitates or self.makes_judge):
            return (
                f"train.objective={config.objective} learns from the model's own samples; remove train.data, or set "
                "train.objective to sft for instructions or to dpo for pairs"
            )
        if self.teacher and not self.teacher(config):
            return f"train.objective={config.objective} needs train.teacher"
        if self.head == "reward" and config.ptx_data:
            return "a reward model has no language head to train on train.ptx_data"
        return None
