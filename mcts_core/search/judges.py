"""Judges: how good is a partial or whole response?"""

import inspect
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Protocol

from mcts_core.config import JudgeConfig, SearchConfig
from mcts_core.config.built_in import JUDGES
from mcts_core.engine import Engine, Sampling, Tokens, together
from mcts_core.errors import PluginError
from mcts_core.grading.verdict import Grade
from mcts_core.plugins import loading
from mcts_core.problems.types import Question
from mcts_core.prompts import Prompter, with_choices
from mcts_core.search.steps import cut_at_new_question, sample_response
from mcts_core.search.tree import Node
from mcts_core.seeds import derive_seed

SELF_INSTRUCTION = "Check the proposed solution, which may be unfinished. Reply Yes if it is correct so far, else No."
GRADED_INSTRUCTION = "Grade the proposed response with one letter: A (excellent), B (good), C (poor) or D (very poor)."


@dataclass(frozen=True, slots=True)
class Labels:
    """The one way in for answers. Search for evaluation has none."""

    answer: str
    reference: str
    grade: Callable[[str, bool], Awaitable[Grade]]
    """Grades a response, given whether it was cut off."""

    async def mark(self, answer: Node, response: str) -> None:
        """Give the node that ends a response its verdict, and its reward if the grader has one."""
        answer.verdict, answer.reward = await self.grade(response, answer.ending == "length")


@dataclass(frozen=True, slots=True)
class Attempt:
    """A response so far, and what it responds to."""

    question: Question
    prompt: Tokens
    response: Tokens
    finished: bool
    seed: int = 0
    labels: Labels | None = None


@dataclass(frozen=True, slots=True)
class Assessment:
    """`score` is what the judge said; `confidence` and `expected_outcome` are its parts of the step's value."""

    score: float | None = None
    confidence: float = 0.0
    expected_outcome: float = 0.0
    rollouts: list[bool] = field(default_factory=list)
    sampled_tokens: int = 0
    branches: list[Node] = field(default_factory=list)
    """The text of the rollouts, which the tree keeps."""


class Judge(Protocol):
    async def assess(self, attempt: Attempt) -> Assessment | None:
        """None if the attempt cannot be judged, as when it is too long."""


class Scorer(Protocol):
    async def score(self, attempt: Attempt) -> float | None:
        """A reward model's normalised score."""


@dataclass(frozen=True)
class JudgeContext:
    """What a judge is made from."""

    engine: Engine
    prompter: Prompter
    config: SearchConfig
    open_reward_model: Callable[[str], Scorer]


def judge_factory(config: JudgeConfig, key: str = "search.judge") -> Callable[[JudgeContext], Judge]:
    """The judge that a config names, with its options."""
    make = loading.with_options(
        loading.load(config.kind, f"{key}.kind", JUDGES), config.options, f"{key}.options", "context"
    )
    return make if config.kind in JUDGES else lambda context: _UsersJudge(make(context), config.kind)


class _UsersJudge:
    """Lets `assess` be a plain method, and return just a score."""

    def __init__(self, judge: Judge, name: str) -> None:
        if not callable(getattr(judge, "assess", None)):
            raise PluginError(f"the judge {name} must make an object with a method assess(attempt)")
        self.judge, self.name = judge, name

    async def assess(self, attempt: Attempt) -> Assessment | None:
        found = self.judge.assess(attempt)
        result = await found if inspect.isawaitable(found) else found
        if isinstance(result, Real) and math.isfinite(result):
            return Assessment(score=float(result), confidence=float(result))
        if result is None or isinstance(result, Assessment):
            return result
        raise PluginError(
            f"the judge {self.name} returned {result!r:.60}; it must return a number, an Assessment or None"
        )


def outcome(context: JudgeContext) -> Judge:
    return OutcomeJudge()


def rollout(context: JudgeContext) -> Judge:
    return RolloutJudge(context.engine, context.prompter, context.config)


def own_verdict(context: JudgeContext) -> Judge:
    return SelfJudge(context.engine, context.prompter, context.config.judge)


def reward_model(context: JudgeContext) -> Judge:
    return RewardJudge(context.open_reward_model(context.config.judge.model or ""))


class OutcomeJudge:
    """Has no opinion of steps, so that only final answers give values."""

    async def assess(self, attempt: Attempt) -> Assessment:
        return Assessment()


