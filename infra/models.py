"""Finding, building and loading Transformers models. Heavy imports wait until they are needed."""

import functools
import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infra.machine.devices import driver_version, gpu_count
from mcts_core.config import PromptConfig, TinyModelConfig
from mcts_core.config.operations import Precision
from mcts_core.config.section import as_list
from mcts_core.errors import UserError
from mcts_core.text.prompts import Prompter

if TYPE_CHECKING:
    import torch

_MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_TOKENIZER_FILES = ["token*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.jinja"]
_TOKENIZER_FILES += ["*.model", "*processor*.json", "chat_template.json"]
_LICENCES = ("LICENSE", "LICENCE", "NOTICE", "USE_POLICY", "COPYING")  # how the names of such files begin
VALUE_HEAD = "mcts_dpo_value_head"  # the key in config.json that makes a language model a value model
TINY_CONTEXT = 4096
SAMPLES, SAMPLE_BYTES = 1024, 1 << 14


def local_model(name: str) -> Path | None:
    """The folder that `name` stands for, or None for a hub name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise UserError(f"{folder} holds no config.json, so it is not a model folder")
        return folder.absolute()
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"there is no model folder {folder}")
    return None


@functools.cache
def _download(name: str, revision: str | None) -> Path:
    """A hub folder is named after its revision. One that is pinned and on disk needs no network."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # The config comes first: it names the commit, as for Transformers, and what is no model is refused at once.
        commit = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
        wanted = {"allow_patterns": _MODEL_FILES, "ignore_patterns": ["*/*", "consolidated*"]}
        folder = Path(snapshot_download(name, revision=commit, **wanted))  # type: ignore[call-overload]
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name, revision=commit, allow_patterns=["pytorch_model*.bin"])
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
        raise UserError(
            f"cannot get the model `{name}` from the Hugging Face hub ({type(error).__name__}). Check the name and "
            "the network; a gated model needs HF_TOKEN"
        ) from None
    return folder


def find_model(name: str, revision: str | None = None) -> Path:
    """A local folder with the model, downloaded from the hub if need be."""
    return local_model(name) or _download(name, revision)


def weights_fingerprint(folder: Path) -> str:
    """Tells one model's files from another's, on any machine, from samples spread through each of them."""
    digest = hashlib.sha256()
    for file in sorted(file for pattern in ("*.safetensors", "*.bin", "config.json") for file in folder.glob(pattern)):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                stream.seek(start)
                digest.update(stream.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def copy_tokenizer(source: Path, target: Path) -> None:
    """Copy a model's tokenizer to another's folder. Saving it anew might not give exactly the same one."""
    for pattern in _TOKENIZER_FILES:
        for file in source.glob(pattern):
            shutil.copyfile(file, target / file.name)


def licence_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.is_file() and file.name.upper().startswith(_LICENCES))


def fetch_papers(name: str | None, folder: Path) -> None:
    """Download the card and the licence of the hub's model `name` into its folder, as far as the hub can be reached."""
    from huggingface_hub import errors, snapshot_download

    patterns = ["README.md", *(f"{start}*" for each in _LICENCES for start in (each, each.lower(), each.title()))]
    if name:
        with suppress(errors.HfHubHTTPError, OSError):
            snapshot_download(name, revision=folder.name, allow_patterns=patterns)


def read_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_text())
    return config | {key: value for key, value in config.get("text_config", {}).items() if key != "architectures"}


def end_tokens(folder: Path) -> set[int]:
    """The ids that end generation, which a model may list in either of two files."""
    found: set[int] = set()
    for file in (folder / "config.json", folder / "generation_config.json"):
        listed = json.loads(file.read_text()).get("eos_token_id") if file.exists() else None
        found.update(as_list(listed))
    return found


def load_prompter(folder: Path, config: PromptConfig) -> Prompter:
    model = read_config(folder)
    context = model.get("max_position_embeddings") or model.get("n_positions")
    if context and config.max_tokens > context:
        raise UserError(f"prompt.max_tokens is {config.max_tokens}, but the model's context is {context} tokens")
    return Prompter(load_tokenizer(folder), config, end_tokens(folder))


def is_reward_model(folder: Path) -> bool:
    return any("SequenceClassification" in name for name in read_config(folder).get("architectures") or ())


def is_judge(folder: Path) -> bool:
    return is_reward_model(folder) or VALUE_HEAD in read_config(folder)


def has_vision_tower(folder: Path) -> bool:
    config = json.loads((folder / "config.json").read_text())
    return "vision_config" in config and any(
        "ForConditionalGeneration" in name for name in config.get("architectures") or ()
    )


def default_device() -> "torch.device":
    """The GPU if the machine shows one. Raises `UserError` if torch cannot use it, since a CPU would take days."""
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda")
    if not (gpu_count() and driver_version()):
        return torch.device("cpu")
    if torch.version.cuda:
        cause = f"torch is built for CUDA {torch.version.cuda}, which the driver ({driver_version()}) does not offer"
        remedy = "Update the driver, or install a torch that is built for it"
    else:
        cause, remedy = f"torch {torch.__version__} is built for CPUs alone", "Install a CUDA build of torch"
    raise UserError(f"this machine has a GPU, but {cause}. {remedy}, or set CUDA_VISIBLE_DEVICES= to use the CPU")


def dtype_of(precision: Precision) -> "torch.dtype":
    import torch

    half = precision == "bfloat16" or (precision == "auto" and torch.cuda.is_available())
    return torch.bfloat16 if half else torch.float32


def load_model(folder: Path, precision: Precision, *, reward: bool = False) -> Any:
    """On the CPU, in evaluation mode. Missing weights are an error, where Transformers would make up random ones."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    family: Any = transformers.AutoModelForSequenceClassification if reward else transformers.AutoModelForCausalLM
    if not reward and has_vision_tower(folder):  # kept whole, so that what is saved has the form that a server loaded
        family = transformers.AutoModelForImageTextToText
    new_head = reward and not is_reward_model(folder)
    extra = {"num_labels": 1} if new_head else {}
    # On a GPU, Transformers would else fetch kernels from its hub and run them, and fail where it has no network.
    model, report = family.from_pretrained(
        folder, dtype=dtype_of(precision), output_loading_info=True, use_kernels=False, **extra
    )
    missing = [name for name in report["missing_keys"] if not new_head or name.startswith(model.base_model_prefix)]
    if missing:
        raise UserError(
            f"the checkpoint in {folder} lacks {len(missing)} of its model's tensors, such as {min(missing)}"
        )
    return model.eval()


def build_tiny_model(folder: Path, config: TinyModelConfig, seed: int) -> None:
    """An untrained Llama whose tokens are bytes, so that it can read any text."""
    import safetensors.torch
    import tokenizers
    import torch
    import transformers

    alphabet = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>")
    width = config.heads * config.head_width
    shape = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=len(alphabet),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        max_position_embeddings=TINY_CONTEXT,
        initializer_range=width**-0.5,
        bos_token_id=0,
        eos_token_id=1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed % 2**64)
        model = transformers.LlamaForCausalLM(shape)
    # The model's own `save_pretrained` would import DeepSpeed, which takes seconds and prints to standard output.
    shape.save_pretrained(folder)
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    tokenizer.save_pretrained(folder)


def width(folder: Path) -> int:
    """The size of the model's hidden state. One that gives it no known name is taken for a 1B model."""
    config = read_config(folder)
    return int(next((config[name] for name in ("hidden_size", "n_embd", "d_model") if name in config), 2048))
