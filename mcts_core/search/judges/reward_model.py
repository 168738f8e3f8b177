"""The `reward_model` judge values a response with a trained model, which never sees the reference solution."""

import math

from mcts_core.config.effects import Judges
from mcts_core.config.search import JudgeSettings
from mcts_core.config.section import Url
from mcts_core.search.judges.judge import Assessment, Attempt, JudgeKind, RewardScorer


class Settings(JudgeSettings):
    model: Judges[Url | None] = None
    """The reward model: a folder, a hub name, or a run trained with `train.objective=reward` or `value`."""


class RewardJudge:
    """A judge whose confidence is the sigmoid of a reward model's score."""

    def __init__(self, scorer: RewardScorer) -> None:
        self.scorer = scorer

    async def assess(self, attempt: Attempt) -> Assessment | None:
        score = await self.scorer.score(attempt)
        return None if score is None else Assessment(score=score, confidence=(1 + math.tanh(score / 2)) / 2)


reward_model = JudgeKind(
    lambda context: RewardJudge(context.open_reward_model(context.config.judge.model)),
    Settings,
    conflict=lambda settings: None if settings.model else "kind reward_model needs `model`",
)
