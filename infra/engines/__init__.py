"""The engines that implement `mcts_core.engine.Engine`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from infra.machine.devices import gpu_count
from mcts_core.engine import Engine

if TYPE_CHECKING:  # so that `benchmarks.gpu` runs on a machine that has only PyTorch and Transformers
    from infra.machine.placement import Placement
    from mcts_core.config import EngineConfig

SGLANG_ADAPTS = ("llama", "mistral", "qwen2", "qwen3")  # dense models, all of whose linear layers it can adapt


def uses_sglang(config: EngineConfig) -> bool:
    if config.kind != "auto":
        return config.kind == "sglang"
    return bool(config.urls or config.command or (os.environ.get("SGLANG_PYTHON") and gpu_count()))


def takes_adapters(placement: Placement) -> bool:
    """Whether the engine is given a LoRA adapter, in place of a whole model with the adapter merged into it."""
    from infra import models

    engine, lora = placement.config.engine, placement.config.train.lora
    if not (lora.rank and uses_sglang(engine)):
        return bool(lora.rank)
    known = lora.modules == "all-linear" and models.read_config(placement.model).get("model_type") in SGLANG_ADAPTS
    return known and not engine.urls and placement.split == 1 and not placement.has_own_replicas


def create_engine(placement: Placement, worker: int | None = None) -> Engine:
    """An engine with no weights yet. `worker` is the process of a pool's worker, which keeps servers between stages."""
    config = placement.config
    if uses_sglang(config.engine):
        from infra.engines.sglang.client import SGLangEngine
        from infra.engines.sglang.fleet import Fleet

        if config.engine.urls:
            return SGLangEngine(config.engine)
        rank = config.train.lora.rank if takes_adapters(placement) else 0
        return SGLangEngine(config.engine, Fleet(config.engine, placement.slots, rank, worker, placement.kind))
    from infra.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine(placement.engine, core_sharers=2 if placement.side_by_side else 1)
