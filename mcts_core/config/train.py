"""The settings of training that every objective has. Each one's own stand in its file."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from mcts_core.config.built_in import OBJECTIVES, PAIR_RULES
from mcts_core.config.data import Sources
from mcts_core.config.effects import Changes, Optimizes, Selects, Trains, Value, WarmStarts, When
from mcts_core.config.section import Fraction, Options, Plugin, Section, one_of_or_address

_ON_TREES_PAIRS = When("by objectives on pairs", lambda config: config.train.definition.on_pairs)
_ADDS_SETTINGS = When(
    "by an objective that declares settings",
    lambda config: config.train.definition.settings.model_fields.keys() - type(config.train).model_fields.keys(),
)
_IMITATING = When("by `sft`", lambda config: config.train.definition.imitates)
_MAKING_JUDGE = When("when a judge is trained", lambda config: config.train.definition.makes_judge)
_REWARD_HEAD = When("by `reward`", lambda config: config.train.definition.head == "reward")
_WITH_REFERENCE = When("by a loss that needs a reference model", lambda config: config.train.needs_reference)
_WITH_PTX = When("with `train.ptx_data`", lambda config: config.train.ptx_data)
_WITH_LORA = When("with `train.lora.rank`", lambda config: config.train.lora.rank)
_BY_SIZE = When("without `train.updates`", lambda config: not config.train.updates)
_STEERED = When("without `train.learning_rate`", lambda config: config.train.learning_rate is None)
_OVER_ROUNDS = When("by a `linear` or `cosine` schedule", lambda config: config.train.schedule in ("linear", "cosine"))
_FALLING = When("by a schedule that falls", lambda config: config.train.schedule != "constant")
# A ratio or a reference would compare the trained weights with the average, which is another model.
CAN_AVERAGE = When(
    "with `train.keep_optimizer`, by a loss with no ratio and no reference model",
    lambda config: (
        config.train.keep_optimizer and not (config.train.definition.on_policy or config.train.needs_reference)
    ),
)
CHOOSY = When("with `train.promotion=best_if_worse`", lambda config: config.leaves_setbacks)


def _as_range(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float | str) else value


_Range = Annotated[
    tuple[PositiveFloat, PositiveFloat], BeforeValidator(_as_range), AfterValidator(lambda ends: tuple(sorted(ends)))
]
Pairing = Annotated[Value, Changes("pairs", when=_ON_TREES_PAIRS)]
Adapts = Annotated[Value, Changes("train", when=_WITH_LORA, for_good=True)]
Normalises = Annotated[Value, Changes("train", when=_REWARD_HEAD)]


class PairsConfig(Section):
    rule: Pairing[Annotated[Plugin, one_of_or_address(PAIR_RULES)]] = "ranked"
    """Which steps are set against each other: `ranked` (a fork's best against a worse one), or your own rule."""
    options: Pairing[Options] = {}
    """The options of your own rule."""
    rejected: Pairing[Literal["worst", "second_best", "random"]] = "worst"
    """Which sibling the best one is paired with."""
    forks: Pairing[Literal["path", "all"]] = "all"
    """The forks on the committed path, or every fork."""
    filter: Pairing[Literal["none", "solved", "outcome"]] = "outcome"
    """`solved` keeps a problem whose last fork's best step leads to a right answer. `outcome` keeps a pair whose
    chosen step leads to a right answer while its rejected step does not."""
    min_margin: Pairing[NonNegativeFloat] = 0
    """The least difference in Q. Ties never form a pair."""
    max_per_problem: Pairing[PositiveInt] = 8
    """The most pairs from one tree."""


class LoraConfig(Section):
    rank: Annotated[NonNegativeInt, Changes("train", for_good=True)] = 0
    """Above 0, train a LoRA adapter of this rank, in place of the whole model."""
    alpha: Adapts[PositiveFloat] = 32
    """The adapter's scale is alpha / rank."""
    modules: Adapts[str | list[str]] = "all-linear"
    """The modules to adapt."""


class NormaliserConfig(Section):
    moments: Normalises[Literal["running", "exponential"]] = "running"
    """How a reward model's score statistics are gathered."""
    momentum: Normalises[Fraction] = 0.9
    """The weight of the past in exponential moments."""
    transform: Normalises[Literal["affine", "scale", "translate", "identity"]] = "affine"
    """Subtract the mean and divide by the deviation, only divide, only subtract, or neither."""


class TrainSettings(Section):
    objective: Annotated[
        Plugin, one_of_or_address(OBJECTIVES), Changes("pairs", "train"), Changes("search", when=_MAKING_JUDGE)
    ] = "tree"
    """The loss and its examples: `dpo`, `cdpo`, `ipo`, `sft`, `rwr`, `tree`, `grpo`, `ppo`, `distill`, `reward`,
    `value`, or your own."""
    options: Annotated[Trains[Options], Changes("pairs", when=_ADDS_SETTINGS)] = {}
    """The options of your own loss."""
    data: Selects[Sources] = []
    """Given pairs or instruction data, or another run's pairs. Rounds then train on these and do not search."""
    held_out: Annotated[float, Changes("pairs", when=_REWARD_HEAD)] = Field(default=0.1, ge=0, lt=1)
    """The share of problems on which a reward model's pair accuracy is measured."""
    sft_source: Annotated[Literal["best", "solutions"], Changes("pairs", when=_IMITATING)] = "best"
    """What `sft` imitates: each group's best, or the reference solutions of the round's problems."""
    reference: Annotated[Literal["fixed", "moving"], Changes("train", when=_WITH_REFERENCE)] = "fixed"
    """The model of round 0, or the one that each round starts from."""
    ptx_data: Selects[Sources] = []
    """A supervised set to mix into any objective."""
    ptx_weight: Annotated[NonNegativeFloat, Changes("train", when=_WITH_PTX)] = 0.1
    """The weight of its loss."""
    ptx_batch_size: Annotated[PositiveInt, Changes("train", when=_WITH_PTX)] = 8
    """Its conversations in each update."""
    batch_size: Annotated[PositiveInt, Changes("train", when=_BY_SIZE)] = 16
    """Pairs or traces an update. A problem's examples stay together, so an update may hold a few more."""
    updates: Trains[PositiveInt | None] = None
    """In place of `batch_size`: split each pass over a round's examples into this many updates."""
    tokens: Selects[PositiveInt | None] = None
    """The most response tokens in a round's examples, shared ones counted once. Further problems are left out."""
    epochs: Trains[PositiveInt] = 1
    """Passes over a round's examples."""
    learning_rate: Trains[PositiveFloat | None] = None
    """The peak rate. By default it starts from the model's width, and is steered to keep within `movement`."""
    movement: Annotated[_Range, Changes("train", when=_STEERED)] = (0.002, 0.2)
    """The least and the most that a round should move the model, in nats a token of its examples, when no rate is
    given. One number stands for both."""
    schedule: Trains[Literal["round", "constant", "linear", "cosine"]] = "round"
    """How the rate falls: along a line within each `round`, not at all, or over `schedule_updates`."""
    warmup_updates: Trains[NonNegativeInt] = 4
    """Updates over which it rises."""
    schedule_updates: Annotated[PositiveInt, Changes("train", when=_OVER_ROUNDS)] = 1000
    """The update, counted over all rounds, at which it reaches its floor."""
    final_rate_share: Annotated[Fraction, Changes("train", when=_FALLING)] = 0.1
    """That floor, as a share of the peak."""
    adam_betas: Optimizes[tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]]] = (0.9, 0.95)
    """AdamW's betas."""
    weight_decay: Optimizes[NonNegativeFloat] = 0.05
    """AdamW's decay, on matrices only."""
    max_grad_norm: Optimizes[NonNegativeFloat] = 1
    """Gradient clipping; 0 turns it off."""
    average_rounds: Annotated[PositiveInt, Changes("train", when=CAN_AVERAGE)] = 1
    """Above 1, a round's model is a moving average of the trained weights, over about this many rounds. Training goes
    on from the latest weights, which are stored with AdamW's state."""
    keep_optimizer: Trains[bool] = True
    """Carry AdamW's state from round to round."""
    promotion: Annotated[Literal["latest", "best_if_worse"] | None, Changes("search", "train")] = None
    """With `best_if_worse`, a round that is significantly worse on validation than the best is not built on, and the
    steered rate is halved. That is the default, but for `search.sampling=overlapped`, which needs `latest`."""
    promotion_alpha: Annotated[Fraction, Changes("search", "train", when=CHOOSY)] = 0.05
    """The p-value below which it is."""
    lora: LoraConfig = LoraConfig()
    normaliser: NormaliserConfig = NormaliserConfig()


