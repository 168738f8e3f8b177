"""Where this machine keeps what is not part of any run: the local Prefect and MLflow, logs and cached models."""

import os
import sys
from pathlib import Path

ENVIRONMENT = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "TOKENIZERS_PARALLELISM": "true",  # when it is unset, every child process earns a warning
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for PyTorch's large CPU tensors, which else spend long in page faults
    "TRANSFORMERS_VERBOSITY": "error",
}


def home() -> Path:
    folder = Path(os.environ.get("MCTS_DPO_HOME") or Path.home() / ".mcts-dpo").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def set_default_environment() -> None:
    """No telemetry and no noise, for this process and its children, unless the user has chosen otherwise."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
