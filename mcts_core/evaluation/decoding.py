"""The ways to answer a question under evaluation. None of them is handed an answer."""

from collections import Counter
from dataclasses import dataclass, field

from mcts_core.config import EvalConfig, EvalMode
from mcts_core.engine import Sampling, Tokens, together
from mcts_core.grading.grader import stated_answer
from mcts_core.problems.types import Question
from mcts_core.search.judges.judge import Attempt
from mcts_core.search.searcher import Searcher
from mcts_core.search.steps import cut_at_new_question, sample_response
from mcts_core.seeds import derive_seed


@dataclass(frozen=True, slots=True)
class Response:
    text: str
    length: int
    cut_off: bool
    score: float | None = None
    tokens: Tokens = field(default_factory=list)
    """For a grader that asks for them, now or in a fork."""


@dataclass(frozen=True, slots=True)
class Decoded:
    """`responses[pick]` is the prediction. `spent` counts every token sampled to get it."""

    responses: list[Response]
    pick: int
    spent: int


async def decode(question: Question, mode: EvalMode, searcher: Searcher, config: EvalConfig, seed: int) -> Decoded:
    """`searcher` carries the engine, the prompter and the judge for every mode."""
    engine, prompter = searcher.engine, searcher.prompter
    prompt = prompter.prompt(question)
    if (room := prompter.room(prompt)) <= 0:
        return Decoded([Response("", 0, cut_off=True)], 0, 0)
    if mode == "search":
        tree = await searcher.blind(question, seed)
        tokens, last = tree.response(tree.final), tree.final
        response = Response(prompter.text(tokens), len(tokens), last.ending == "length", last.score, tokens)
        return Decoded([response], 0, tree.sampled_tokens)

    count, temperature = (1, 0.0) if mode == "greedy" else (config.samples, config.temperature)
    stop = tuple(prompter.config.stop)
    draws = [Sampling(derive_seed(seed, question.key, i), room, temperature, stop=stop) for i in range(count)]
    drawn = await sample_response(engine, prompter, prompt, [], draws, question.key)
    samples = [cut_at_new_question(sample, prompter) or sample for sample in drawn]
    scores: list[float | None] = [None] * count
    if mode == "best_of_n" or question.kind == "open":
        # Equal responses are judged once: it is cheaper, and rounding cannot then rank one above its twin.
        distinct = list(dict.fromkeys(tuple(sample.tokens) for sample in samples))
        judged = await together(searcher.judge.assess(Attempt(question, prompt, list(t), True)) for t in distinct)
        score_of = {t: assessment.score for t, assessment in zip(distinct, judged, strict=True) if assessment}
        scores = [score_of.get(tuple(sample.tokens)) for sample in samples]
    responses = [
        Response(prompter.text(sample.tokens), len(sample.tokens), sample.finish == "length", score, sample.tokens)
        for sample, score in zip(samples, scores, strict=True)
    ]
    pick = _best(responses) if mode == "best_of_n" else _majority(question, responses)
    return Decoded(responses, pick, sum(len(sample.tokens) for sample in drawn))


def _best(responses: list[Response]) -> int:
    merits = [(not r.cut_off, r.score is not None, r.score or 0.0) for r in responses]
    return merits.index(max(merits))


def _majority(question: Question, responses: list[Response]) -> int:
    """The first response that gives the most common answer."""
    answers = [None if response.cut_off else stated_answer(question, response.text) for response in responses]
    votes = Counter(filter(None, answers))
    return answers.index(votes.most_common(1)[0][0]) if votes else 0