class RolloutJudge:
    """Values a step by the mean outcome of finishing it several times."""

    def __init__(self, engine: Engine, prompter: Prompter, config: SearchConfig) -> None:
        self.engine, self.prompter, self.config = engine, prompter, config

    async def assess(self, attempt: Attempt) -> Assessment:
        if attempt.finished:
            return Assessment()
        assert attempt.labels is not None, "rollouts are graded against the answer"
        config, stop = self.config, tuple(self.prompter.config.stop)
        room = self.prompter.room(attempt.prompt) - len(attempt.response)
        draws = [
            Sampling(derive_seed(attempt.seed, i), room, config.temperature, config.top_p, config.top_k, stop)
            for i in range(config.judge.rollouts)
        ]
        before = attempt.response
        samples = await sample_response(self.engine, self.prompter, attempt.prompt, before, draws, attempt.question.key)
        endings = [cut_at_new_question(sample, self.prompter, before) or sample for sample in samples]
        branches = [
            Node(e.tokens, e.logprobs, self.prompter.decode(e.tokens), e.finish, config.temperature) for e in endings
        ]
        await together(attempt.labels.mark(node, self.prompter.text(before + node.tokens)) for node in branches)
        rollouts = [node.verdict == "correct" for node in branches]
        share = sum(node.earned for node in branches) / len(branches)
        branches += [Node(s.tokens, s.logprobs) for s, e in zip(samples, endings, strict=True) if s.tokens != e.tokens]
        return Assessment(
            score=share,
            expected_outcome=share * config.outcome.right + (1 - share) * config.outcome.wrong,
            rollouts=rollouts,
            sampled_tokens=sum(len(sample.tokens) for sample in samples),
            branches=branches,
        )


class SelfJudge:
    """Reads the policy's own verdict from the probabilities of its next token; nothing is decoded.

    The response comes last in the prompt, so all the steps of a tree share the rest as a cached prefix.
    """

    def __init__(self, engine: Engine, prompter: Prompter, config: JudgeConfig) -> None:
        self.engine, self.prompter, self.config = engine, prompter, config
        graded = config.kind == "graded"
        self.instruction = config.instruction or (GRADED_INSTRUCTION if graded else SELF_INSTRUCTION)
        self.closing = "\n\nGrade?" if graded else "\n\nCorrect?"
        words = dict(zip("DCBA", config.grade_values, strict=True)) if graded else {"Yes": 1.0, "yes": 1.0}
        self.token_values: dict[int, float] = {}
        for word, value in words.items():
            for spelling in (word, " " + word):
                first = prompter.encode(spelling)[0]
                if prompter.piece(first).strip():  # a lone space begins every verdict alike
                    self.token_values[first] = value
        self._frames: dict[tuple[str, str], tuple[Tokens, Tokens]] = {}

    def prompt(self, attempt: Attempt) -> Tokens:
        head, tail = self._frame(attempt)
        response = attempt.response[:-1] if self.prompter.is_finished(attempt.response) else attempt.response
        return head + response + tail

    async def assess(self, attempt: Attempt) -> Assessment | None:
        prompt = self.prompt(attempt)
        if len(prompt) >= self.prompter.config.max_tokens:
            return None
        logprobs = await self.engine.score_next(prompt, list(self.token_values), affinity=attempt.question.key)
        score = sum(math.exp(lp) * value for lp, value in zip(logprobs, self.token_values.values(), strict=True))
        return Assessment(score=score, confidence=score)

    def _frame(self, attempt: Attempt) -> tuple[Tokens, Tokens]:
        labels = attempt.labels if self.config.show_reference else None
        key = (with_choices(attempt.question), (labels.reference or labels.answer) if labels else "")
        if key not in self._frames:
            if len(self._frames) > 4096:
                self._frames.clear()
            parts = [self.instruction, f"Problem:\n{key[0]}", key[1] and f"Reference:\n{key[1]}", "Proposed:\n"]
            self._frames[key] = self.prompter.around("\n\n".join(filter(None, parts)), self.closing)
        return self._frames[key]


class RewardJudge:
    """Confidence is the sigmoid of a reward model's score. It never sees the reference."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    async def assess(self, attempt: Attempt) -> Assessment | None:
        score = await self.scorer.score(attempt)
        return None if score is None else Assessment(score=score, confidence=(1 + math.tanh(score / 2)) / 2)
