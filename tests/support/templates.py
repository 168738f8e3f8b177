"""The chat templates that TRL ships, each on a tokenizer of bytes, and a model that writes given turns."""

import json
from importlib.resources import files

import tokenizers
import transformers

from mcts_core.engine import Sample

FOLDER = files("trl") / "chat_templates"
NAMES = sorted(file.name.removesuffix(".jinja") for file in FOLDER.iterdir() if file.name.endswith(".jinja"))
# The tokens that end a turn, by how the template's name begins.
ENDS = {
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "laguna": ["</assistant>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "": ["<|im_end|>"],
}


def ends_of(name):
    return next(ends for start, ends in ENDS.items() if name.startswith(start))


def tokenizer_with(name):
    level, (eos, *others) = tokenizers.pre_tokenizers.ByteLevel, ends_of(name)
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted(level.alphabet()))}, []))
    inner.pre_tokenizer, inner.decoder = level(add_prefix_space=False, use_regex=False), tokenizers.decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token=eos, pad_token="<pad>", extra_special_tokens=others
    )
    made.chat_template, made.name_or_path = (FOLDER / f"{name}.jinja").read_text(), name
    return made


def model_folder(name, folder):
    """All of a model but its weights."""
    tokenizer = tokenizer_with(name)
    tokenizer.save_pretrained(folder)
    ends = tokenizer.convert_tokens_to_ids(ends_of(name))
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "max_position_embeddings": 16384, "eos_token_id": ends})
    )
    return folder


class Reciter:
    """An engine whose one episode has these turns, each given as ids. The last is repeated."""

    def __init__(self, turns):
        self.turns, self.prefixes = turns, []

    async def sample(self, prefix, draws, **_):
        whole = self.turns[min(len(self.prefixes), len(self.turns) - 1)]
        self.prefixes.append(prefix)
        cut = (whole[: draw.max_tokens] for draw in draws)
        return [Sample(tokens, [-0.1] * len(tokens), "eos" if tokens == whole else "length") for tokens in cut]
