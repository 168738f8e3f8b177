"""The ways to answer a question under evaluation. None of them is handed the right answer."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from mcts_core.config import EvalConfig, EvalMode
from mcts_core.engine import Sampling, Tokens, together
from mcts_core.grading.grader import stated_answer
from mcts_core.grading.verdict import Written
from mcts_core.problems.types import Question
from mcts_core.search.episodes import Episodes
from mcts_core.search.judges.judge import Attempt
from mcts_core.search.playing import Player
from mcts_core.search.searcher import Searcher
from mcts_core.search.steps import cut_at_new_question, sample_response
from mcts_core.search.tree import Node
from mcts_core.seeds import derive_seed
from mcts_core.text.prompts import Prompter


@dataclass(frozen=True, slots=True)
class Response:
    """One response that was generated for evaluation."""

    text: str
    length: int
    """How many tokens it has."""
    cut_off: bool
    """Whether a limit on tokens or turns ended it."""
    score: float | None = None
    """The judge's score, if it was judged."""
    tokens: Tokens = field(default_factory=list)
    """Its token ids, for a grader that asks for them, in this run or in a fork of it."""
    played: Annotated[Any, Field(exclude=True)] = field(default=None, compare=False)
    """The episode as its grader gets it, if it could call tools. It is not stored."""

    @property
    def written(self) -> Written:
        """The response as a grader gets it."""
        return self.played or Written(self.text, self.cut_off, self.tokens or None)


@dataclass(frozen=True, slots=True)
class Decoded:
    """All the responses to one question, and which of them is the prediction."""

    responses: list[Response]
    pick: int
    """The prediction's place in `responses`."""
    spent: int
    """How many tokens were sampled to get it, discarded ones included."""


async def decode(
    question: Question,
    mode: EvalMode,
    searcher: Searcher,
    config: EvalConfig,
    seed: int,
    episodes: Episodes | None = None,
) -> Decoded:
    """Answer one question in the given mode, and pick the prediction.

    `searcher` carries the engine, the prompter and the judge for every mode. No choice here sees a reward.
    """
    prompter = searcher.prompter
    prompt = prompter.prompt(question)
    room = prompter.room(prompt)
    if room <= 0:
        return Decoded([Response("", 0, cut_off=True)], 0, 0)
    if mode == "search" and episodes and not episodes.toolset.repeats:
        mode = "best_of_n"  # which is all that a search can do there
    if mode == "search":
        tree = await searcher.blind(question, seed, episodes)
        response = await _response(tree.response(tree.final), tree.final, prompter, episodes)
        return Decoded([replace(response, score=tree.final.score)], 0, tree.sampled_tokens)

    count, temperature = (1, 0.0) if mode == "greedy" else (config.samples, config.temperature)
    stop = tuple(prompter.config.stop)
    draws = [Sampling(derive_seed(seed, question.key, i), room, temperature, stop=stop) for i in range(count)]
    responses, spent = await _drawn(question, prompt, draws, searcher, episodes)
    if mode == "best_of_n" or question.kind == "open":
        # Equal responses are judged once: it is cheaper, and rounding cannot then rank one above its twin.
        distinct = list(map(list, dict.fromkeys(tuple(response.tokens) for response in responses)))
        attempts = (
            Attempt(question, prompt, t, True, observed=episodes.observed(t) if episodes else ()) for t in distinct
        )
        judged = await together(map(searcher.judge.assess, attempts))
        score_of = {tuple(t): assessment.score for t, assessment in zip(distinct, judged, strict=True) if assessment}
        responses = [replace(response, score=score_of.get(tuple(response.tokens))) for response in responses]
    return Decoded(responses, _best(responses) if mode == "best_of_n" else _majority(question, responses), spent)


async def _drawn(
    question: Question, prompt: Tokens, draws: list[Sampling], searcher: Searcher, episodes: Episodes | None
) -> tuple[list[Response], int]:
    """Sample a response for each draw. Returns them, and how many tokens were sampled."""
    engine = searcher.engine
    prompter = searcher.prompter
    if episodes:
        played = await together(_played(searcher, episodes, number, draw) for number, draw in enumerate(draws))
        return [response for response, _ in played], sum(spent for _, spent in played)
    drawn = await sample_response(engine, prompter, prompt, [], draws, question.key)
    samples = [cut_at_new_question(sample, prompter) or sample for sample in drawn]
    responses = [await _response(sample.tokens, Node(ending=sample.finish), prompter, None) for sample in samples]
    return responses, sum(len(sample.tokens) for sample in drawn)


async def _played(searcher: Searcher, shared: Episodes, number: int, draw: Sampling) -> tuple[Response, int]:
    """Play one whole episode. Returns its response, and how many tokens were sampled."""
    episodes = shared if shared.toolset.repeats else await shared.apart(number)
    prompt = searcher.prompter.prompt(episodes.question)
    if searcher.prompter.room(prompt) <= 0:
        episodes.give_way()
        return Response("", 0, cut_off=True), 0
    player = Player(searcher.engine, searcher.prompter, episodes, prompt)
    nodes = await player.to_the_end([], draw, scored=True)
    episodes.give_way()  # an episode that made no call and is not scored has never taken its process over
    tokens = [token for node in nodes for token in node.tokens]
    return await _response(tokens, nodes[-1], searcher.prompter, episodes), player.sampled_tokens


async def _response(tokens: Tokens, last: Node, prompter: Prompter, episodes: Episodes | None) -> Response:
    """The `Response` for these tokens, which end in the node `last`."""
    written = await episodes.written(tokens, last) if episodes else None
    return Response(prompter.text(tokens), len(tokens), last.is_cut_off, None, tokens, written)


def _best(responses: list[Response]) -> int:
    """The place of the response that the judge scores highest. Cut-off ones rank last, and unjudged ones next."""
    merits = [(not r.cut_off, r.score is not None, r.score or 0.0) for r in responses]
    return merits.index(max(merits))


def _majority(question: Question, responses: list[Response]) -> int:
    """The place of the first response that gives the most common answer."""
    answers = [None if response.cut_off else stated_answer(question, response.written.text) for response in responses]
    votes = Counter(filter(None, answers))
    return answers.index(votes.most_common(1)[0][0]) if votes else 0
