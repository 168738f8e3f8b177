"""Settings of where and how fast things run. They may change at any time in a run's life."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from mcts_core.config.effects import Changes, Free, Value
from mcts_core.config.section import NAMES_CODE, OneOrMany, Section, Url

Precision = Literal["auto", "float32", "bfloat16"]
EngineRounding = Annotated[Value, Changes("search", "evaluate", how="rounding")]
EngineSpeed = Annotated[Value, Changes("search", "evaluate", how="speed")]
TrainerRounding = Annotated[Value, Changes("warm_start", "train", how="rounding")]
TrainerSpeed = Annotated[Value, Changes("warm_start", "train", how="speed")]


class EngineConfig(Section):
    kind: EngineRounding[Literal["auto", "embedded", "sglang"]] = "auto"
    """`auto` is SGLang when `urls` or `command` is set, or there is a GPU and `$SGLANG_PYTHON`; else embedded."""
    urls: EngineSpeed[Annotated[list[Url], OneOrMany]] = []
    """Running SGLang servers, one a replica."""
    weights_dir: Free[str | None] = None
    """A folder that those servers see at the same path. Weights are copied there before they are loaded."""
    command: EngineSpeed[list[str]] = []
    """What starts a server. By default `$SGLANG_PYTHON -m sglang.launch_server`."""
    arguments: EngineRounding[list[str]] = []
    """More flags for it, such as `[--tp-size, 2]`."""
    servers: EngineSpeed[PositiveInt | None] = None
    """How many servers to start. By default one a GPU, or one for each group of GPUs that the model needs."""
    share_gpu: EngineSpeed[bool] = True
    """The engine and the trainer take turns on the GPUs, and each gives up its memory while the other runs."""
    keep_seconds: Free[NonNegativeFloat] = 3600
    """How long a pool's worker keeps its idle servers for its next stage."""
    deterministic: EngineRounding[bool] = False
    """Start SGLang in its deterministic mode."""
    start_seconds: Free[PositiveFloat] = 900
    """How long a server may take to start."""
    request_seconds: Free[PositiveFloat] = 1800
    """How long one request may take."""
    probe_tolerance: Free[PositiveFloat | None] = None
    """The mean error allowed in a probe's log-probabilities. By default 0.002 in float32, else 0.15."""
    precision: EngineRounding[Precision] = "auto"
    """`auto` is bfloat16 on a GPU, and follows `cpu_precision` on a CPU."""
    cpu_precision: EngineRounding[Literal["auto", "float32"]] = "auto"
    """`auto` is bfloat16 if the CPU has instructions for it and the model is more than 128 wide, else float32."""
    problems_in_flight: EngineSpeed[PositiveInt | None] = None
    """Problems searched or evaluated at once. By default as many as keep every server full."""
    max_requests: EngineSpeed[PositiveInt | None] = None
    """Sequences in the embedded engine's batch: by default 128 on a CPU, and 512 on a GPU. With SGLang, requests in
    flight to each replica: by default it follows from the replica's memory."""
    batch_tokens: EngineSpeed[PositiveInt] = 1024
    """Prompt tokens that the embedded engine admits to one step."""
    batch_mb: EngineSpeed[PositiveInt | None] = None
    """The embedded engine's memory for the keys and values of running sequences. By default two thirds of what the
    model leaves free on a GPU, and at most 2048 on a CPU."""
    cache_mb: EngineSpeed[NonNegativeInt | None] = None
    """Its memory for cached prefixes. By default the other third, and at most 2048 on a CPU."""


