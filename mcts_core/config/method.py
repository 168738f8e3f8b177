"""Settings of the method. Each of them can change a result."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mcts_core.config.built_in import JUDGES, OBJECTIVES, PAIR_RULES, STRATEGIES
from mcts_core.config.data import Sources
from mcts_core.config.section import Fraction, OneOrMany, Options, Section, Url, one_of_or_address

if TYPE_CHECKING:
    from mcts_core.learning.objectives import Objective

EvalMode = Literal["greedy", "sample", "best_of_n", "search"]
PPO_KL_WEIGHT = 0.02
OUTCOME_JUDGES = ("rollout", "outcome")  # they need the answer, and have no opinion of their own


class JudgeConfig(Section):
    kind: Annotated[str, one_of_or_address(JUDGES)] = "outcome"
    """Where a step's value comes from: `self` (the model's own yes or no), `graded` (its grade from A to D),
    `reward_model`, `rollout` (finishing the answer several times), `outcome` (the final answer alone), or your own."""
    options: Options = {}
    """The options of your own judge."""
    model: Url | None = None
    """The reward model: a folder, a hub name, or a run trained with `train.objective=reward` or `value`."""
    rollouts: PositiveInt = 4
    """Rollouts from each step."""
    show_reference: bool = True
    """Show the policy the reference solution when it judges. Never done in evaluation."""
    instruction: str | None = None
    """What the policy is asked when it judges."""
    grade_values: tuple[float, float, float, float] = (-2, -1, 0, 1)
    """The values of the four grades, worst first."""
    discount_after: NonNegativeInt = 3
    """Confidence is divided by max(parent's depth - this, 1)."""

    @model_validator(mode="after")
    def _has_model(self) -> Self:
        if self.kind == "reward_model" and not self.model:
            raise ValueError("kind reward_model needs `model`")
        return self


class BlindJudgeConfig(JudgeConfig):
    kind: Annotated[str, one_of_or_address(JUDGES)] = "self"
    """As `search.judge.kind`, but not `rollout` or `outcome`, which need the answer."""


class OutcomeConfig(Section):
    right: float = 1
    """Added to the value of a right answer that follows the reference, or has none to follow."""
    novel: float = 1.25
    """Added to the value of a right answer that departs from the reference."""
    wrong: float = -1
    """Added to the value of a wrong, missing or cut-off answer."""
    early_scale: list[float] = []
    """Factors on a right answer given in the first step, the second, and so on."""


class MergeConfig(Section):
    threshold: Fraction | None = 0.99
    """BERTScore F1 above which siblings merge. With null, only identical ones do."""
    model: str = "distilbert/distilbert-base-uncased"
    """The encoder."""
    layer: PositiveInt = 5
    """The encoder's layer to compare."""


class SearchConfig(Section):
    strategy: Annotated[str, one_of_or_address(STRATEGIES)] = "repair"
    """`puct` (the paper's search over steps), `repair` (a tree that mends the greedy answer), `sample` (whole answers,
    with no tree), or your own."""
    options: Options = {}
    """The options of your own strategy."""
    problems: PositiveInt = 256
    """Problems a round; with `tokens`, the most."""
    tokens: PositiveInt | None = None
    """A round's budget: it searches problems until about this many tokens have been sampled."""
    revisit_share: float = Field(default=0, ge=0, lt=1)
    """The share of a round's problems that may be ones which earlier rounds left unsolved."""
    leaves: PositiveInt = 4
    """The most answers to one problem, under `repair` and `sample`."""
    until_right: bool = False
    """Under `sample`, draw one answer at a time and stop at the first right one. `repair` always stops there."""
    alternatives: PositiveInt = 3
    """Under `repair`, how many other tokens may be tried at one position."""
    min_promise: Fraction = 0
    """`repair` gives up when the best untried branch is less likely than this share of the first answer."""
    mend_odds: Fraction | None = 0.02
    """`repair` puts a maths problem's known answer in the place where the working arrived at a wrong one, if the model
    gave it at least this share of the wrong one's probability. With null it never does."""
    fork: Literal["likeliest", "random"] = "likeliest"
    """Where `repair` branches. `random` is a control for experiments."""
    sampling: Literal["online", "offline"] = "online"
    """Search with the latest model, or always with that of round 0."""
    root_breadth: PositiveInt = 5
    """Samples at the root."""
    breadth: PositiveInt = 3
    """Samples at other nodes."""
    max_children: PositiveInt | None = None
    """Children kept after merging."""
    depth: PositiveInt = 4
    """How far an iteration descends below the committed node."""
    force_completion: bool = True
    """At `depth`, finish the response with one sample."""
    iterations: PositiveInt = 5
    """Iterations before each commit."""
    first_step_factor: PositiveInt = 4
    """The first commit gets this many times as many."""
    exploration: NonNegativeFloat = 1
    """PUCT's weight on the prior."""
    prior_length_exponent: NonNegativeFloat = 1.25
    """The prior is exp(log-probability / length ** this)."""
    diversity_bonus: bool = True
    """Favour committing a child whose own children were visited unevenly."""
    commit_temperature: NonNegativeFloat = 0
    """Above 0, sample the child to commit."""
    commit_temperature_decay: float = Field(default=1, gt=0, le=1)
    """The factor on that temperature at each depth."""
    stop_when_settled: bool = False
    """Do not expand a step whose rollouts all agree, so that expansions go where outcomes are mixed."""
    step: Literal["chunk", "line", "answer"] = "chunk"
    """A step is as many sentences as fit, one line, or the whole answer."""
    step_tokens: PositiveInt = 128
    """A step's allowance."""
    step_slack: NonNegativeInt = 16
    """Tokens sampled beyond it, to let a sentence end."""
    min_step_share: Fraction = 0.25
    """A short reference shrinks its own problem's allowance, down to this share. 1 turns that off."""
    min_fill: Fraction = 0.875
    """An unfinished last sentence is dropped if the rest fills this share of the allowance."""
    min_step_chars: NonNegativeInt = 4
    """A shorter piece joins the next."""
    temperature: NonNegativeFloat = 1
    """The sampling temperature."""
    root_temperature: NonNegativeFloat | None = None
    """That at the root, if it differs."""
    unit_temperature_share: Fraction = 0.25
    """The share of samples below the root that use temperature 1."""
    greedy_first: bool = False
    """Make each expansion's first sample greedy."""
    top_p: float = Field(default=1, gt=0, le=1)
    """Nucleus sampling."""
    top_k: PositiveInt | None = None
    """Top-k sampling."""
    inject_reference: bool = False
    """While a path follows the reference solution, add its next step as a candidate."""
    inject_fill: PositiveFloat = 1.125
    """An injected chunk may hold this many allowances."""
    hint: float = Field(default=0, ge=0, lt=1)
    """Search an unsolved problem again with this share of the reference in its prompt."""
    balance_origins: bool = False
    """Draw a round's problems evenly from each origin."""
    judge: JudgeConfig = JudgeConfig()
    outcome: OutcomeConfig = OutcomeConfig()
    merge: MergeConfig = MergeConfig()

    @model_validator(mode="after")
    def _can_settle(self) -> Self:
        if self.stop_when_settled and (self.judge.kind != "rollout" or self.judge.rollouts < 2):
            raise ValueError("stop_when_settled needs judge.kind=rollout with at least two rollouts")
        return self

    @model_validator(mode="after")
    def _can_balance(self) -> Self:
        if self.balance_origins and (self.tokens or self.revisit_share):
            raise ValueError(
                "balance_origins needs a fixed set of problems a round, so neither tokens nor revisit_share"
            )
        return self


class PairsConfig(Section):
    rule: Annotated[str, one_of_or_address(PAIR_RULES)] = "ranked"
    """Which steps are set against each other: `ranked` (a fork's best against a worse one), or your own rule."""
    options: Options = {}
    """The options of your own rule."""
    rejected: Literal["worst", "second_best", "random"] = "worst"
    """Which sibling the best one is paired with."""
    forks: Literal["path", "all"] = "all"
    """The forks on the committed path, or every fork."""
    filter: Literal["none", "solved", "outcome"] = "outcome"
    """`solved` keeps a problem whose last fork's best step leads to a right answer. `outcome` keeps a pair whose
    chosen step leads to a right answer while its rejected step does not."""
    min_margin: NonNegativeFloat = 0
    """The least difference in Q. Ties never form a pair."""
    max_per_problem: PositiveInt = 8
    """The most pairs from one tree."""


class LoraConfig(Section):
    rank: NonNegativeInt = 0
    """Above 0, train a LoRA adapter of this rank, and merge it for serving."""
    alpha: PositiveFloat = 32
    """The adapter's scale is alpha / rank."""
    modules: str | list[str] = "all-linear"
    """The modules to adapt."""


class GroupConfig(Section):
    of: Literal["answers", "siblings", "tree"] = "answers"
    """A group is the whole answers to one problem, or the steps at one fork. With `tree`, `grpo` gives each step the
    share of right answers after it, minus that before it."""
    reward: Literal["outcome", "judge"] = "outcome"
    """The grader's reward, or the judge's score. Open-ended prompts always use the judge."""
    deviation: Literal["group", "batch", "largest", "mean"] = "group"
    """What GRPO's advantages are divided by: the standard deviation of the group, that of the batch, the largest of any
    group, or the group's `mean` reward (MaxRL), which favours hard problems."""
    reward_floor: float = 0
    """`sft` trains on a group's best only if its reward is above this."""


class PpoConfig(Section):
    gamma: Fraction = 1
    """The discount."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda."""
    value_clip: PositiveFloat = 0.2
    """How far a value may move from its estimate at the start of the round."""
    score_clip: PositiveFloat = 10
    """Rewards are clipped to plus or minus this."""
    value_weight: NonNegativeFloat = 0.1
    """The weight of the critic's loss."""


class NormaliserConfig(Section):
    moments: Literal["running", "exponential"] = "running"
    """How a reward model's score statistics are gathered."""
    momentum: Fraction = 0.9
    """The weight of the past in exponential moments."""
    transform: Literal["affine", "scale", "translate", "identity"] = "affine"
    """Subtract the mean and divide by the deviation, only divide, only subtract, or neither."""


class TrainConfig(Section):
    objective: Annotated[str, one_of_or_address(OBJECTIVES)] = "tree"
    """The loss and its examples: `dpo`, `cdpo`, `ipo`, `sft`, `rwr`, `tree`, `grpo`, `ppo`, `reward`, `value`, or your
    own."""
    options: Options = {}
    """The options of your own loss."""
    data: Sources = []
    """Given pairs or instruction data, or another run's pairs. Rounds then train on these and do not search."""
    held_out: float = Field(default=0.1, ge=0, lt=1)
    """The share of problems on which a reward model's pair accuracy is measured."""
    sft_source: Literal["best", "solutions"] = "best"
    """What `sft` imitates: each group's best, or the reference solutions of the round's problems."""
    beta: PositiveFloat = 0.1
    """DPO's beta."""
    length_exponent: NonNegativeFloat | None = None
    """Log-ratios are divided by length ** this. By default 1 under `ipo`, else 0."""
    nll_weight: NonNegativeFloat = 0
    """The weight of the chosen step's mean negative log-likelihood."""
    contrast: Literal["token", "dpo", "none"] = "none"
    """What `tree` adds where a right answer leaves a wrong branch: the odds of the one token against the other, or a
    DPO term on the two branches."""
    contrast_weight: NonNegativeFloat = 0.05
    """The weight of that term."""
    reference: Literal["fixed", "moving"] = "fixed"
    """The model of round 0, or the one that each round starts from."""
    ratio_clip: PositiveFloat = 0.2
    """GRPO and PPO clip the probability ratio to 1 plus or minus this."""
    ratio_clip_extra: NonNegativeFloat = 0.08
    """GRPO's upper clip is higher by this, so that unlikely tokens can rise."""
    average_over: Literal["tokens", "answers"] = "tokens"
    """GRPO's loss is a mean over all the tokens of an update, or over its answers, each a mean over its own tokens."""
    kl_weight: NonNegativeFloat | None = None
    """GRPO's KL term, by default 0, and PPO's per-token penalty, by default 0.02."""
    ptx_data: Sources = []
    """A supervised set to mix into any objective."""
    ptx_weight: NonNegativeFloat = 0.1
    """The weight of its loss."""
    ptx_batch_size: PositiveInt = 8
    """Its conversations in each update."""
    batch_size: PositiveInt = 16
    """Pairs or traces an update. A problem's examples stay together, so an update may hold a few more."""
    updates: PositiveInt | None = None
    """In place of `batch_size`: split each pass over a round's examples into this many updates."""
    tokens: PositiveInt | None = None
    """The most response tokens in a round's examples, shared ones counted once. Further problems are left out."""
    epochs: PositiveInt = 1
    """Passes over a round's examples."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. By default it starts from the model's width, and is steered towards `movement`."""
    movement: PositiveFloat = 0.03
    """How far a round should move the model, in nats a token of its examples, when no rate is given."""
    schedule: Literal["round", "constant", "linear", "cosine"] = "round"
    """How the rate falls: along a line within each `round`, not at all, or over `schedule_updates`."""
    warmup_updates: NonNegativeInt = 0
    """Updates over which it rises."""
    schedule_updates: PositiveInt = 1000
    """The update, counted over all rounds, at which it reaches its floor."""
    final_rate_share: Fraction = 0.1
    """That floor, as a share of the peak."""
    adam_betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.95)
    """AdamW's betas."""
    weight_decay: NonNegativeFloat = 0.05
    """AdamW's decay, on matrices only."""
    max_grad_norm: NonNegativeFloat = 1
    """Gradient clipping; 0 turns it off."""
    keep_optimizer: bool = True
    """Carry AdamW's state from round to round."""
    promotion: Literal["latest", "best_if_worse"] = "latest"
    """With `best_if_worse`, a round that is significantly worse on validation than the best is not built on."""
    promotion_alpha: Fraction = 0.05
    """The p-value below which it is."""
    lora: LoraConfig = LoraConfig()
    group: GroupConfig = GroupConfig()
    ppo: PpoConfig = PpoConfig()
    normaliser: NormaliserConfig = NormaliserConfig()

    @property
    def definition(self) -> "Objective":
        """The record that `objective` names. A user's file is imported for it."""
        from mcts_core.learning.objectives import objective_of

        return objective_of(self)

    @property
    def kl_penalty(self) -> float:
        return PPO_KL_WEIGHT if self.kl_weight is None else self.kl_weight

    @property
    def needs_reference(self) -> bool:
        needs = self.definition.needs_reference
        return needs(self) if callable(needs) else needs


