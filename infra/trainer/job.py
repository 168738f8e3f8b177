"""What passes between a stage and its trainer processes: one job in, events and files out."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infra.machine.footprint import CPU_ROW_TOKENS
from mcts_core.config import EngineConfig, GradingConfig, PromptConfig, TrainConfig, TrainerConfig
from mcts_core.engine import Probe

# Folders and files of a round's output.
MODEL, STATE, ADAPTER, CRITIC = "model", "state", "adapter", "critic/weights.safetensors"
MODEL_FILE, ADAPTER_FILE = "model.safetensors", "adapter_model.safetensors"
ORDERS = "MCTS_DPO_ORDERS"  # names the pipe from which a rank reads, a line each: a job's file, or an order
MEASURE, SAVE, END = "measure", "save", "end"


@dataclass(frozen=True)
class Goal:
    """Training stops when greedy decoding answers `accuracy` of `problems`."""

    accuracy: float
    check_every: int
    problems: Path
    prompt: PromptConfig
    grading: GradingConfig
    engine: EngineConfig


@dataclass(frozen=True)
class Job:
    train: TrainConfig
    trainer: TrainerConfig
    seed: int
    work: Path
    model: Path
    """The weights to start from; under LoRA, those that the adapter sits on."""
    examples: Path
    reference: Path | None = None
    lessons: Path | None = None
    held_out: Path | None = None
    adapter: Path | None = None
    critic: Path | None = None
    state: Path | None = None
    """The previous round's DeepSpeed checkpoint."""
    checkpoint: Path | None = None
    """One from within this round."""
    first_update: int = 0
    peak_rate: float | None = None
    """Without `train.learning_rate`: the rate that the last round's movement calls for."""
    own_samples: bool = False
    """Whether the model wrote the examples. Only then is its movement watched: given text may be far from it."""
    temperature: float = 1.0
    """That at which the examples' answers are scored."""
    stop_loss: float | None = None
    stop_window: int = 1
    goal: Goal | None = None
    average_updates: int = 1
    split_trees: bool = False
    """Spread a problem's examples over several rows, if together they are more than a row's budget."""
    plugins: dict[str, list[Path]] = field(default_factory=dict)
    """Where to look for a plug-in that a rank cannot see by its address."""
    handover: Path | None = None
    """A folder in memory, to fill with the new weights before anything is saved."""
    gpus: list[str] = field(default_factory=list)
    """The ranks' own. By default, all."""
    yields_gpus: bool = False
    """Move out of them once the weights are ready."""
    beside_engine: bool = False
    """Leave half of the cores to an engine that runs meanwhile."""

    @property
    def row_tokens(self) -> int:
        return self.trainer.row_tokens or CPU_ROW_TOKENS

    @property
    def output(self) -> Path:
        return self.work / "output"

    @property
    def events(self) -> Path:
        return self.work / "events.jsonl"

    def emit(self, **event: Any) -> None:
        with self.events.open("a") as events:
            events.write(json.dumps(event) + "\n")


@dataclass(frozen=True)
class Result:
    curve: list[dict[str, float]]
    """Each update's figures."""
    probe: Probe | None
    packed: bool
    positions: int
    seconds: float
    """From the first reference pass to the last update."""
    held_out: dict[str, float] = field(default_factory=dict)
    obstacle: str | None = None
    """Why trees were not packed."""
    movement: float | None = None
    """How far the round moved the model on its own samples."""
    peak_rate: float | None = None
    """The peak rate that the round ended with."""
    entropy: float | None = None
    """The trained model's, in nats a token of those samples."""
    began: float = 0
    ended: float = 0
    """When the ranks took the job up, and when its last update ended."""
    lightened: int = 0
    """How often the job ran out of memory, and was started again in smaller pieces."""
