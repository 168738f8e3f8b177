"""Sharing a machine between the engine, a judge and the trainer: who gets which GPUs, and how much of each."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from infra.machine import footprint
from infra.machine.devices import Machine
from infra.machine.footprint import MEGABYTE, Shape
from mcts_core.config import Config, EngineConfig, TrainerConfig
from mcts_core.engine import USUAL_CAPACITY
from mcts_core.errors import UserError
from mcts_core.seeds import fingerprint

Settings = TypeVar("Settings", EngineConfig, TrainerConfig)
USABLE = 0.85  # of free memory; the rest is for fragments, and for SGLang's own activations
WEIGHTS_SHARE = 0.6  # the most of a server's memory that weights may take, or too few sequences would run
ROWS = (16384, 8192, 4096, 2048, footprint.CPU_ROW_TOKENS)
GPU_REQUESTS = 512  # of the embedded engine, whose step takes about as long for that many as for few
OWN_REPLICAS = ("--dp-size", "--dp", "--data-parallel-size")


def _filled(settings: Settings, **values: int | None) -> Settings:
    return settings.model_copy(update={k: value for k, value in values.items() if getattr(settings, k) is None})


def with_cpu_budgets(engine: EngineConfig, memory: int) -> EngineConfig:
    """Larger batches make a CPU no faster."""
    most = min(2048, memory // MEGABYTE // 8)
    return _filled(engine, batch_mb=most, cache_mb=most, max_requests=USUAL_CAPACITY)


@dataclass(frozen=True)
class ServerSlot:
    """Where one SGLang server runs, and the flags that make it fit there."""

    gpus: Sequence[str] = ()
    flags: Sequence[str] = ()


@dataclass(frozen=True)
class Placement:
    config: Config
    machine: Machine
    model: Path
    judges: Sequence[Path] = ()
    """Reward and value models, which run on the first GPU."""

    @functools.cached_property
    def shape(self) -> Shape:
        return Shape.of(self.model)

    @property
    def side_by_side(self) -> bool:
        """Whether the engine and the trainer both compute here, at the same time."""
        config = self.config
        elsewhere = config.engine.urls or config.flow.pools.search or config.flow.pools.train or config.trainer.hostfile
        return config.overlaps and not elsewhere

    @property
    def take_turns(self) -> bool:
        """Whether the trainer and the engine must leave the GPUs when they are not at work."""
        return bool(self.machine.gpus) and self.config.engine.share_gpu and not self.side_by_side

    @property
    def trainer_must_end(self) -> bool:
        """Whether that takes ending it. Under ZeRO-3, DeepSpeed can move only its own, compiled optimizer."""
        return self.take_turns and self.config.trainer.zero == 3

    @property
    def hands_over(self) -> bool:
        """Whether the trainer and an engine both belong to this process, so that weights can pass in memory."""
        config, pools = self.config, self.config.flow.pools
        elsewhere = pools.train or config.trainer.hostfile or config.engine.urls or (pools.search and pools.evaluate)
        return not (elsewhere or config.train.definition.makes_judge or self.trainer_must_end)

    def with_config(self, config: Config) -> "Placement":
        return self if config is self.config else replace(self, config=config)

    @property
    def trainer_gpus(self) -> list[str]:
        gpus = self.machine.gpus
        if not self.side_by_side or len(gpus) < 2:
            return gpus
        return gpus[-(self.config.trainer.ranks or len(gpus) // 2) :]

    @property
    def engine_gpus(self) -> list[str]:
        return [gpu for gpu in self.machine.gpus if gpu not in self.trainer_gpus] or self.machine.gpus

    @property
    def _crowded(self) -> bool:
        """Whether a GPU holds both at once."""
        at_once = self.side_by_side or not self.config.engine.share_gpu
        return at_once and self.engine_gpus == self.trainer_gpus and not self.config.engine.urls

    def _training_bytes(self, trainer: TrainerConfig) -> float:
        config, ranks = self.config.model_copy(update={"trainer": trainer}), trainer.ranks or len(self.trainer_gpus)
        return footprint.total(footprint.training(self.shape, config, "cuda", ranks, trainer.precision != "float32"))

    @functools.cached_property
    def trainer(self) -> TrainerConfig:
        """The settings, with what they leave open filled in."""
        trainer = self.config.trainer
        if not self.machine.gpus:
            return trainer
        trainer = trainer if trainer.hostfile else _filled(trainer, ranks=len(self.trainer_gpus))
        room = USABLE * self.machine.free_bytes / (2 if self._crowded else 1)
        # Shorter rows cost next to nothing, and recomputing costs a third more.
        sizes = [_filled(trainer, row_tokens=n, gradient_checkpointing=again) for again in (False, True) for n in ROWS]
        return next((sized for sized in sizes if self._training_bytes(sized) <= room), sizes[-1])

    @functools.cached_property
    def judge_bytes(self) -> float:
        return sum(footprint.judging(Shape.of(judge), self.config.engine) for judge in self.judges)

    def _engine_bytes(self, beside_judge: bool) -> float:
        taken = self._training_bytes(self.trainer) if self._crowded else 0
        return USABLE * self.machine.free_bytes - taken - (self.judge_bytes if beside_judge else 0)

    @functools.cached_property
    def engine(self) -> EngineConfig:
        """Likewise, for the embedded engine."""
        engine = self.config.engine
        if not self.machine.gpus:
            return with_cpu_budgets(engine, self.machine.total_bytes)
        engine = _filled(engine, max_requests=GPU_REQUESTS)
        bare = self.config.model_copy(update={"engine": _filled(engine, batch_mb=1, cache_mb=0)})
        needed = footprint.total(footprint.searching(self.shape, bare, "cuda", engine.precision != "float32"))
        spare = max(3, int(self._engine_bytes(beside_judge=True) - needed) // MEGABYTE)
        return _filled(engine, batch_mb=2 * spare // 3, cache_mb=spare // 3)

    @property
    def has_own_replicas(self) -> bool:
        """Whether the user has asked SGLang for several copies of the model in one server."""
        return bool(footprint.flag(self.config.engine, *OWN_REPLICAS))

    @property
    def kind(self) -> str:
        """Alike wherever a server would be started alike, but for the memory that happens to be free."""
        return fingerprint(self.config.model, self.take_turns, self._crowded, list(map(str, self.judges)))

    @functools.cached_property
    def split(self) -> int:
        """How many GPUs one copy of the model lies on, in SGLang."""
        engine, gpus = self.config.engine, len(self.engine_gpus)
        if given := footprint.flag(engine, "--tp-size", "--tp", "--tensor-parallel-size"):
            return int(given)
        if engine.urls or self.has_own_replicas:
            return 1
        weights, split = self.shape.parameters * (4 if engine.precision == "float32" else 2), 1
        while weights / split > WEIGHTS_SHARE * self._engine_bytes(beside_judge=True) and 2 * split <= gpus:
            split *= 2
        return split

    @functools.cached_property
    def slots(self) -> list[ServerSlot]:
        engine, gpus = self.config.engine, self.engine_gpus
        if not gpus:
            return [ServerSlot()] * (engine.servers or 1)
        each = len(gpus) if self.has_own_replicas else self.split
        if (engine.servers or 1) * each > len(gpus):
            raise UserError(f"{engine.servers or 1} SGLang server(s) of {each} GPU(s) do not fit on {len(gpus)} GPU(s)")
        slots = []
        for place in range(engine.servers or len(gpus) // each):
            flags = ["--tp-size", str(self.split)] if self.split > 1 else []
            flags += ["--enable-memory-saver"] if self.take_turns else []
            if self._crowded or (self.judges and not place):
                share = self._engine_bytes(beside_judge=not place) / self.machine.total_bytes
                flags += ["--mem-fraction-static", f"{max(share, 0.05):.2f}"]
            slots.append(ServerSlot(gpus[place * each : (place + 1) * each], flags))
        return slots
