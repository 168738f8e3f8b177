"""How much memory search and training will take, worked out from a model's config alone."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from mcts_core.config import Config, EngineConfig
from mcts_core.engine import USUAL_CAPACITY

MEGABYTE = 1 << 20
CPU_ROW_TOKENS = 1024
BASE_BYTES = {"cpu": 600 * MEGABYTE, "cuda": 1500 * MEGABYTE}  # Python and its libraries; CUDA's context and kernels
GPU_PROGRAM_BYTES = 2048 * MEGABYTE  # a guess at the main memory of a process that has loaded CUDA


@dataclass(frozen=True)
class Shape:
    parameters: int
    linear_sides: int
    """Inputs plus outputs, summed over the linear layers: a LoRA adapter has this many parameters a rank."""
    layers: int
    width: int
    inner_width: int
    """Of the feed-forward layers that one token passes through."""
    query_width: int
    key_width: int
    vocabulary: int

    @classmethod
    def of(cls, model: Path | Any) -> "Shape":
        """From a folder or a Transformers config. No weights are read or made."""
        import torch
        import transformers

        whole = transformers.AutoConfig.from_pretrained(model) if isinstance(model, Path) else model
        family: Any = transformers.AutoModelForCausalLM
        if hasattr(whole, "vision_config"):
            family = transformers.AutoModelForImageTextToText
        with torch.device("meta"):
            empty = family.from_config(whole)
        config = whole.get_text_config()

        def setting(*names: str, default: int) -> int:
            return next(
                (getattr(config, name) for name in names if isinstance(getattr(config, name, None), int)), default
            )

        width = config.hidden_size
        heads = setting("num_attention_heads", default=1)
        head = setting("head_dim", default=width // heads)
        inner = setting("moe_intermediate_size", "intermediate_size", default=4 * width)
        linear = [layer for layer in empty.get_decoder().modules() if isinstance(layer, torch.nn.Linear)]
        return cls(
            parameters=sum(parameter.numel() for parameter in empty.parameters()),
            linear_sides=sum(layer.in_features + layer.out_features for layer in linear),
            layers=config.num_hidden_layers,
            width=width,
            inner_width=inner * setting("num_experts_per_tok", default=1),
            query_width=heads * head,
            key_width=setting("num_key_value_heads", default=heads) * head,
            vocabulary=config.vocab_size,
        )


@dataclass(frozen=True)
class Part:
    name: str
    size: float
    remedy: str = ""
    """The setting that shrinks it."""


def total(parts: list[Part]) -> float:
    return sum(part.size for part in parts)


def training(shape: Shape, config: Config, device: str, ranks: int, half: bool) -> list[Part]:
    """The peak of one rank, when its row is full."""
    trainer, lora, number = config.trainer, config.train.lora.rank, 2 if half else 4
    zero = max(trainer.zero, int(half))
    trained = lora * shape.linear_sides or shape.parameters
    smaller = "raise trainer.zero or trainer.ranks" + ("" if lora else ", or set train.lora.rank")

    def shared_from(stage: int) -> int:
        return ranks if zero >= stage else 1

    # AdamW's two moments. ZeRO adds a float32 copy of the weights, and one of the gradients during a step.
    optimizer = trained * (16 if zero else 8) / shared_from(1)
    if trainer.offload_optimizer and device == "cuda":
        optimizer = 0
    tokens = max(trainer.row_tokens or CPU_ROW_TOKENS, config.prompt.max_tokens)
    # What one layer keeps of one token for the backward pass. Norms work in float32.
    layer: float = number * (4 * shape.inner_width + 4 * shape.width + 2 * shape.query_width + 6 * shape.key_width)
    layer += 4 * 2 * shape.width + (4 * shape.linear_sides / shape.layers / 2 if lora and half else 0)
    kept = shape.layers * layer
    if trainer.gradient_checkpointing:
        kept = shape.layers * shape.width * number + 2 * layer
    fewer = "lower trainer.row_tokens" if tokens > config.prompt.max_tokens else "lower prompt.max_tokens"
    logits = min(tokens, trainer.logit_chunk) * shape.vocabulary * (4 + 2 * half)
    return [
        Part("the program", BASE_BYTES[device]),
        Part("weights", shape.parameters * number / shared_from(3), "set trainer.zero=3, and raise trainer.ranks"),
        Part("the copy that an adapter is merged into", shape.parameters * number * bool(lora and device == "cpu")),
        Part("gradients", trained * (6 if half else 4) / shared_from(2), smaller),
        Part("the optimizer", optimizer, f"{smaller}, or set trainer.offload_optimizer=true"),
        Part(
            "activations",
            tokens * kept,
            fewer if trainer.gradient_checkpointing else "set trainer.gradient_checkpointing=true",
        ),
        Part("logits", logits, "lower trainer.logit_chunk"),
    ]


def beside_gpus(shape: Shape, config: Config, ranks: int, half: bool, servers: int, parks: bool) -> list[Part]:
    """The main memory of a run on GPUs. If the trainer `parks`, each rank waits there while the engine has its GPU."""
    held = {part.name: part.size for part in training(shape, config, "cpu", ranks, half)}
    state = held["the optimizer"] * (parks or config.trainer.offload_optimizer)
    fewer = "lower trainer.ranks, or set trainer.zero=3, under which the ranks end after each round"
    return [
        Part("the programs", (1 + ranks + servers) * GPU_PROGRAM_BYTES),
        Part("the ranks' copies of the model", ranks * held["weights"] * parks, fewer),
        Part("the optimizer", ranks * state, "set train.lora.rank"),
        Part("the weights that are handed over", 0 if config.train.lora.rank else held["weights"]),
    ]


def flag(engine: EngineConfig, *names: str) -> str | None:
    """The value that `engine.arguments` gives one of SGLang's flags."""
    words = [part for word in engine.arguments for part in word.split("=", 1)]
    return next((value for name, value in pairwise(words) if name in names), None)


