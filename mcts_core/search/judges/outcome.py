"""The `outcome` judge has no opinion of steps, so that only final answers give values."""

from mcts_core.search.judges.judge import Assessment, Attempt, JudgeKind


class OutcomeJudge:
    """Gives every attempt an empty assessment."""

    async def assess(self, attempt: Attempt) -> Assessment:
        return Assessment()


outcome = JudgeKind(lambda context: OutcomeJudge(), needs_answer=True)
