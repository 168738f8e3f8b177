"""GRPO: an answer's advantage is how much more it earned than the others of its group."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeFloat

from mcts_core.config.effects import Trains
from mcts_core.learning import groups, whole_tree
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.objective import Objective
from mcts_core.learning.objectives.policy_gradient import ClipSettings, surrogate
from mcts_core.search.tree import Tree


class Settings(ClipSettings):
    ratio_clip_extra: Trains[NonNegativeFloat] = 0.08
    """GRPO's upper clip is higher by this, so that unlikely tokens can rise."""
    average_over: Trains[Literal["tokens", "answers"]] = "tokens"
    """GRPO's loss is a mean over all the tokens of an update, or over its answers, each a mean over its own tokens."""


def _loss(batch: Batch, config: Settings) -> Figures:
    """The clipped policy gradient on each trace's advantage, plus any KL term."""
    figures = surrogate(batch, config, batch.weights[:, None], config.ratio_clip_extra)
    loss = figures["loss"] + (config.kl_weight or 0) * figures.get("kl", 0.0)
    if config.average_over == "tokens":
        loss = loss * batch.answers.mask.sum(-1) / batch.mean_length
    return figures | {"loss": loss}


def _advantages(trees: Sequence[Tree], config: Settings) -> tuple[list[ExampleGroup], Counter[str]]:
    """The traces weighted by their advantages: within groups, or with `train.group.of=tree`, step by step."""
    by_step = groups.each_tree(lambda tree, _: whole_tree.step_advantages(tree))
    return (by_step if config.group.of == "tree" else groups.advantaged)(trees, config)


grpo = Objective(
    _loss,
    _advantages,
    lambda config: bool(config.kl_weight),
    takes_step_advantages=True,
    on_policy=True,
    takes_shares=lambda config: config.group.deviation == "mean",
    settings=Settings,
    ignores=lambda config: ["group.reward_floor"],
)
