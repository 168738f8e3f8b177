"""The root of the config tree."""

from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from mcts_core.config.built_in import OBJECTIVES
from mcts_core.config.data import DataConfig, GradingConfig, PromptConfig
from mcts_core.config.loading import flatten
from mcts_core.config.method import (
    OUTCOME_JUDGES,
    EvalConfig,
    PairsConfig,
    SearchConfig,
    TrainConfig,
    WarmStartConfig,
)
from mcts_core.config.operations import EngineConfig, FlowConfig, TrackingConfig, TrainerConfig
from mcts_core.config.section import Section

TINY_MODEL = "tiny"


class TinyModelConfig(Section):
    layers: PositiveInt = 2
    """Layers of the byte-level Llama that `model: tiny` builds."""
    heads: PositiveInt = 4
    """Its attention heads."""
    head_width: PositiveInt = 16
    """Their width."""


class Config(Section):
    model: str
    """A hub name, a folder, or `tiny` for a small untrained model built on the spot."""
    seed: int = 0
    """Seeds sampling and training."""
    rounds: NonNegativeInt = 3
    """Rounds to run. A larger number extends a finished run."""
    tiny: TinyModelConfig = TinyModelConfig()
    data: DataConfig = DataConfig()
    prompt: PromptConfig = PromptConfig()
    grading: GradingConfig = GradingConfig()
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

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        # A user's objective is checked when a run starts, so that merely reading a config runs no one's code.
        if self.train.objective in OBJECTIVES and (conflict := self.train.definition.conflict(self.train)):
            raise ValueError(conflict)
        if self.trainer.offload_optimizer and self.trainer.zero == 0:
            raise ValueError("trainer.offload_optimizer needs trainer.zero of 1, 2 or 3")
        if self.flow.search_shards > 1 and not self.flow.pools.search:
            raise ValueError("flow.search_shards needs flow.pools.search")
        if self.train.group.reward == "judge" and self.search.judge.kind in OUTCOME_JUDGES:
            raise ValueError("train.group.reward=judge needs a search.judge.kind of self, graded or reward_model")
        return self
