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
from mcts_core.search.episodes import Episodes
from mcts_core.search.tree import Node
from mcts_core.text.prompts import Prompter


@dataclass(frozen=True, slots=True)
class Labels:
    """The one way in for answers. Search for evaluation has none."""

    answer: str
    reference: str
    grade: Callable[[Sequence[Written]], Awaitable[list[Grade]]]
    knows_top_reward: bool = True
    """Whether an answer whose reward makes it correct is as good as any can be."""
    episodes: Episodes | None = None

    async def mark(self, answers: Sequence[tuple[Tokens, Node]], prompter: Prompter) -> None:
        """Grade, as one group, these whole responses, each with the node that it ends in."""
        if self.episodes:
            group = await together(self.episodes.written(ids, node) for ids, node in answers)
        else:
            group = [Written(prompter.text(ids), node.is_cut_off, ids, node.count) for ids, node in answers]
        for (_, node), grade in zip(answers, await self.grade(group), strict=True):
            node.verdict, node.reward, node.parts = grade.verdict, grade.reward, dict(grade.parts)


@dataclass(frozen=True, slots=True)
class Attempt:
    """A response so far, and what it responds to."""

    question: Question
    prompt: Tokens
    response: Tokens
    finished: bool
    seed: int = 0
    labels: Labels | None = None
    observed: Sequence[int] = ()
    """The places in the response of what tools answered."""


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


class RewardScorer(Protocol):
    async def score(self, attempt: Attempt) -> float | None:
        """A reward model's normalised score."""


@dataclass(frozen=True)
class JudgeContext:
    """What a judge is made from."""

    engine: Engine
    prompter: Prompter
    config: StepSettings
    open_reward_model: Callable[[str], RewardScorer]


@dataclass(frozen=True)
class JudgeKind:
    make: Callable[..., Any]
    """Called as `make(context, **options)`. The `assess` of what it makes may be plain, and return just a score."""
    settings: type[JudgeSettings] = JudgeSettings
    """Those that it reads, from `context.config.judge`."""
    needs_answer: bool = False
    """It has no opinion of its own, so it can neither evaluate nor score an open-ended prompt."""
    on_open_prompts: str | None = None
    """The judge that takes its place where a response is not right or wrong."""
    settles: Callable[[Any], bool] = lambda settings: False
    """Whether it finishes a step often enough to tell that the outcome is settled."""
    conflict: Callable[[Any], str | None] = lambda settings: None
    """Why it cannot be used with these settings."""

    def factory(self, settings: JudgeSettings, key: str = "search.judge") -> Callable[[JudgeContext], Judge]:
        own = as_declared(settings, self.settings, key)
        make = loading.with_options(self.make, own.options, f"{key}.options", "context")

        def judge_in(context: JudgeContext) -> Judge:
            config = context.config.model_copy(update={"judge": own})
            return _Checked(make(replace(context, config=config)), settings.kind)

        return judge_in


class _Checked:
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
