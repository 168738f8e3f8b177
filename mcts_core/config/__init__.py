"""The one validated config tree."""

from mcts_core.config.data import DataConfig, GradingConfig, PromptConfig, SandboxConfig, Source
from mcts_core.config.loading import apply_overrides, flatten, read_yaml, validate
from mcts_core.config.method import (
    EvalConfig,
    JudgeConfig,
    MergeConfig,
    PairsConfig,
    SearchConfig,
    TrainConfig,
    WarmStartConfig,
)
from mcts_core.config.operations import EngineConfig, FlowConfig, TrackingConfig, TrainerConfig
from mcts_core.config.root import TINY_MODEL, Config, TinyModelConfig

__all__ = [
    "TINY_MODEL",
    "Config",
    "DataConfig",
    "EngineConfig",
    "EvalConfig",
    "FlowConfig",
    "GradingConfig",
    "JudgeConfig",
    "MergeConfig",
    "PairsConfig",
    "PromptConfig",
    "SandboxConfig",
    "SearchConfig",
    "Source",
    "TinyModelConfig",
    "TrackingConfig",
    "TrainConfig",
    "TrainerConfig",
    "WarmStartConfig",
    "apply_overrides",
    "flatten",
    "read_yaml",
    "validate",
]
