"""Which models may take the fast paths: packed trees in the trainer, and shared prefixes in the embedded engine.

Both replace a model's attention and its masks. A short self-check cannot tell whether that is right, because windows,
chunks and position scaling only show in long sequences. So a family is listed here only once the tests compare it with
a plain forward pass beyond its window. Every other model takes a slower path through Transformers' own code.
"""

from typing import Any

import torch

from mcts_core.engine import BFLOAT16_TOLERANCE, FLOAT32_TOLERANCE

FAST_FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma3_text"),
    *("gpt2", "gpt_neox", "granite", "olmo2", "olmo3", "phi3", "smollm3", "starcoder2"),
)


def obstacle(config: Any) -> str | None:
    """Why a model with this config must take the slow path, or None."""
    if config.model_type not in FAST_FAMILIES:
        return f"the fast one is not known to be right for {config.model_type}"
    if rescales_at(config):
        return "its position encoding depends on the length of the sequence"
    unusual = (
        "attn_logit_softcapping",
        "use_bidirectional_attention",
        "attention_chunk_size",
        "reorder_and_upcast_attn",
    )
    setting = next((name for name in unusual if getattr(config, name, None)), None)
    if setting:
        return f"its config sets {setting}"
    return None


def rescales_at(config: Any) -> int | None:
    """The length beyond which long RoPE encodes every position differently, the early ones too; None without it."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    found = [part for part in (rope, *rope.values()) if isinstance(part, dict) and part.get("rope_type") == "longrope"]
    return int(found[0]["original_max_position_embeddings"]) if found else None


def rounding_tolerance(dtype: torch.dtype) -> float:
    """How far a fast path's result may lie from the plain one in a self-check, by rounding alone."""
    return FLOAT32_TOLERANCE if dtype == torch.float32 else BFLOAT16_TOLERANCE


def trial_tokens(model: Any, count: int) -> list[int]:
    """Ordinary tokens for a self-check. The lowest ids are often untrained, and in bfloat16 they amplify rounding."""
    vocabulary = model.config.get_text_config().vocab_size
    return [(vocabulary // 50 + 3 + step) % vocabulary for step in range(count)]
