import shutil

import pytest

from infra import models
from mcts_core.config import PromptConfig, TinyModelConfig

PLAIN = PromptConfig(template="{question}\n", instruction="", answer_format="####{answer}", response_tokens=64)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    models.build_tiny_model(folder, TinyModelConfig(), seed=0)
    return folder


@pytest.fixture(scope="session")
def other_tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other-tiny")
    models.build_tiny_model(folder, TinyModelConfig(), seed=1)
    return folder


@pytest.fixture(scope="session")
def prompter(tiny):
    return models.load_prompter(tiny, PLAIN)


def architecture(name, **changes):
    """A small random model of another family, with the tiny model's vocabulary."""
    import torch
    import transformers

    sizes = {"vocab_size": 258, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "eos_token_id": 1}
    if name != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, bos_token_id=0, initializer_range=0.2, **sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def saved(model, tokenizer_from, folder):
    model.save_pretrained(folder)
    for file in tokenizer_from.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def plain_logprobs(model, prefix, tokens):
    """The yardstick: one ordinary forward pass."""
    import torch

    model = models.load_model(model, "float32") if hasattr(model, "glob") else model
    with torch.no_grad():
        logits = model(torch.tensor([prefix + tokens])).logits[0, len(prefix) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()


def weight_gap(first, second):
    from safetensors.torch import load_file

    a, b = (load_file(folder / "model.safetensors") for folder in (first, second))
    assert a.keys() == b.keys()
    return max(float((a[name].float() - b[name].float()).abs().max()) for name in a)
