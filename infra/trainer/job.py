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
    """When a warm start has learned enough, as greedy decoding shows on validation problems."""

    accuracy: float | None
    """The accuracy to stop at. With None, it stops once the score no longer rises, and keeps its best weights."""
    check_every: int
    """The most updates between two checks."""
    problems: Path
    """A file with one `Problem` a line."""
    prompt: PromptConfig
    grading: GradingConfig
    engine: EngineConfig


@dataclass(frozen=True)
class Job:
    """All that the trainer's processes, or ranks, need to know for one round."""

    train: TrainConfig
    """The objective and the optimizer."""
    trainer: TrainerConfig
    """How the work is spread over the machine."""
    seed: int
    """Seeds the order of the examples, and any new weights."""
    work: Path
    """A folder for the job's events, checkpoints and output."""
    model: Path
    """The weights to start from; under LoRA, those that the adapter sits on."""
    examples: Path
    """A file with one `ExampleGroup` a line."""
    reference: Path | None = None
    """The reference model or the teacher, if the loss has one."""
    is_own_reference: bool = False
    """Whether the reference is the model itself, as it stands before the round's updates."""
    ptx_examples: Path | None = None
    """A file of supervised examples to mix in (PTX)."""
    held_out: Path | None = None
    """A file of pairs on which a reward model is measured."""
    adapter: Path | None = None
    """The LoRA adapter to go on with."""
    critic: Path | None = None
    """PPO's value head, to go on with."""
    state: Path | None = None
    """The previous round's DeepSpeed checkpoint."""
    checkpoint: Path | None = None
    """A checkpoint from within this round, to resume from."""
    first_update: int = 0
    """How many updates earlier rounds have made."""
    peak_rate: float | None = None
    """Without `train.learning_rate`: the rate that the last round's movement calls for."""
    own_samples: bool = False
    """Whether the model wrote the examples. Only then is its movement watched: given text may be far from it."""
    temperature: float = 1.0
    """The temperature at which the examples' answers are scored."""
    stop_loss: float | None = None
    """Stop once the mean loss of the last `stop_window` updates is below this."""
    stop_window: int = 1
    goal: Goal | None = None
    """Stop once this is met."""
    average_updates: int = 1
    """Above 1, the result is a moving average of the weights, over about this many updates."""
    average_every: int = 1
    """The weights join that average after every so many updates."""
    round_share: float | None = None
    """The result is a moving average over rounds, in which this round's weights have this share."""
    split_trees: bool = False
    """Spread a problem's examples over several rows, if together they are more than a row's budget."""
    plugins: dict[str, list[Path]] = field(default_factory=dict)
    """Where to look for a plug-in that a rank cannot see by its address."""
    saves_whole_model: bool = True
    """Under LoRA: whether to save the merged model, beside the adapter."""
    handover: Path | None = None
    """A folder in memory, to fill with the new weights before anything is saved."""
    gpus: list[str] = field(default_factory=list)
    """The GPUs that the ranks may use. By default, all."""
    yields_gpus: bool = False
    """Whether to move out of the GPUs once the weights are ready, for an engine to use them."""
    beside_engine: bool = False
    """Leave half of the cores to an engine that runs meanwhile."""

    @property
    def row_tokens(self) -> int:
        return self.trainer.row_tokens or CPU_ROW_TOKENS

    @property
    def averages(self) -> bool:
        """Whether the result is an average, and not the latest weights."""
        return self.average_updates > 1 or self.round_share is not None

    @property
    def output(self) -> Path:
        return self.work / "output"

    @property
    def events(self) -> Path:
        return self.work / "events.jsonl"

    def emit(self, **event: Any) -> None:
        """Append an event to the file that the `Learner` follows."""
        with self.events.open("a") as events:
            events.write(json.dumps(event) + "\n")


@dataclass(frozen=True)
class Result:
    """What a job did."""

    curve: list[dict[str, float]]
    """Each update's figures."""
    probe: Probe | None
    """What an engine must reproduce with the new weights. A reward model has none."""
    packed: bool
    """Whether each tree's examples were packed into one row."""
    positions: int
    """How many token positions went through the model."""
    seconds: float
    """The time of the reference passes and the updates."""
    held_out: dict[str, float] = field(default_factory=dict)
    """A reward model's accuracy on held-out pairs, with its interval."""
    obstacle: str | None = None
    """Why trees were not packed."""
    movement: float | None = None
    """How far the round moved the model on its own samples."""
    peak_rate: float | None = None
    """The peak rate that the round ended with."""
    entropy: float | None = None
    """The trained model's entropy, in nats a token of those samples."""
    best_update: int | None = None
    """Where validation has chosen the weights: how many updates they have had."""
    began: float = 0
    """When the ranks took the job up."""
    ended: float = 0
    """When its last update ended."""
    lightened: int = 0
    """How often the job ran out of memory, and was started again in smaller pieces."""
