"""DeepSpeed's set-up, and sums over ranks."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.utils import clip_grad_norm_
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from torch import Tensor
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from infra import models
from infra.trainer.job import Job
from mcts_core.modelling.rounding import dithered
from mcts_core.modelling.scoring import Scorer

RENDEZVOUS = "MCTS_DPO_RENDEZVOUS"
LONGEST_WAIT = timedelta(hours=2)  # the other ranks wait while the first saves a model, or tries it on validation
GATHERED = {"cpu": 10_000_000, "cuda": 200_000_000}
CPU_BUCKET = 20_000_000  # DeepSpeed's default communication buffers take gigabytes


def join() -> torch.device:
    """Join the other ranks, and return this one's device."""
    # Else the first start on a CPU compiles a shared-memory operator for minutes, and needs a compiler for it.
    # The table is replaced, not changed, because its first reading probes every operator, which takes a second.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    device = models.default_device()
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    place = os.environ.get(RENDEZVOUS)
    deepspeed.init_distributed(init_method=place, rank=rank, world_size=ranks, timeout=LONGEST_WAIT, verbose=False)
    return device


def _settings(job: Job, device: torch.device) -> dict[str, Any]:
    """DeepSpeed's config for a job."""
    train, trainer = job.train, job.trainer
    half = models.dtype_of(trainer.precision) == torch.bfloat16
    # Without ZeRO, DeepSpeed sends bfloat16 down an older path whose updates strayed from float32's in our tests.
    zero: dict[str, Any] = {"stage": max(trainer.zero, int(half))}
    if trainer.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    if device.type == "cpu":
        zero |= {"reduce_bucket_size": CPU_BUCKET, "allgather_bucket_size": CPU_BUCKET}
    if trainer.zero == 3:  # by default it may keep a billion gathered parameters, and updates as many at once
        zero |= dict.fromkeys(("stage3_max_live_parameters", "stage3_max_reuse_distance"), GATHERED[device.type])
        zero |= {"sub_group_size": GATHERED[device.type], "stage3_prefetch_bucket_size": GATHERED[device.type] // 4}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # updates differ in their number of rows
        "gradient_clipping": train.max_grad_norm,
        "bf16": {"enabled": half},
        "zero_optimization": zero,
        # Under ZeRO-1 this would bring another optimizer and checkpoint format, so `Float32Sums` does it there.
        "data_types": {"grad_accum_dtype": "fp32"} if trainer.zero > 1 else {},
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 1 << 30,
    }


@contextmanager
def loading(job: Job, device: torch.device) -> Iterator[None]:
    """Under ZeRO-3, Transformers builds a model in shards while this is open, so that no rank holds all of it."""
    marker = HfDeepSpeedConfig(_settings(job, device)) if job.trainer.zero == 3 else None
    try:
        yield
    finally:
        del marker
        unset_hf_deepspeed_config()


def start_engine(job: Job, scorer: Scorer, device: torch.device) -> Any:
    """Wrap the model in a DeepSpeed engine, with AdamW."""
    train = job.train
    if job.trainer.gradient_checkpointing:
        scorer.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    trained = [(p, len(getattr(p, "ds_shape", p.shape)) > 1) for p in scorer.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p, is_matrix in trained if is_matrix], "weight_decay": train.weight_decay},
        {"params": [p for p, is_matrix in trained if not is_matrix], "weight_decay": 0.0},
    ]
    # PyTorch's own AdamW, because each of DeepSpeed's is compiled on first use. Each update sets its own rate.
    optimizer = torch.optim.AdamW([g for g in groups if g["params"]], 0.0, train.adam_betas, fused=True)
    engine = deepspeed.initialize(model=scorer.train(), optimizer=optimizer, config=_settings(job, device))[0]
    if dist.get_world_size() == 1 and engine.zero_optimization_stage() == 0:
        engine.enable_backward_allreduce = False  # with no peer, it would only copy every gradient twice
    if engine.bfloat16_enabled():
        _dither(engine, job.seed)

    def clip() -> None:
        """As DeepSpeed does without ZeRO, where it would throw the norm away."""
        engine._global_grad_norm = clip_grad_norm_(scorer.parameters(), train.max_grad_norm)

    engine.clip_fp32_gradients = clip
    engine.module_state_dict = functools.partial(_module_state, engine, engine.module_state_dict)
    return engine


