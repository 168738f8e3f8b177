"""Fitting PyTorch to this machine's CPU: its cores and its instructions."""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from infra import models
from infra.machine.devices import gpu_count
from mcts_core.config import EngineConfig, TrainerConfig

Settings = TypeVar("Settings", EngineConfig, TrainerConfig)
NARROW = 128  # up to this width, a model's matrix products are too small to gain from threads or from bfloat16


def core_count() -> int:
    """The cores that are ours: within this process's affinity, and its container's quota."""
    import joblib

    return int(joblib.cpu_count(only_physical_cores=True))


@functools.cache
def has_bfloat16() -> bool:
    with suppress(OSError):
        return bool(re.search(r"\b(avx512|amx)_bf16\b", Path("/proc/cpuinfo").read_text()))
    return False


def _is_narrow(model: Path) -> bool:
    return models.width(model) <= NARROW


def with_cpu_precision(config: Settings, model: Path) -> Settings:
    """The settings, with `precision: auto` turned into bfloat16 where this CPU gains by that."""
    open_to_it = config.precision == config.cpu_precision == "auto"
    if open_to_it and has_bfloat16() and not _is_narrow(model) and not gpu_count():
        return config.model_copy(update={"precision": "bfloat16"})
    return config


def thread_count(model: Path, processes: int = 1) -> int:
    """It never follows the machine's load, because the number of threads changes rounding, and so a resumed run."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdigit() and int(chosen):
        return int(chosen)
    return 1 if _is_narrow(model) else max(1, core_count() // processes)
