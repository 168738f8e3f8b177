"""Sampling turn after turn, with whatever answers the model between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mcts_core.engine import Engine, Sample, Sampling, Tokens, together
from mcts_core.search.episodes.base import Episodes, Steps
from mcts_core.search.steps import cut_at_new_question, sample_response
from mcts_core.search.tree import Node, tokens_of
from mcts_core.seeds import derive_seed


@dataclass
class Player:
    """Plays episodes to their end: it samples the model's turns, and has `episodes` answer them."""

    engine: Engine
    episodes: Episodes
    prompt: Tokens
    scored: bool
    """Whether the episodes will be graded, so that each should be asked for its reward as soon as it ends."""
    sampled_tokens: int = 0
    """How many tokens it has sampled so far, in all its episodes."""
    uncut: list[Node] = field(default_factory=list)
    """The first turns that were cut at a new question, as they were sampled."""

    def __post_init__(self) -> None:
        self.prompter = self.episodes.prompter
        self.limit = self.prompter.room(self.prompt)

    async def answers(self, steps: Steps, draws: Sequence[Sampling]) -> list[list[Node]]:
        """For each draw, the nodes from `steps` to the episode's end. The first turns are sampled in one batch."""
        if self.episodes.is_waiting(steps):
            return await together(self.to_the_end(steps, draw) for draw in draws)
        drawn = await self._sample(steps, draws)
        kept = [cut_at_new_question(sample, self.prompter, tokens_of(steps)) or sample for sample in drawn]
        self.uncut += [Node(a.tokens, a.logprobs) for a, b in zip(drawn, kept, strict=True) if a.tokens != b.tokens]

        async def played(sample: Sample, draw: Sampling) -> list[Node]:
            first = self._node(steps, sample, draw)
            return [first, *await self.to_the_end([*steps, first], draw)]

        return await together(map(played, kept, draws))

    async def to_the_end(self, steps: Steps, draw: Sampling) -> list[Node]:
        """The nodes that follow `steps`, up to the end of the episode.

        Each turn is drawn like `draw`, with a seed that follows from its place.
        """
        path = list(steps)
        with self.episodes.rollout(steps) as rollout:
            while not (path and path[-1].ending):
                if self.episodes.is_waiting(path):
                    path.append(await self.episodes.answer(rollout, path, self.limit))
                else:
                    path.append(await self._turn(path, draw))
            await self.episodes.conclude(rollout, path, self.scored)
        return path[len(steps) :]

    async def _turn(self, steps: Steps, draw: Sampling) -> Node:
        before = tokens_of(steps)
        [drawn] = await self._sample(steps, [replace(draw, seed=derive_seed(draw.seed, len(before)))])
        cut = cut_at_new_question(drawn, self.prompter, before)
        node = self._node(steps, cut if cut and cut.tokens else drawn, draw)
        node.alternatives = drawn.alternatives[: len(node.tokens)]
        return node

    async def _sample(self, steps: Steps, draws: Sequence[Sampling]) -> list[Sample]:
        """Sample what follows `steps`, within the limits that the episode has there."""
        room, stop = self.episodes.room(steps, self.limit), self.episodes.stop(steps)
        limited = [replace(draw, max_tokens=room, stop=stop) for draw in draws]
        key = self.episodes.question.key
        samples = await sample_response(self.engine, self.prompter, self.prompt, tokens_of(steps), limited, key)
        self.sampled_tokens += sum(len(sample.tokens) for sample in samples)
        self.episodes.counts["turns"] += len(draws)
        return samples

    def _node(self, steps: Steps, sample: Sample, draw: Sampling) -> Node:
        node = Node(sample.tokens, sample.logprobs, self.prompter.decode(sample.tokens), temperature=draw.temperature)
        path = [*steps, node]
        node.ending = self.episodes.ending(path, self.limit)
        if not self.episodes.goes_on(path):
            node.ending = sample.finish
        return node