class WarmStartConfig(Section):
    problems: Annotated[NonNegativeInt, Changes("warm_start", for_good=True)] = 0
    """Fine-tune on this many reference solutions before round 0. Rounds search the other problems first."""
    epochs: WarmStarts[PositiveInt | None] = None
    """Passes over them. By default they go on while validation improves, and the best is kept. Where that cannot be
    checked, or there is another rule to stop by, the default is four."""
    batch_size: WarmStarts[PositiveInt] = 32
    """Solutions an update."""
    learning_rate: WarmStarts[PositiveFloat] = 2e-5
    """The peak rate. Over a fixed number of passes, it falls along a cosine."""
    warmup_share: WarmStarts[Fraction] = 0.05
    """The share of updates over which the rate rises."""
    stop_loss: WarmStarts[PositiveFloat | None] = None
    """Stop once the mean loss of the last `stop_window` updates is below this."""
    stop_window: WarmStarts[PositiveInt] = 20
    """See `stop_loss`."""
    stop_accuracy: WarmStarts[Fraction | None] = None
    """Stop once greedy accuracy on validation reaches this. The first rank holds an engine for the checks."""
    check_every: WarmStarts[PositiveInt] = 25
    """The most updates between those checks. They come closer together as accuracy nears the goal."""
    average_updates: WarmStarts[PositiveInt] = 1
    """Above 1, check and keep a moving average of the weights, over about this many updates."""

    @property
    def seeks_best(self) -> bool:
        """Whether it is left to validation how long the warm start goes on."""
        return self.epochs is None and self.stop_loss is None and self.stop_accuracy is None
