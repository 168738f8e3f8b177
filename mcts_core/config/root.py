"""The root of the config tree."""

import operator
from typing import Annotated, Any, Self, cast

from pydantic import NonNegativeInt, PositiveInt, model_validator

from mcts_core.config.built_in import JUDGES, OBJECTIVES
from mcts_core.config.data import DataConfig, GradingConfig, PromptConfig, RowReader, Source
from mcts_core.config.effects import WITH_WARM_START, Changes, Free, Prepares, Value, When
from mcts_core.config.environment import AGENT_DEFAULTS, EnvironmentConfig
from mcts_core.config.loading import flatten, merged, validate
from mcts_core.config.methods import EvalConfig, SearchConfig, TrainConfig
from mcts_core.config.operations import EngineConfig, FlowConfig, TrackingConfig, TrainerConfig
from mcts_core.config.section import Section
from mcts_core.config.train import PairsConfig, WarmStartConfig

TINY_MODEL = "tiny"
_TINY = When("with `model=tiny`", lambda config: config.model == TINY_MODEL)
_OF_ONE_FUNCTION = {"weights", "options", "threshold"}  # the settings of `grading` that suit no other function
Shapes = Annotated[Prepares[Value], _TINY]


class TinyModelConfig(Section):
    layers: Shapes[PositiveInt] = 2
    """Layers of the byte-level Llama that `model: tiny` builds."""
    heads: Shapes[PositiveInt] = 4
    """Its attention heads."""
    head_width: Shapes[PositiveInt] = 16
    """Their width."""


class Config(Section):
    model: Prepares[str]
    """A hub name, a folder, or `tiny` for a small untrained model built on the spot."""
    seed: Annotated[
        int,
        Changes("prepare", when=_TINY),
        Changes("warm_start", when=WITH_WARM_START),
        Changes("tree", "pairs", "train", "sample"),
    ] = 0
    """Seeds sampling and training."""
    rounds: Free[NonNegativeInt] = 3
    """Rounds to run. A larger number extends a finished run."""
    tiny: TinyModelConfig = TinyModelConfig()
    data: DataConfig = DataConfig()
    prompt: PromptConfig = PromptConfig()
    grading: GradingConfig = GradingConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    search: SearchConfig = SearchConfig()
    pairs: PairsConfig = PairsConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    engine: EngineConfig = EngineConfig()
    trainer: TrainerConfig = TrainerConfig()
    flow: FlowConfig = FlowConfig()
    tracking: TrackingConfig = TrackingConfig()

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """By dotted key."""
        return flatten(cls(model=TINY_MODEL).model_dump(mode="json", exclude={"model"}))

    @property
    def searches(self) -> bool:
        """Whether rounds need trees, or train on something given."""
        imitates_references = self.train.sft_source == "solutions" and self.train.definition.imitates
        return not self.train.data and not imitates_references

    @property
    def keeps_rows(self) -> bool:
        """Whether a user's code reads the rows, which then need no answer that our graders could use."""
        return bool(self.grading.function or self.environment.reads_rows)

    @property
    def row_reader(self) -> RowReader:
        if self.environment.agent:
            return "agent"
        return "grader" if self.keeps_rows else None

    @property
    def overlaps(self) -> bool:
        """Whether a round is searched while the one before it trains."""
        return self.searches and self.search.sampling == "overlapped"

    @property
    def lag(self) -> int:
        """How many rounds lie between the training of some weights and the search that samples with them."""
        return 2 if self.overlaps else 1

    @property
    def leaves_setbacks(self) -> bool:
        """Whether the round after one that did harm builds on the best round instead."""
        return self.train.promotion != "latest" and self.search.sampling != "overlapped"

    def for_source(self, source: Source) -> Self:
        """The config under which a source's problems are asked and graded."""
        sections = {}
        for name, own in source.own_settings.items():
            section = getattr(self, name)
            inherited = section.model_dump(exclude=_OF_ONE_FUNCTION if "function" in own else None)
            if own.get("agent") and not self.environment.agent:
                usual = EnvironmentConfig().model_dump()
                inherited |= {key: new for key, new in AGENT_DEFAULTS.items() if inherited[key] == usual[key]}
            sections[name] = validate(type(section), merged(inherited, own), f"{source.source}: {name}.")
        return self.model_copy(update=sections) if sections else self

    @property
    def tasks(self) -> list[Self]:
        """This config, and that of each source which has settings of its own."""
        return [self, *(self.for_source(source) for source in self.data.sources if source.own_settings)]

    def in_any_task(self, attribute: str) -> bool:
        """Whether a dotted attribute is set, here or for any source."""
        return any(map(operator.attrgetter(attribute), self.tasks))

    def conflict(self) -> str | None:
        """Why its methods do not go together. Users' plug-ins are imported for this."""
        judge, train = self.search.judge, cast(Any, self.train)
        if self.search.stop_when_settled and not judge.definition.settles(judge):
            return "search.stop_when_settled needs search.judge.kind=rollout with at least two rollouts"
        if train.group.reward == "judge" and judge.definition.needs_answer:
            return "train.group.reward=judge needs a search.judge.kind of self, graded or reward_model"
        if self.eval.judge.definition.needs_answer:
            return f"eval.judge.kind={self.eval.judge.kind} needs the answer; use self, graded or reward_model"
        return self.train.definition.conflict(self.train)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        # Users' plug-ins are checked when a run starts, so that merely reading a config runs no one's code.
        all_ours = self.train.objective in OBJECTIVES and {self.search.judge.kind, self.eval.judge.kind} <= {*JUDGES}
        if all_ours and (conflict := self.conflict()):
            raise ValueError(conflict)
        if self.trainer.offload_optimizer and self.trainer.zero == 0:
            raise ValueError("trainer.offload_optimizer needs trainer.zero of 1, 2 or 3")
        if self.search.sampling == "overlapped" and self.train.promotion == "best_if_worse":
            raise ValueError("search.sampling=overlapped needs train.promotion=latest, as it waits for no evaluation")
        tasks = self.tasks
        checks_plainly = len(tasks) == 1 and not self.environment.is_set
        if self.warm_start.problems and self.warm_start.stop_accuracy is not None and not checks_plainly:
            raise ValueError("warm_start.stop_accuracy checks one task, without tools; use warm_start.stop_loss")
        if any(task.prompt.max_tokens > self.prompt.max_tokens for task in tasks):
            raise ValueError("a source's prompt.max_tokens is above the run's, which sizes the engine; raise that too")
        if any(source.own_settings for source in [*self.train.data, *self.train.ptx_data]):
            raise ValueError("only the sources under `data` can have their own grading, environment or prompt")
        if self.flow.search_shards > 1 and not self.flow.pools.search:
            raise ValueError("flow.search_shards needs flow.pools.search")
        return self
