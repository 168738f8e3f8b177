"""The engines that implement `mcts_core.engine.Engine`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from infra.machine.devices import gpu_count
from mcts_core.engine import Engine

if TYPE_CHECKING:  # so that `benchmarks.gpu` runs on a machine that has only PyTorch and Transformers
    from mcts_core.config import EngineConfig


def uses_sglang(config: EngineConfig) -> bool:
    if config.kind != "auto":
        return config.kind == "sglang"
    return bool(config.urls or config.command or (os.environ.get("SGLANG_PYTHON") and gpu_count()))


def create_engine(config: EngineConfig) -> Engine:
    """An engine with no weights yet."""
    if uses_sglang(config):
        from infra.engines.sglang.client import SGLangEngine

        return SGLangEngine(config)
    from infra.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine(config)
