"""PPO: a critic estimates each token's value, and advantages follow from its errors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat, PositiveFloat

from mcts_core.config.effects import Trains
from mcts_core.config.section import Fraction, Section
from mcts_core.learning import groups, losses
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.objectives.batch import Baseline, Batch, Figures
from mcts_core.learning.objectives.objective import Objective
from mcts_core.learning.objectives.policy_gradient import ClipSettings, surrogate

if TYPE_CHECKING:
    from mcts_core.modelling.scoring import Scores

KL_WEIGHT = 0.02


class PpoConfig(Section):
    gamma: Trains[Fraction] = 1
    """The discount."""
    gae_lambda: Trains[Fraction] = 0.95
    """GAE's lambda."""
    value_clip: Trains[PositiveFloat] = 0.2
    """How far a value may move from its estimate at the start of the round."""
    score_clip: Trains[PositiveFloat] = 10
    """Rewards are clipped to plus or minus this."""
    value_weight: Trains[NonNegativeFloat] = 0.1
    """The weight of the critic's loss."""


class Settings(ClipSettings):
    ppo: PpoConfig = PpoConfig()


def _kl_penalty(config: Settings) -> float:
    return KL_WEIGHT if config.kl_weight is None else config.kl_weight


def estimate_advantages(
    example_groups: Sequence[ExampleGroup], scores: "Scores", baseline: Baseline, config: Settings
) -> None:
    """Fill in PPO's values, advantages and returns, from the critic as it stood when the round began."""
    batch = Batch(example_groups, scores, baseline)
    ppo = config.ppo
    answers = batch.answers
    old = batch.sampled_logprobs
    reference = old if baseline.reference is None else answers.reference
    rewards = losses.token_rewards(batch.weights, old, reference, answers.mask, _kl_penalty(config), ppo.score_clip)
    baseline.values = answers.values
    baseline.advantages, baseline.returns = losses.gae(rewards, answers.values, answers.mask, ppo.gamma, ppo.gae_lambda)


def _loss(batch: Batch, config: Settings) -> Figures:
    """The clipped policy gradient on the advantages from `estimate_advantages`, plus the critic's loss."""
    before = batch.baseline
    answers = batch.answers
    ppo = config.ppo
    assert before.values is not None and before.advantages is not None and before.returns is not None
    figures = surrogate(batch, config, before.advantages)
    value_loss = losses.clipped_value(answers.values, before.values, before.returns, answers.mask, ppo.value_clip)
    return figures | {"loss": figures["loss"] + ppo.value_weight * value_loss, "value_loss": value_loss}


ppo = Objective(
    _loss,
    groups.every,
    lambda config: _kl_penalty(config) > 0,
    head="critic",
    on_policy=True,
    settings=Settings,
    ignores=lambda config: ["group.deviation", "group.reward_floor"],
)
