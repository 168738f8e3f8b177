"""A judge that prefers short responses."""

from mcts_core import Attempt, JudgeContext


class Brevity:
    def __init__(self, context: JudgeContext, *, per_token: float = 0.01) -> None:
        self.per_token = per_token

    def assess(self, attempt: Attempt) -> float:
        return -self.per_token * len(attempt.response)
