"""What the trainer's fork server does before it imports the worker. Nothing else may import this."""

import importlib
import sys

sys.modules["mlflow"] = None  # type: ignore[assignment]  # DeepSpeed's autotuner would import it, for a second
# Transformers imports these on first use, which would be in every round. Other families share most of Llama's.
for name in ("transformers.models.auto.modeling_auto", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