def judging(shape: Shape, engine: EngineConfig) -> float:
    """A reward or value model on a GPU, with one row in flight."""
    number = 4 if engine.precision == "float32" else 2
    row = 4 * engine.batch_tokens * (3 * shape.inner_width + 6 * shape.width)
    return BASE_BYTES["cuda"] + number * (shape.parameters + row)


def searching(shape: Shape, config: Config, device: str, half: bool, split: int = 0) -> list[Part]:
    """The embedded engine with its batch and its cache full; or the least that SGLang needs on each of `split` GPUs."""
    engine, number = config.engine, 2 if half else 4
    token = 2 * shape.layers * shape.key_width * (4 if device == "cpu" else number)
    weights = shape.parameters * number
    if split:
        return [
            Part("the program", 2 * BASE_BYTES[device]),
            Part("weights", weights / split, "take more GPUs, or a smaller model"),
            Part("one sequence's keys and values", config.prompt.max_tokens * token / split, "lower prompt.max_tokens"),
        ]
    longest, requests = config.prompt.max_tokens * token, engine.max_requests or USUAL_CAPACITY
    batch = max(longest, min((engine.batch_mb or 0) * MEGABYTE, requests * longest))
    step = engine.batch_tokens * number * (3 * shape.inner_width + 6 * shape.width)
    return [
        Part("the program", BASE_BYTES[device]),
        Part(
            "weights",
            weights,
            "set engine.precision=bfloat16" if not half else "set engine.kind=sglang, on several GPUs",
        ),
        Part("running sequences", batch, "lower engine.batch_mb"),
        Part("cached prefixes", (engine.cache_mb or 0) * MEGABYTE, "lower engine.cache_mb"),
        Part("one step", step + requests * shape.vocabulary * 12, "lower engine.max_requests"),
    ]
