"""Writing a LoRA adapter and its base as one model."""

import shutil
from pathlib import Path

from infra import models
from mcts_core.config.operations import Precision


def merge_adapter(base: Path, adapter: Path, precision: Precision, target: Path) -> None:
    """Write the merged model into the new folder `target`, which appears only once it is whole."""
    import peft

    from mcts_core.modelling.rounding import merged

    draft = target.with_name(f".{target.name}")
    shutil.rmtree(draft, ignore_errors=True)
    adapted = peft.PeftModel.from_pretrained(models.load_model(base, precision), adapter, torch_device="cpu")
    merged(adapted).save_pretrained(draft)
    models.copy_tokenizer(base, draft)
    draft.rename(target)
