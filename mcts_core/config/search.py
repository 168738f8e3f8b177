"""The settings of search that every strategy and judge has. Each one's own stand in its file."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mcts_core.config.built_in import JUDGES, STRATEGIES
from mcts_core.config.effects import Changes, Grows, Judges, Searches, When
from mcts_core.config.section import Fraction, Options, Plugin, Section, one_of_or_address

_ON_SOLUTIONS = When("when rounds train on solutions", lambda config: not config.searches and not config.train.data)
_DRAWS_PROBLEMS = Changes("pairs", when=_ON_SOLUTIONS)


class JudgeSettings(Section):
    kind: Judges[Annotated[Plugin, one_of_or_address(JUDGES)]] = "outcome"
    """Where a step's value comes from: `self` (the model's own yes or no), `graded` (its grade from A to D),
    `reward_model`, `rollout` (finishing the answer several times), `outcome` (the final answer alone), or your own."""
    options: Judges[Options] = {}
    """The options of your own judge."""
    discount_after: Judges[NonNegativeInt] = 3
    """Confidence is divided by max(parent's depth - this, 1)."""


class OutcomeConfig(Section):
    right: Grows[float] = 1
    """Added to the value of a right answer that follows the reference, or has none to follow."""
    novel: Grows[float] = 1.25
    """Added to the value of a right answer that departs from the reference."""
    wrong: Grows[float] = -1
    """Added to the value of a wrong, missing or cut-off answer."""
    early_scale: Grows[list[float]] = []
    """Factors on a right answer given in the first step, the second, and so on."""


class MergeConfig(Section):
    threshold: Grows[Fraction | None] = 0.99
    """BERTScore F1 above which siblings merge. With null, only identical ones do."""
    model: Grows[str] = "distilbert/distilbert-base-uncased"
    """The encoder."""
    layer: Grows[PositiveInt] = 5
    """The encoder's layer to compare."""


class SearchSettings(Section):
    strategy: Grows[Annotated[Plugin, one_of_or_address(STRATEGIES)]] = "repair"
    """`puct` (the paper's search over steps), `repair` (a tree that mends the greedy answer), `sample` (whole answers,
    with no tree), or your own."""
    options: Grows[Options] = {}
    """The options of your own strategy."""
    problems: Annotated[PositiveInt, Changes("search"), _DRAWS_PROBLEMS] = 256
    """Problems a round; with `tokens`, the most."""
    tokens: Searches[PositiveInt | None] = None
    """A round's budget: it searches problems until about this many tokens have been sampled."""
    revisit_share: Searches[float] = Field(default=0, ge=0, lt=1)
    """The share of a round's problems that may be ones which earlier rounds left unsolved."""
    sampling: Searches[Literal["online", "overlapped", "offline"]] = "online"
    """Search with the latest model; with the one before it, while the latest still trains; or always with that of
    round 0."""
    inject_reference: Searches[bool] = False
    """While a path follows the reference solution, add its next step as a candidate."""
    hint: Searches[float] = Field(default=0, ge=0, lt=1)
    """Search an unsolved problem again with this share of the reference in its prompt."""
    balance_origins: Annotated[bool, Changes("search"), _DRAWS_PROBLEMS] = False
    """Draw a round's problems evenly from each origin."""
    top_p: Grows[float] = Field(default=1, gt=0, le=1)
    """Nucleus sampling."""
    top_k: Grows[PositiveInt | None] = None
    """Top-k sampling."""
    judge: Searches[JudgeSettings] = JudgeSettings()
    outcome: OutcomeConfig = OutcomeConfig()

    @model_validator(mode="after")
    def _can_balance(self) -> Self:
        if self.balance_origins and (self.tokens or self.revisit_share):
            raise ValueError(
                "balance_origins needs a fixed set of problems a round, so neither tokens nor revisit_share"
            )
        return self


class LeafSettings(SearchSettings):
    """Of the strategies that add one whole answer after another."""

    leaves: Grows[PositiveInt] = 6
    """The most answers to one problem. Under `repair`, the repair of a long answer counts as half of one."""


class SamplingSettings(SearchSettings):
    """Of the strategies that draw at random."""

    temperature: Grows[NonNegativeFloat] = 1
    """The sampling temperature."""
    greedy_first: Grows[bool] = False
    """Make each expansion's first sample greedy."""


class StepSettings(SamplingSettings):
    """Of the strategies that expand one step at a time."""

    root_breadth: Grows[PositiveInt] = 5
    """Samples at the root."""
    breadth: Grows[PositiveInt] = 3
    """Samples at other nodes."""
    max_children: Grows[PositiveInt | None] = None
    """Children kept after merging."""
    depth: Grows[PositiveInt] = 4
    """How far an iteration descends below the committed node."""
    force_completion: Grows[bool] = True
    """At `depth`, finish the response with one sample."""
    stop_when_settled: Grows[bool] = False
    """Do not expand a step whose rollouts all agree, so that expansions go where outcomes are mixed."""
    step: Grows[Literal["chunk", "line", "answer"]] = "chunk"
    """A step is as many sentences as fit, one line, or the whole answer."""
    step_tokens: Grows[PositiveInt] = 128
    """A step's allowance."""
    step_slack: Grows[NonNegativeInt] = 16
    """Tokens sampled beyond it, to let a sentence end."""
    min_step_share: Grows[Fraction] = 0.25
    """A short reference shrinks its own problem's allowance, down to this share. 1 turns that off."""
    min_fill: Grows[Fraction] = 0.875
    """An unfinished last sentence is dropped if the rest fills this share of the allowance."""
    min_step_chars: Grows[NonNegativeInt] = 4
    """A shorter piece joins the next."""
    root_temperature: Grows[NonNegativeFloat | None] = None
    """That at the root, if it differs."""
    unit_temperature_share: Grows[Fraction] = 0.25
    """The share of samples below the root that use temperature 1."""
    inject_fill: Grows[PositiveFloat] = 1.125
    """An injected chunk may hold this many allowances."""
    merge: MergeConfig = MergeConfig()
