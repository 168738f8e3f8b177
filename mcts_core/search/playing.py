"""Sampling turn after turn, with the tools' results between them."""

from dataclasses import dataclass, replace

from mcts_core.engine import Engine, Sampling, Tokens
from mcts_core.search.episodes import Episodes
from mcts_core.search.steps import cut_at_new_question, sample_response
from mcts_core.search.tree import Node
from mcts_core.seeds import derive_seed
from mcts_core.text.prompts import Prompter


@dataclass
class Player:
    """Plays episodes to their end: it samples the model's turns, and has `episodes` run their tool calls."""

    engine: Engine
    prompter: Prompter
    episodes: Episodes
    prompt: Tokens
    sampled_tokens: int = 0
    """How many tokens it has sampled so far, in all its episodes."""

    async def to_the_end(self, response: Tokens, draw: Sampling, scored: bool) -> list[Node]:
        """The turns and tool results that follow `response`, up to the end of its episode.

        Each turn is drawn like `draw`, with a seed that follows from its place. With `scored`, the environment is asked
        for its reward as soon as the episode ends.
        """
        room = self.prompter.room(self.prompt)

        async def write(before: Tokens) -> Node:
            own = replace(draw, seed=derive_seed(draw.seed, len(before)), max_tokens=room - len(before))
            key = self.episodes.question.key
            [drawn] = await sample_response(self.engine, self.prompter, self.prompt, before, [own], key)
            self.sampled_tokens += len(drawn.tokens)
            self.episodes.counts["turns"] += 1
            sample = cut_at_new_question(drawn, self.prompter, before)
            sample = sample if sample and sample.tokens else drawn
            node = Node(sample.tokens, sample.logprobs, self.prompter.decode(sample.tokens), sample.finish)
            node.temperature = draw.temperature
            node.alternatives = drawn.alternatives[: len(sample.tokens)]
            return node

        return await self.episodes.carry_on(response, write, room, scored)
