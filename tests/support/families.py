"""Tiny random models of many families. Whatever in them depends on length begins to matter at 16 tokens."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import architecture

WINDOW = 16
_WINDOWED = {"sliding_window": WINDOW}
_ALTERNATING = _WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
_QWEN_WINDOW = _WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}

# By name: the model type, its settings, and whether it should take the fast paths.
FAMILIES = {
    "llama": ("llama", {}, True),
    "mistral": ("mistral", _WINDOWED, True),
    "mixtral": ("mixtral", _WINDOWED | _LOCAL_EXPERTS, True),
    "qwen2": ("qwen2", _QWEN_WINDOW, True),
    "qwen3": ("qwen3", _QWEN_WINDOW, True),
    "qwen3_moe": ("qwen3_moe", _QWEN_WINDOW | _EXPERTS, True),
    "gemma": ("gemma", {}, True),
    "gemma3_text": ("gemma3_text", _ALTERNATING, True),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, True),
    "gpt_neox": ("gpt_neox", {"num_key_value_heads": 4}, True),
    "granite": ("granite", {"logits_scaling": 4.0}, True),
    "olmo2": ("olmo2", {}, True),
    "olmo3": ("olmo3", _ALTERNATING, True),
    "phi3": ("phi3", _WINDOWED, True),
    "smollm3": ("smollm3", _ALTERNATING | {"use_sliding_window": True, "no_rope_layers": [1, 0]}, True),
    "starcoder2": ("starcoder2", _WINDOWED, True),
    "phi3 with long RoPE": ("phi3", {"original_max_position_embeddings": WINDOW, "rope_parameters": _LONG_ROPE}, False),
    "qwen2_moe": ("qwen2_moe", _QWEN_WINDOW | _EXPERTS | {"shared_expert_intermediate_size": 16}, False),
    "phimoe": ("phimoe", _WINDOWED | _LOCAL_EXPERTS, False),
    "llama4_text": (
        "llama4_text",
        _LOCAL_EXPERTS
        | {
            "attention_chunk_size": WINDOW,
            "floor_scale": WINDOW,
            "no_rope_layers": [1, 0],
            "intermediate_size_mlp": 64,
        },
        False,
    ),
    "gemma2": ("gemma2", _WINDOWED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}, False),
    "gpt_oss": ("gpt_oss", _WINDOWED | _LOCAL_EXPERTS, False),
    "qwen3_next": ("qwen3_next", _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}, False),
    "qwen3_5_text": ("qwen3_5_text", _HYBRID | {"rope_parameters": _MULTIMODAL_ROPE}, False),
    "cohere2": ("cohere2", _ALTERNATING, False),
    "mamba": ("mamba", {}, False),
    "qwen3_5": (None, {}, False),
}


def with_vision_tower(model_type="qwen3_5"):
    text_type, changes, _ = FAMILIES[f"{model_type}_text"]
    text = architecture(text_type, pad_token_id=0, **changes).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if model_type == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        vision["vision_use_head"] = False
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": text["hidden_size"], "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def family(name):
    model_type, changes, _ = FAMILIES[name]
    return architecture(model_type, pad_token_id=0, **changes) if model_type else with_vision_tower(name)


def with_image_processor(folder):
    """What a server needs beside Gemma 3's weights before it starts."""
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names).save_pretrained(folder)
    settings = {"image_processor_type": "Gemma3ImageProcessor", "processor_class": "Gemma3Processor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def as_published(folder):
    """Gemma 3's own checkpoints name the tower's tensors otherwise than a model that was made from a config."""
    tensors = load_file(file := folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for name, t in tensors.items()}
    file.unlink()
    save_file(renamed, file, {"format": "pt"})
    return folder
