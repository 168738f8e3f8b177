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
from mcts_core.search.episodes.base import Episodes, Steps
from mcts_core.search.judges.judge import Attempt
from mcts_core.search.playing import Player
from mcts_core.search.searcher import Searcher
from mcts_core.search.tree import tokens_of
from mcts_core.seeds import derive_seed
from mcts_core.stretches import without_marks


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
    """The episode as its grader gets it. It is not stored."""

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


async def decode(episodes: Episodes, mode: EvalMode, searcher: Searcher, config: EvalConfig, seed: int) -> Decoded:
    """Answer one problem in the given mode, and pick the prediction.

    `searcher` carries the engine, the prompter and the judge for every mode. No choice here sees a reward.
    """
    question, prompt = episodes.question, episodes.prompt()
    room = searcher.prompter.room(prompt)
    if room <= 0:
        return Decoded([Response("", 0, cut_off=True)], 0, 0)
    if mode == "search" and not episodes.repeats:
        mode = "best_of_n"  # which is all that a search can do there
    if mode == "search":
        tree = await searcher.blind(episodes, seed)
        response = await _response(episodes, tree.path(tree.final))
        return Decoded([replace(response, score=tree.final.score)], 0, tree.sampled_tokens)

    count, temperature = (1, 0.0) if mode == "greedy" else (config.samples, config.temperature)
    draws = [Sampling(derive_seed(seed, question.key, i), room, temperature) for i in range(count)]
    batches = [draws] if episodes.repeats else [[draw] for draw in draws]
    played = await together(_play(searcher, episodes, number, batch) for number, batch in enumerate(batches))
    responses = [response for found, _ in played for response, _ in found]
    if mode == "best_of_n" or question.kind == "open":
        # Equal responses are judged once: it is cheaper, and rounding cannot then rank one above its twin.
        attempts = {tuple(response.tokens): attempt for found, _ in played for response, attempt in found}
        judged = await together(map(searcher.judge.assess, attempts.values()))
        score_of = {tokens: found.score for tokens, found in zip(attempts, judged, strict=True) if found}
        responses = [replace(response, score=score_of.get(tuple(response.tokens))) for response in responses]
    pick = _best(responses) if mode == "best_of_n" else _majority(question, responses)
    return Decoded(responses, pick, sum(spent for _, spent in played))


async def _play(
    searcher: Searcher, shared: Episodes, number: int, draws: list[Sampling]
) -> tuple[list[tuple[Response, Attempt]], int]:
    """Play a whole episode for each draw. Returns each as a response and for a judge, and the tokens sampled."""
    episodes = await shared.apart(number)
    question, prompt = episodes.question, episodes.prompt()
    if searcher.prompter.room(prompt) <= 0:
        episodes.give_way()
        return [(Response("", 0, cut_off=True), Attempt(question, prompt, [], True))], 0
    player = Player(searcher.engine, episodes, prompt, scored=True)
    paths = await player.answers([], draws)
    episodes.give_way()  # an episode that made no call and is not scored has never taken its process over
    found = [(await _response(episodes, path), Attempt.of(question, prompt, path)) for path in paths]
    return found, player.sampled_tokens


async def _response(episodes: Episodes, steps: Steps) -> Response:
    """The `Response` that these steps make."""
    text, tokens = episodes.prompter.text(tokens_of(steps)), without_marks(tokens_of(steps))
    return Response(text, len(tokens), steps[-1].is_cut_off, None, tokens, await episodes.written(steps))


def _best(responses: list[Response]) -> int:
    """The place of the response that the judge scores highest. Cut-off ones rank last, and unjudged ones next."""
    merits = [(not r.cut_off, r.score is not None, r.score or 0.0) for r in responses]
    return merits.index(max(merits))


def _majority(question: Question, responses: list[Response]) -> int:
    """The place of the first response that gives the most common answer."""
    answers = [None if response.cut_off else stated_answer(question, response.written.text) for response in responses]
    votes = Counter(filter(None, answers))
    return answers.index(votes.most_common(1)[0][0]) if votes else 0
