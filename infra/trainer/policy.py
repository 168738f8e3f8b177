"""The model under training: building it with its adapter and critic, and saving it in a form that can be served."""

import shutil
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch

from infra import models
from infra.trainer import distributed
from infra.trainer.job import ADAPTER, CRITIC, MODEL, Job
from mcts_core.learning.normaliser import CONFIG_KEY
from mcts_core.modelling import onednn
from mcts_core.modelling.rounding import unbiased_bfloat16
from mcts_core.modelling.scoring import Scorer

_TOKENIZER_FILES = (
    "token*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.jinja",
    "*.model",
    "*processor*.json",
    "chat_template.json",
)


def _load(job: Job, folder: Path) -> Any:
    torch.manual_seed(job.seed)  # a new head starts the same on every rank
    return models.load_model(folder, job.trainer.precision, reward=job.train.definition.head == "reward")


def _adapted(job: Job, model: Any) -> Any:
    lora = job.train.lora
    if not lora.rank:
        return model
    import peft

    if job.adapter:
        return peft.PeftModel.from_pretrained(model, job.adapter, is_trainable=True)
    torch.manual_seed(job.seed)
    task = "SEQ_CLS" if job.train.definition.head == "reward" else "CAUSAL_LM"
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type=task, r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.modules)
    )


def _freeze_vision_tower(model: Any) -> None:
    """Text never reaches it, and ZeRO expects a gradient for whatever is trained."""
    parts = (model.get_decoder(), model.get_output_embeddings() or model.score)
    textual = {id(parameter) for part in parts for parameter in part.parameters()}
    for parameter in model.parameters():
        parameter.requires_grad &= id(parameter) in textual


def build_scorer(job: Job, device: torch.device, reference: Path | None = None) -> Scorer:
    """The policy, or the given reference. Under ZeRO-3 it is in shards, and has yet to choose its path."""
    with distributed.loading(job, device):
        base = _load(job, reference or job.model)
    model, sharded = base if reference else _adapted(job, base), job.trainer.zero == 3
    if hasattr(base.config, "vision_config"):
        _freeze_vision_tower(base)
    if device.type == "cpu":
        onednn.accelerate(model)
    critic = job.train.definition.head in ("critic", "value") and not reference
    options = job.trainer.model_dump(include={"packing", "logit_chunk"})
    scorer = Scorer(model.to(device), critic=critic, choose=not sharded, **options)
    if scorer.critic is not None and job.critic:
        safetensors.torch.load_model(scorer.critic, job.critic)
    return scorer


def _merged(model: Any, seed: int) -> Any:
    """PEFT would add an adapter in the base's type, and in bfloat16 round most of it away."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, layer in model.named_modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        halves = {key: p for key, p in layer.get_base_layer().named_parameters() if p.dtype == torch.bfloat16}
        cast(Any, layer).float().merge()
        for key, parameter in halves.items():
            parameter.data = unbiased_bfloat16(parameter, f"{name}.{key}", seed)
    return model.unload()


def save(job: Job, scorer: Scorer, state: dict[str, torch.Tensor], normaliser: dict[str, Any] | None) -> Any:
    """`state` is the whole state to save; under ZeRO-3 the scorer itself holds only shards. Returns the saved model."""

    def part(name: str) -> dict[str, torch.Tensor]:
        return {key.removeprefix(name): value for key, value in state.items() if key.startswith(name)}

    if scorer.critic is not None:
        (job.output / CRITIC).parent.mkdir(parents=True)
        safetensors.torch.save_file({k: v.cpu().clone() for k, v in part("critic.").items()}, job.output / CRITIC)
    model, weights = scorer.model, None
    if job.train.lora.rank or job.average_updates > 1 or job.goal:
        model = _adapted(job, _load(job, job.model))
        model.load_state_dict(part("model."), strict=not job.train.lora.rank)
    elif job.trainer.zero == 3:
        # A model that was loaded in shards does not know its tensors' names on disk, which servers go by.
        model, weights = _load(job, job.model), part("model.")
    elif models.dtype_of(job.trainer.precision) == torch.bfloat16:
        model.load_state_dict(part("model."))
    if job.train.lora.rank:
        model.save_pretrained(job.output / ADAPTER)
        model = _merged(model, job.seed)
    if normaliser:
        setattr(model.config, CONFIG_KEY, normaliser)
    # A value head is one vector, kept in the config so that the folder stays a plain language model.
    if job.train.definition.head == "value":
        setattr(model.config, models.VALUE_HEAD, {name: tensor.tolist() for name, tensor in part("critic.").items()})
    # Under ZeRO-1 and 2 all parameters are views of one buffer, which safetensors would take for tied weights.
    for parameter in () if weights else model.parameters():
        if parameter.untyped_storage().nbytes() > parameter.nbytes:
            parameter.data = parameter.data.to("cpu", copy=True)
    model.save_pretrained(job.output / MODEL, state_dict=weights)
    # Copied, not saved anew, so that the tokenizer stays exactly the one that the model came with.
    for pattern in _TOKENIZER_FILES:
        for file in job.model.glob(pattern):
            shutil.copyfile(file, job.output / MODEL / file.name)
    return model
