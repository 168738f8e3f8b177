"""Memory estimates. `benchmarks.memory` sets them against measured peaks."""

import pytest
import transformers

from flows.checks import doctor
from flows.recipes.configuring import RECIPES, load_config, recipe_names
from infra.machine import footprint
from infra.machine.placement import with_cpu_budgets
from infra.run import Run
from mcts_core.errors import UserError

GIGABYTE = 10**9
_EIGHT_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
_SEVEN_B = _EIGHT_HEADS | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_MISTRAL = ("mistral", _SEVEN_B | {"vocab_size": 32000}, 7.24)
# From the models' cards, with their parameters in billions.
MODELS = {
    "akjindal53244/Arithmo-Mistral-7B": _MISTRAL,
    "upaya07/Arithmo2-Mistral-7B": _MISTRAL,
    "meta-llama/Meta-Llama-3-8B-Instruct": ("llama", _SEVEN_B | {"vocab_size": 128256}, 8.03),
    "Qwen/Qwen3-4B-Instruct-2507": (
        "qwen3",
        _EIGHT_HEADS
        | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "head_dim": 128}
        | {"vocab_size": 151936, "tie_word_embeddings": True},
        4.02,
    ),
    "Qwen/Qwen2.5-0.5B-Instruct": (
        "qwen2",
        {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14}
        | {"num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True},
        0.494,
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        "llama",
        {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
        | {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True},
        0.1345,
    ),
    "HuggingFaceTB/SmolLM2-360M-Instruct": (
        "llama",
        {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 15}
        | {"num_key_value_heads": 5, "vocab_size": 49152, "tie_word_embeddings": True},
        0.3618,
    ),
}
HARDWARE = {"a CPU with 8 GB": ("cpu", 1, 8), "one 80 GB GPU": ("cuda", 1, 80), "eight 40 GB GPUs": ("cuda", 8, 40)}
HARDWARE |= {"a CPU with 16 GB": ("cpu", 1, 16), "one 24 GB GPU": ("cuda", 1, 24)}


def hardware_of(recipe):
    text = (RECIPES / f"{recipe}.yaml").read_text()
    comment = " ".join(line.lstrip("# ") for line in text.splitlines() if line.startswith("#"))
    named = [hardware for words, hardware in HARDWARE.items() if words in comment]
    return named[0] if named else hardware_of(text.partition("base: ")[2].split()[0])


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if load_config(name).model != "tiny"])
def test_a_recipe_fits_the_hardware_that_its_comment_names(recipe):
    config, (device, ranks, gigabytes) = load_config(recipe), hardware_of(recipe)
    model_type, sizes, billions = MODELS[config.model]
    shape, half = footprint.Shape.of(transformers.AutoConfig.for_model(model_type, **sizes)), device == "cuda"
    assert shape.parameters == pytest.approx(billions * 1e9, rel=0.002)
    config = config.model_copy(update={"engine": with_cpu_budgets(config.engine, gigabytes * GIGABYTE)})
    searching = footprint.searching(shape, config, device, half, int(config.engine.kind == "sglang"))
    for parts in (footprint.training(shape, config, device, ranks, half), searching):
        assert 2 * shape.parameters / ranks < footprint.total(parts) < 0.9 * gigabytes * GIGABYTE, parts


def test_doctor_names_the_setting_to_change(tmp_path, monkeypatch):
    model_type, sizes, _ = _MISTRAL
    transformers.AutoConfig.for_model(model_type, **sizes).save_pretrained(tmp_path / "model")

    def check(*overrides):
        with Run(str(tmp_path / "run"), load_config(None, [f"model={tmp_path}/model", *overrides])) as run:
            return doctor.Doctor(run, doctor.planned_machine("80GB", 1)).memory()

    with pytest.raises(UserError, match=r"training needs about 1\d\d.*the optimizer.*train.lora.rank"):
        check()
    with pytest.raises(UserError, match=r"activations.*trainer.gradient_checkpointing=true"):
        check("train.lora.rank=8", "prompt.max_tokens=16000", "trainer.gradient_checkpointing=false")
    assert "a rank" in check("train.lora.rank=8", "prompt.max_tokens=16000")


def test_doctor_sizes_a_run_for_another_machine(cli, tmp_path):
    from transformers import LlamaConfig

    LlamaConfig().save_pretrained(tmp_path)  # 7B, with no weights
    (tmp_path / "model.safetensors").touch()
    asked = ["doctor", "grpo", f"model={tmp_path}", "trainer.zero=2", "trainer.gradient_checkpointing=true"]
    assert "training needs about" in cli(*asked, "--gpu", "80GB", code=2).out
    sized = cli(*asked, "engine.kind=sglang", "--gpu", "80GB", "--gpus", "8").out
    assert all(
        text in sized for text in ("80 GB a GPU", "8 SGLang server(s)", "8 training rank(s)", "row_tokens=16384")
    )
    assert "such as 80GB" in cli(*asked, "--gpu", "H100", code=2).err
