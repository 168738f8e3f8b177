"""Every right answer in a tree is imitated, and may be set against the wrong branches where it leaves them."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat

from mcts_core.config.effects import Changes, Selects, When
from mcts_core.learning import groups, losses, whole_tree
from mcts_core.learning.objectives import dpo
from mcts_core.learning.objectives.batch import Batch, Figures
from mcts_core.learning.objectives.objective import Objective
from mcts_core.learning.objectives.sft import weighted_likelihood

_WITH_CONTRAST = When("with `train.contrast`", lambda config: config.train.contrast != "none")


class Settings(dpo.Settings):
    contrast: Annotated[Literal["token", "dpo", "none"], Changes("pairs", "train")] = "none"
    """What `tree` adds where a right answer leaves a wrong branch: the odds of the one token against the other, or a
    DPO term on the two branches."""
    by_reward: Selects[bool] = True
    """Where a grader gives rewards, `tree` imitates each problem's best answer, and not all that count as correct."""
    contrast_weight: Annotated[NonNegativeFloat, Changes("train", when=_WITH_CONTRAST)] = 0.05
    """The weight of that term."""


def _loss(batch: Batch, config: Settings) -> Figures:
    """The right answers' likelihood, and a contrast at each fork, which the row's answers share."""
    figures = weighted_likelihood(batch, config)
    if not batch.pairs:
        return figures
    if config.contrast == "dpo":
        contrasts = dpo.loss(batch, config)["loss"]
    else:
        contrasts = losses.dpo(batch.chosen.logprobs[:, 0] - batch.rejected.logprobs[:, 0], 1.0)
    share = (contrasts.sum() / len(batch.traces)).expand(len(batch.traces))
    return figures | {"loss": figures["loss"] + config.contrast_weight * share, "contrast": share}


tree = Objective(
    _loss,
    groups.each_tree(lambda tree, config: whole_tree.right_answers(tree, config.contrast, config.by_reward)),
    needs_reference=lambda config: config.contrast == "dpo",
    needs_right_answers=True,
    settings=Settings,
    ignores=lambda config: () if config.contrast == "dpo" else ("beta", "length_exponent", "nll_weight"),
)
