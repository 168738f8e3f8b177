"""The `rollout` judge: a step is worth the mean outcome of finishing it several times."""

from dataclasses import replace

from pydantic import PositiveInt

from mcts_core.config.effects import Judges
from mcts_core.config.search import JudgeSettings, StepSettings
from mcts_core.engine import Engine, Sampling, together
from mcts_core.search.episodes import Episodes
from mcts_core.search.judges.judge import Assessment, Attempt, JudgeKind
from mcts_core.search.playing import Player
from mcts_core.search.steps import cut_at_new_question, sample_response
from mcts_core.search.tree import Node
from mcts_core.seeds import derive_seed
from mcts_core.text.prompts import Prompter


class Settings(JudgeSettings):
    rollouts: Judges[PositiveInt] = 4
    """Rollouts from each step."""


class RolloutJudge:
    """Finishes an unfinished response several times, and has those rollouts graded."""

    def __init__(self, engine: Engine, prompter: Prompter, config: StepSettings) -> None:
        self.engine = engine
        self.prompter = prompter
        self.config = config

    async def assess(self, attempt: Attempt) -> Assessment:
        if attempt.finished:
            return Assessment()
        assert attempt.labels is not None, "rollouts are graded against the answer"
        config = self.config
        stop = tuple(self.prompter.config.stop)
        room = self.prompter.room(attempt.prompt) - len(attempt.response)
        draws = [
            Sampling(derive_seed(attempt.seed, i), room, config.temperature, config.top_p, config.top_k, stop)
            for i in range(config.judge.narrowed_to(Settings).rollouts)
        ]
        before = attempt.response
        episodes = attempt.labels.episodes
        if episodes:
            return await self._with_tools(attempt, episodes, draws)
        samples = await sample_response(self.engine, self.prompter, attempt.prompt, before, draws, attempt.question.key)
        endings = [cut_at_new_question(sample, self.prompter, before) or sample for sample in samples]
        branches = [
            Node(e.tokens, e.logprobs, self.prompter.decode(e.tokens), e.finish, config.temperature) for e in endings
        ]
        await attempt.labels.mark([(before + node.tokens, node) for node in branches], self.prompter)
        cut = [Node(s.tokens, s.logprobs) for s, e in zip(samples, endings, strict=True) if s.tokens != e.tokens]
        return self._assessment(branches, cut, sum(len(sample.tokens) for sample in samples))

    async def _with_tools(self, attempt: Attempt, episodes: Episodes, draws: list[Sampling]) -> Assessment:
        """Assess an attempt whose rollouts may call tools, and so are played turn by turn."""
        assert attempt.labels is not None
        player = Player(self.engine, self.prompter, episodes, attempt.prompt)
        played = await together(player.to_the_end(attempt.response, draw, scored=True) for draw in draws)
        branches = [replace(nodes[-1], lead=nodes[:-1]) for nodes in played]
        responses = (attempt.response + [token for node in nodes for token in node.tokens] for nodes in played)
        await attempt.labels.mark(list(zip(responses, branches, strict=True)), self.prompter)
        return self._assessment(branches, [], player.sampled_tokens)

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
    lambda context: RolloutJudge(context.engine, context.prompter, context.config),
    Settings,
    needs_answer=True,
    settles=lambda settings: settings.rollouts > 1,
)
