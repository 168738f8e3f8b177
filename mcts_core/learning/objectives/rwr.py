"""Reward-weighted regression: every answer is imitated as much as it earned."""

from mcts_core.learning import groups
from mcts_core.learning.objectives.objective import Objective
from mcts_core.learning.objectives.sft import weighted_likelihood

rwr = Objective(
    weighted_likelihood,
    groups.rewarded,
    takes_shares=lambda config: config.group.reward_floor is None,
    settings=groups.Settings,
    ignores=lambda config: ["group.deviation"],
)
