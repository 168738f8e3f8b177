"""GRPO and PPO: clipped policy gradients on the model's own samples."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mcts_core.config import TrainConfig
from mcts_core.learning import groups, losses, whole_tree
from mcts_core.learning.examples import Bundle
from mcts_core.learning.objectives import Objective
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.search.tree import Tree

if TYPE_CHECKING:
    from torch import Tensor


def _surrogate(batch: Batch, config: TrainConfig, advantages: "Tensor", extra_clip: float = 0) -> Figures:
    """A forced token has a ratio of 1. It is imitated if it paid, and not pushed down, as it was not taken."""
    answers, forced = batch.answers, batch.forced
    old = answers.logprobs.detach().where(forced, batch.sampled_logprobs)
    advantages = advantages.clamp(min=0).where(forced, advantages)
    loss = losses.clipped_policy(answers.logprobs, old, advantages, answers.mask, config.ratio_clip, extra_clip)
    figures = {"loss": loss, "logprob": -answers.nll}
    if batch.baseline.reference is not None:
        figures["kl"] = losses.kl_estimate(answers.logprobs, answers.reference, answers.mask & ~forced)
    return figures


def _grpo_loss(batch: Batch, config: TrainConfig) -> Figures:
    figures = _surrogate(batch, config, batch.weights[:, None], config.ratio_clip_extra)
    loss = figures["loss"] + (config.kl_weight or 0) * figures.get("kl", 0.0)
    if config.average_over == "tokens":
        loss = loss * batch.answers.mask.sum(-1) / batch.mean_length
    return figures | {"loss": loss}


def _ppo_loss(batch: Batch, config: TrainConfig) -> Figures:
    before, answers, ppo = batch.baseline, batch.answers, config.ppo
    assert before.values is not None and before.advantages is not None and before.returns is not None
    figures = _surrogate(batch, config, before.advantages)
    value_loss = losses.clipped_value(answers.values, before.values, before.returns, answers.mask, ppo.value_clip)
    return figures | {"loss": figures["loss"] + ppo.value_weight * value_loss, "value_loss": value_loss}


def _advantages(trees: Sequence[Tree], config: TrainConfig) -> tuple[list[Bundle], Counter[str]]:
    by_step = groups.each_tree(lambda tree, _: whole_tree.step_advantages(tree))
    return (by_step if config.group.of == "tree" else groups.advantaged)(trees, config)


grpo = Objective(_grpo_loss, _advantages, lambda config: bool(config.kl_weight), takes_step_advantages=True)
ppo = Objective(_ppo_loss, groups.every, lambda config: config.kl_penalty > 0, head="critic")