def _module_state(engine: Any, make: Any, *given: Any, exclude_frozen_parameters: bool = False, **options: Any) -> Any:
    """DeepSpeed's `module_state_dict`, which by itself drops a frozen tied weight under only the first of its names."""
    state = make(*given, exclude_frozen_parameters=exclude_frozen_parameters, **options)
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        if exclude_frozen_parameters and not parameter.requires_grad:
            state.pop(name, None)
    return state


def _dither(engine: Any, seed: int) -> None:
    """Add noise below bfloat16's precision to the optimizer's float32 weights.

    The model that runs and is saved is those weights, rounded. With the noise, it shows small updates on average.
    """
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            safe_set_full_fp32_param(parameter, dithered(safe_get_full_fp32_param(parameter), name, seed))


class Float32Sums:
    """Adds up an update's gradients over its rows. In bfloat16, a row that is small beside the sum would be lost."""

    def __init__(self, engine: Any, rows: int) -> None:
        needed = rows > 1 and engine.bfloat16_enabled() and engine.zero_optimization_stage() == 1
        self._parameters, self._sums = list(engine.module.parameters()) if needed else [], dict[Tensor, Tensor]()

    def take(self) -> None:
        """Move the gradients of the last backward pass into the sums."""
        for parameter in self._parameters:
            if parameter.grad is None:
                continue
            if parameter in self._sums:
                self._sums[parameter] += parameter.grad
            else:
                self._sums[parameter] = parameter.grad.float()
            parameter.grad = None

    def give_back(self) -> None:
        """Make the sums the parameters' gradients, for the optimizer's step."""
        while self._sums:
            parameter, whole = self._sums.popitem()
            parameter.grad = whole.to(parameter.dtype)


def move(engine: Any, device: torch.device, away: bool) -> None:
    """Take the model and the optimizer from their device to main memory, or bring them back."""
    sharded = engine.zero_optimization_stage()
    if sharded and away:
        engine.offload_states(pin_memory=False)
    elif sharded:
        engine.reload_states()
    # DeepSpeed moves only what ZeRO manages, and so not the frozen weights under an adapter.
    rest = [p for p in engine.module.parameters() if not (sharded and p.requires_grad)]
    if not sharded:
        rest += [tensor for state in engine.optimizer.state.values() for tensor in state.values()]
    for tensor in rest:
        tensor.data = tensor.data.to("cpu" if away else device)
    torch.cuda.empty_cache()


@contextmanager
def for_scoring(job: Job, scorer: Scorer, device: torch.device) -> Iterator[Any]:
    """Give the model in a form that can score. Under ZeRO-3 that takes an engine, which gathers each layer."""
    if job.trainer.zero < 3:
        yield scorer
        return
    engine = deepspeed.initialize(model=scorer.requires_grad_(False), config=_settings(job, device))[0]
    yield engine
    engine.destroy()


def restore(engine: Any, job: Job, folder: Path, tag: str) -> dict[str, Any]:
    """Load a checkpoint, and return what was saved with it. Its settings for AdamW give way to the job's."""
    wanted = [{name: group[name] for name in ("weight_decay", "betas")} for group in engine.optimizer.param_groups]
    _, saved = engine.load_checkpoint(str(folder), tag, load_module_strict=not job.train.lora.rank)
    for group, settings in zip(engine.optimizer.param_groups, wanted, strict=True):
        group.update(settings)
    if engine.zero_optimization_stage():
        engine.optimizer.clip_grad = job.train.max_grad_norm
    return dict(saved)


def whole_state(engine: Any, without_frozen: bool = False) -> dict[str, Tensor]:
    """The model's state dict, gathered from any shards. Every rank must call this."""
    if engine.zero_optimization_stage() == 3:
        return dict(engine._zero3_consolidated_16bit_state_dict(without_frozen) or {})
    return dict(engine.module_state_dict(exclude_frozen_parameters=without_frozen))


def unrounded_state(engine: Any, without_frozen: bool = False) -> dict[str, Tensor]:
    """The whole state, with the optimizer's float32 copy of each trained tensor."""
    state = whole_state(engine, without_frozen)
    if not engine.bfloat16_enabled():
        return state
    names = defaultdict(list)  # tied weights have several
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            names[parameter].append(name)
    for parameter, aliases in names.items():
        exact = safe_get_full_fp32_param(parameter)
        if dist.get_rank() == 0:
            state |= dict.fromkeys(aliases, exact.cpu())
    return state


def gather(value: Any) -> list[Any]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def total(figures: Mapping[str, float]) -> dict[str, float]:
    """Sum each figure over the ranks, which may each have only some of them."""
    parts = gather(dict(figures))
    return {name: sum(part.get(name, 0.0) for part in parts) for name in sorted(set().union(*parts))}
