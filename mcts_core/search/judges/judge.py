"""What a judge is given, what it gives, and the record that describes one."""

import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Protocol

from mcts_core.config.plugin_settings import as_declared
from mcts_core.config.search import JudgeSettings, StepSettings
from mcts_core.engine import Engine, Tokens, together
from mcts_core.errors import PluginError
from mcts_core.grading.verdict import Grade, Written
from mcts_core.plugins import loading
from mcts_core.problems.types import Question
from mcts_core.search.episodes.base import Episodes, Steps
from mcts_core.search.tree import Node
from mcts_core.stretches import NEW_STRETCH
from mcts_core.text.prompts import Prompter


@dataclass(frozen=True, slots=True)
class Labels:
    """What is known of a problem's right answer, and the means to grade responses against it.

    This is the only way for answers to reach a search. A search for evaluation has none.
    """

    answer: str
    """The right answer, as text."""
    reference: str
    """The worked solution as a response, or "" if there is none."""
    grade: Callable[[Sequence[Written]], Awaitable[list[Grade]]]
    """Grades a group of finished responses to the problem."""
    knows_top_reward: bool
    """Whether an answer whose reward makes it correct is as good as any can be."""
    episodes: Episodes
    """The problem's episodes, which say what a grader is shown of each."""

    async def mark(self, answers: Sequence[Steps]) -> None:
        """Grade whole episodes as one group, and write each one's verdict and reward to its last node."""
        group = await together(map(self.episodes.written, answers))
        for (*_, node), grade in zip(answers, await self.grade(group), strict=True):
            node.verdict = grade.verdict
            node.reward = grade.reward
            node.parts = dict(grade.parts)


@dataclass(frozen=True, slots=True)
class Attempt:
    """What a judge is asked to assess: a response so far, and what it responds to."""

    question: Question
    prompt: Tokens
    response: Tokens
    finished: bool
    """Whether the response has ended, by itself or at a limit."""
    seed: int = 0
    """The seed for whatever the judge samples."""
    labels: Labels | None = None
    """The answer and the grader. Evaluation and open-ended prompts have none."""
    observed: Sequence[int] = ()
    """The places in the response of what tools answered."""
    steps: Steps = ()
    """The response as nodes, from which it can be played on."""

    @classmethod
    def of(
        cls, question: Question, prompt: Tokens, steps: Steps, seed: int = 0, labels: Labels | None = None
    ) -> "Attempt":
        """The attempt that these steps make. Of an agent's episode, a judge reads all stretches in a row."""
        read = [(token, step.observed) for step in steps for token in step.tokens if token != NEW_STRETCH]
        observed = [place for place, (_, is_observed) in enumerate(read) if is_observed]
        response = [token for token, _ in read]
        return cls(question, prompt, response, steps[-1].ending is not None, seed, labels, observed, steps)


@dataclass(frozen=True, slots=True)
class Assessment:
    """A judge's opinion of one attempt."""

    score: float | None = None
    """What the judge said, on its own scale."""
    confidence: float = 0.0
    """The part of the step's value that is discounted with depth."""
    expected_outcome: float = 0.0
    """The part of the step's value that is added as it is: the outcome that the judge expects."""
    rollouts: list[bool] = field(default_factory=list)
    """Right or wrong, for each rollout that got a score."""
    sampled_tokens: int = 0
    """How many tokens the judge sampled."""
    branches: list[Node] = field(default_factory=list)
    """The rollouts as nodes, which the tree keeps."""


class Judge(Protocol):
    """Values a response that may be unfinished."""

    async def assess(self, attempt: Attempt) -> Assessment | None:
        """The judge's opinion of the attempt, or None if it cannot be judged, as when it is too long."""


class RewardScorer(Protocol):
    """A loaded reward model or value model."""

    async def score(self, attempt: Attempt) -> float | None:
        """The model's normalised score for the attempt, or None if it has none to give."""


@dataclass(frozen=True)
class JudgeContext:
    """What a judge is made from."""

    engine: Engine
    prompter: Prompter
    config: StepSettings
    open_reward_model: Callable[[str], RewardScorer]
    """Loads the reward model of the given name."""


@dataclass(frozen=True)
class JudgeKind:
    """Describes one choice of `search.judge.kind`: how to make the judge, and where it can be used."""

    make: Callable[..., Any]
    """Makes the judge, when called as `make(context, **options)`.

    The judge's `assess` need not be async, and may return just a score.
    """
    settings: type[JudgeSettings] = JudgeSettings
    """The class of the settings that the judge reads, from `context.config.judge`."""
    needs_answer: bool = False
    """Whether it has no opinion of its own, so that it can neither evaluate nor score an open-ended prompt."""
    on_open_prompts: str | None = None
    """The judge that takes its place where a response is not right or wrong."""
    settles: Callable[[Any], bool] = lambda settings: False
    """Whether it finishes a step often enough to tell that the outcome is settled."""
    conflict: Callable[[Any], str | None] = lambda settings: None
    """Says why it cannot be used with the given settings, or returns None."""

    def factory(self, settings: JudgeSettings, key: str = "search.judge") -> Callable[[JudgeContext], Judge]:
        """A function that makes this judge from a context. `key` is what errors call its settings."""
        own = as_declared(settings, self.settings, key)
        make = loading.with_options(self.make, own.options, f"{key}.options", "context")

        def judge_in(context: JudgeContext) -> Judge:
            config = context.config.model_copy(update={"judge": own})
            return _Checked(make(replace(context, config=config)), settings.kind)

        return judge_in


class _Checked:
    """Wraps a judge, which may be a user's, so that `assess` is async and returns an `Assessment` or None."""

    def __init__(self, judge: Judge, name: str) -> None:
        if not callable(getattr(judge, "assess", None)):
            raise PluginError(f"the judge {name} must make an object with a method assess(attempt)")
        self.judge = judge
        self.name = name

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
