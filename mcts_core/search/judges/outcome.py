"""No opinion of steps, so that only final answers give values."""

from mcts_core.search.judges.judge import Assessment, Attempt, JudgeKind


class OutcomeJudge:
    async def assess(self, attempt: Attempt) -> Assessment:
        return Assessment()


outcome = JudgeKind(lambda context: OutcomeJudge(), needs_answer=True)