class WarmStartConfig(Section):
    problems: NonNegativeInt = 0
    """Fine-tune on this many reference solutions before round 0. Rounds search the other problems first."""
    epochs: PositiveInt = 1
    """Passes over them."""
    batch_size: PositiveInt = 32
    """Solutions an update."""
    learning_rate: PositiveFloat = 2e-5
    """The peak rate, which falls along a cosine."""
    warmup_share: Fraction = 0.05
    """The share of updates over which the rate rises."""
    stop_loss: PositiveFloat | None = None
    """Stop once the mean loss of the last `stop_window` updates is below this."""
    stop_window: PositiveInt = 20
    """See `stop_loss`."""
    stop_accuracy: Fraction | None = None
    """Stop once greedy accuracy on validation reaches this. The first rank holds an engine for the checks."""
    check_every: PositiveInt = 25
    """The most updates between those checks. They come closer together as accuracy nears the goal."""
    average_updates: PositiveInt = 1
    """Above 1, check and keep a moving average of the weights, over about this many updates."""


class EvalConfig(Section):
    every: PositiveInt = 1
    """Evaluate every this many rounds. Round 0 and the last round always are."""
    test: Literal["best", "always"] = "best"
    """Run the test sets on round 0 and the best round, or at every evaluation."""
    modes: Annotated[list[EvalMode], OneOrMany] = []
    """Modes to run on the test sets beside `greedy`."""
    samples: PositiveInt = 8
    """Samples a problem, for `sample` and `best_of_n`."""
    temperature: PositiveFloat = 0.8
    """Their temperature."""
    judge: BlindJudgeConfig = BlindJudgeConfig()

    @model_validator(mode="after")
    def _judge_is_blind(self) -> Self:
        if self.judge.kind in OUTCOME_JUDGES:
            raise ValueError(f"judge.kind={self.judge.kind} needs the answer; use self, graded or reward_model")
        return self
