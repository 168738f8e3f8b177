"""The `rollout` judge: a step is worth the mean outcome of finishing it several times."""

from dataclasses import replace

from pydantic import PositiveInt

from mcts_core.config.effects import Judges
from mcts_core.config.search import JudgeSettings, StepSettings
from mcts_core.engine import Engine, Sampling
from mcts_core.search.judges.judge import Assessment, Attempt, JudgeKind
from mcts_core.search.playing import Player
from mcts_core.search.tree import Node
from mcts_core.seeds import derive_seed


class Settings(JudgeSettings):
    rollouts: Judges[PositiveInt] = 4
    """Rollouts from each step."""


class RolloutJudge:
    """Finishes an unfinished response several times, and has those rollouts graded."""

    def __init__(self, engine: Engine, config: StepSettings) -> None:
        self.engine = engine
        self.config = config

    async def assess(self, attempt: Attempt) -> Assessment:
        if attempt.finished:
            return Assessment()
        assert attempt.labels is not None, "rollouts are graded against the answer"
        config = self.config
        player = Player(self.engine, attempt.labels.episodes, attempt.prompt, scored=True)
        draws = [
            Sampling(derive_seed(attempt.seed, i), player.limit, config.temperature, config.top_p, config.top_k)
            for i in range(config.judge.narrowed_to(Settings).rollouts)
        ]
        played = await player.answers(attempt.steps, draws)
        await attempt.labels.mark([[*attempt.steps, *nodes] for nodes in played])
        branches = [replace(nodes[-1], lead=nodes[:-1]) for nodes in played]
        return self._assessment(branches, player.uncut, player.sampled_tokens)

    def _assessment(self, branches: list[Node], others: list[Node], sampled_tokens: int) -> Assessment:
        """Sum up the graded rollouts in `branches`. `others` are the uncut samples, which the tree only keeps."""
        config = self.config
        rollouts = [node.verdict == "correct" for node in branches if node.is_scored]
        share = sum(node.earned for node in branches) / max(1, len(rollouts))
        return Assessment(
            score=share,
            expected_outcome=share * config.outcome.right + (1 - share) * config.outcome.wrong if rollouts else 0,
            rollouts=rollouts,
            sampled_tokens=sampled_tokens,
            branches=branches + others,
        )


rollout = JudgeKind(
    lambda context: RolloutJudge(context.engine, context.config),
    Settings,
    needs_answer=True,
    settles=lambda settings: settings.rollouts > 1,
)
