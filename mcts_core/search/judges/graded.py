"""The `graded` judge: the policy grades a response from A to D, and the score is the expected grade's value."""

from mcts_core.config.effects import Judges
from mcts_core.search.judges import own_verdict
from mcts_core.search.judges.judge import Judge, JudgeContext, JudgeKind

INSTRUCTION = "Grade the proposed response with one letter: A (excellent), B (good), C (poor) or D (very poor)."


class Settings(own_verdict.Settings):
    grade_values: Judges[tuple[float, float, float, float]] = (-2, -1, 0, 1)
    """The values of the four grades, worst first."""


def _make(context: JudgeContext) -> Judge:
    values = context.config.judge.narrowed_to(Settings).grade_values
    return own_verdict.SelfJudge(context, INSTRUCTION, "Grade?", dict(zip("DCBA", values, strict=True)))


graded = JudgeKind(_make, Settings)