class TrainerConfig(Section):
    ranks: TrainerSpeed[PositiveInt | None] = None
    """Training processes on this machine. By default one a GPU, or one."""
    hostfile: TrainerSpeed[str | None] = None
    """A DeepSpeed hostfile, to train on several machines. They must share `flow.scratch_dir`."""
    launcher_arguments: TrainerSpeed[list[str]] = []
    """More flags for DeepSpeed's launcher, such as `[--ssh_port, 2222]`. Its Slurm and MPI runners do not work."""
    zero: TrainerSpeed[Literal[0, 1, 2, 3]] = 0
    """The ZeRO stage. In bfloat16, 0 runs as 1."""
    offload_optimizer: TrainerSpeed[bool] = False
    """Keep the optimizer's state in main memory (ZeRO 1 to 3)."""
    precision: TrainerRounding[Precision] = "auto"
    """`auto` is bfloat16 on a GPU, and follows `cpu_precision` on a CPU."""
    cpu_precision: TrainerRounding[Literal["auto", "float32"]] = "auto"
    """`auto` is bfloat16 if the CPU has instructions for it and the model is more than 128 wide, else float32."""
    packing: TrainerSpeed[bool] = True
    """Train trees as packed rows. The loss is the same without."""
    row_tokens: TrainerSpeed[PositiveInt | None] = None
    """The token budget of one forward pass. A larger tree gets a row to itself. By default as many as fit on the GPU,
    up to 16,384, and 1,024 on a CPU."""
    logit_chunk: TrainerSpeed[PositiveInt] = 1024
    """Positions whose logits are in memory at once."""
    gradient_checkpointing: TrainerSpeed[bool | None] = None
    """Recompute activations in the backward pass. By default only on a GPU that is too small without."""
    checkpoint_every: TrainerSpeed[PositiveInt | None] = 200
    """Updates between checkpoints within a round."""


class PoolsConfig(Section):
    prepare: Free[str | None] = None
    """The Prefect work pool of this stage. With null it runs in place."""
    search: Free[str | None] = None
    """Likewise."""
    pairs: Free[str | None] = None
    """Likewise."""
    train: Free[str | None] = None
    """Likewise; also for the warm start."""
    evaluate: Free[str | None] = None
    """Likewise."""


class FlowConfig(Section):
    pools: PoolsConfig = PoolsConfig()
    search_shards: Free[PositiveInt] = 1
    """The parts that a round's search splits into, each one flow run on the search pool."""
    retries: Free[NonNegativeInt] = 4
    """Further attempts at a stage that failed for a reason that may pass."""
    retry_seconds: Free[NonNegativeFloat] = 10
    """The wait before the first of them. It doubles each time."""
    lease_seconds: Free[PositiveFloat] = 120
    """How long a silent process keeps its right to advance the run."""
    pending_seconds: Free[PositiveFloat] = 3600
    """How long a stage may take to start once a worker has taken it, as when it waits for a node."""
    patience: Free[PositiveInt | None] = None
    """Stop when this many evaluations in a row have not beaten the best on validation."""
    save_minutes: Free[NonNegativeFloat] = 10
    """Save the weights once this much training is unsaved; a kill then costs no more. A round that is evaluated is
    always saved."""
    keep_models: Free[PositiveInt | None] = 3
    """Keep this many of the latest saves, beside those of round 0, the best round and the one that the last round began
    from. Any other round is trained again when its weights are asked for. With null, keep every save."""
    grading_workers: Free[PositiveInt] = 4
    """Processes of our own graders, and sandboxes, at once."""
    scratch_dir: Free[str | None] = None
    """Where a stage writes before it commits. By default inside the run's folder, or in `$MCTS_DPO_HOME` for S3."""


class TrackingConfig(Section):
    enabled: Free[bool] = True
    """Mirror the run to MLflow."""
    uri: Free[Url | None] = None
    """By default `$MLFLOW_TRACKING_URI`, or a SQLite file in `$MCTS_DPO_HOME`."""
    experiment: Free[str] = "mcts-dpo"
    """The MLflow experiment."""
    model_name: Free[Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None] = None
    """The name in MLflow's registry, which a run's forks then share. By default each run has its own."""
    on_round: Free[Annotated[str | None, NAMES_CODE]] = None
    """Your function, as `file.py:name`, which is called with the figures of each finished round."""
    upload_champion: Free[bool] = True
    """When a run ends, copy its best weights to MLflow, so that the registered model loads on any machine."""
