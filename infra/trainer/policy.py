"""The model under training: building it with its adapter and critic, and saving it in a form that can be served."""

import functools
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from infra import models
from infra.trainer import distributed
from infra.trainer.job import ADAPTER, ADAPTER_FILE, CRITIC, MODEL, MODEL_FILE, Job
from infra.trainer.memory_file import write_tensors
from mcts_core.learning.normaliser import CONFIG_KEY
from mcts_core.modelling import onednn
from mcts_core.modelling.rounding import merged
from mcts_core.modelling.scoring import Scorer


def _load(job: Job, folder: Path) -> Any:
    torch.manual_seed(job.seed)  # a new head starts the same on every rank
    return models.load_model(folder, job.trainer.precision, reward=job.train.definition.head == "reward")


def _adapted(job: Job, model: Any) -> Any:
    """The model under its LoRA adapter, if the job has one: the saved adapter, or else a new one."""
    lora = job.train.lora
    if not lora.rank:
        return model
    import peft

    if job.adapter:
        return peft.PeftModel.from_pretrained(model, job.adapter, is_trainable=True, torch_device="cpu")
    torch.manual_seed(job.seed)
    task = "SEQ_CLS" if job.train.definition.head == "reward" else "CAUSAL_LM"
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type=task, r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.modules)
    )


def _freeze_vision_tower(model: Any) -> None:
    """Leave the parts that read images untrained. Text never reaches them, and ZeRO expects gradients for all else."""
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


def _on_cpu(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copy a state dict to main memory, with tied weights as one tensor and all others apart.

    Under ZeRO-1 and 2 all tensors are views of one buffer, and would be taken for tied.
    """
    copies: dict[tuple[int, torch.Size], torch.Tensor] = {}
    for tensor in state.values():
        if (key := (tensor.data_ptr(), tensor.shape)) not in copies:
            copies[key] = tensor.to("cpu", copy=tensor.untyped_storage().nbytes() > tensor.nbytes)
    return {name: copies[tensor.data_ptr(), tensor.shape] for name, tensor in state.items()}


class Trained:
    """A round's weights in the forms that are served and stored. The model under training stays as it is."""

    def __init__(self, job: Job, scorer: Scorer, state: dict[str, torch.Tensor]) -> None:
        """`state` is the whole state; under ZeRO-3 the scorer itself holds only shards."""
        self.job, self.scorer, self.state = job, scorer, _on_cpu(state)

    def _part(self, name: str) -> dict[str, torch.Tensor]:
        return {key.removeprefix(name): value for key, value in self.state.items() if key.startswith(name)}

    @functools.cached_property
    def model(self) -> Any:
        """A copy on the CPU, with any adapter merged into it."""
        model = _adapted(self.job, _load(self.job, self.job.model))
        model.load_state_dict(self._part("model."), strict=not self.job.train.lora.rank)
        return merged(model) if self.job.train.lora.rank else model

    @functools.cached_property
    def _whole(self) -> tuple[Any, dict[str, torch.Tensor]]:
        """The whole model's tensors, with a model that knows the names which they have on disk."""
        if self.job.train.lora.rank or self.job.averages:
            return self.model, self.model.state_dict()
        sharded = self.job.trainer.zero == 3
        return _load(self.job, self.job.model) if sharded else self.scorer.model, self._part("model.")

    def _adapter(self, folder: Path) -> dict[str, torch.Tensor]:
        """Write the adapter's config, and return its tensors."""
        import peft

        self.scorer.model.peft_config["default"].save_pretrained(folder)
        return dict(
            peft.get_peft_model_state_dict(self.scorer.model, self._part("model."), save_embedding_layers=False)
        )

    def hand_over(self, folder: Path) -> None:
        """Write the new weights into a folder in memory: the adapter if it has a file for one, and else the model."""
        if (folder / ADAPTER_FILE).is_symlink():
            write_tensors(folder / ADAPTER_FILE, self._adapter(folder))
            return
        model, weights = self._whole
        untied = remove_tied_weights_from_state_dict(dict(weights), model)
        write_tensors(folder / MODEL_FILE, revert_weight_conversion(model, untied))
        model.config.save_pretrained(folder)
        for file in self.job.model.glob("generation_config.json"):
            shutil.copyfile(file, folder / file.name)
        models.copy_tokenizer(self.job.model, folder)

    def save(self, normaliser: dict[str, Any] | None = None) -> None:
        """Write the model, or its adapter, and any critic into the job's output folder."""
        job, critic = self.job, self._part("critic.")
        if critic:
            (job.output / CRITIC).parent.mkdir(parents=True)
            safetensors.torch.save_file(critic, job.output / CRITIC)
        if job.train.lora.rank:
            adapter = self._adapter(job.output / ADAPTER)
            safetensors.torch.save_file(adapter, job.output / ADAPTER / ADAPTER_FILE, {"format": "pt"})
            if not job.saves_whole_model:
                return
        model, weights = self._whole
        if normaliser:
            setattr(model.config, CONFIG_KEY, normaliser)
        # A value head is one vector, kept in the config so that the folder stays a plain language model.
        if job.train.definition.head == "value":
            setattr(model.config, models.VALUE_HEAD, {name: tensor.tolist() for name, tensor in critic.items()})
        model.save_pretrained(job.output / MODEL, state_dict=dict(weights))
        models.copy_tokenizer(job.model, job.output / MODEL)
