"""The SGLang servers of one machine. On a pool, they outlast a stage, and the worker's next stage takes them over."""

import asyncio
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from infra.engines.sglang.server import Server, launch_command
from infra.machine.home import home
from infra.machine.placement import ServerSlot
from infra.processes.keeper import Note
from mcts_core.config import EngineConfig
from mcts_core.engine import together
from mcts_core.seeds import fingerprint

log = logging.getLogger("mcts_dpo")
# SGLang's `all` would add the embedding and the head, which we never adapt, to every step.
ADAPTED_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class Fleet:
    def __init__(
        self,
        config: EngineConfig,
        slots: Sequence[ServerSlot] = (ServerSlot(),),
        adapter_rank: int = 0,
        worker: int | None = None,
        kind: str = "",
    ) -> None:
        """With a `worker`'s process id, servers are kept for its next stage that has the same `kind` and settings."""
        # A slot for the base model and one for the adapter.
        adapting = ["--enable-lora", "--max-lora-rank", str(adapter_rank), "--max-loras-per-batch", "2"]
        adapting += ["--lora-target-modules", *ADAPTED_LAYERS, "--lora-strict-loading"]
        self.config, self.adapts = config, bool(adapter_rank)
        self.slots = [replace(slot, flags=[*slot.flags, *adapting]) for slot in slots] if adapter_rank else slots
        self.servers: dict[int, Server] = {}
        self.resting: set[str] = set()
        """The addresses of those that have given up their GPU memory."""
        flags = config.model_dump(include={"precision", "deterministic", "arguments", "share_gpu"})
        self._kind = fingerprint(launch_command(config), flags, kind, adapter_rank, [slot.gpus for slot in slots])
        self._note = None
        if worker and config.keep_seconds:
            self._note = Note.take(home() / "servers" / f"worker-{worker}.json", worker, config.keep_seconds)
        if self._note and self._note.text:
            self._take_over(json.loads(self._note.text))

    def _take_over(self, kept: dict[str, Any]) -> None:
        self.servers = dict(enumerate(Server(*each) for each in kept["servers"]))
        self.resting = set(kept["resting"])
        if kept["kind"] == self._kind:
            log.info("Taking over the SGLang servers that this worker has kept")
        else:
            self.stop()

    @property
    def urls(self) -> list[str]:
        return [server.url for _, server in sorted(self.servers.items())]

    def at(self, url: str) -> Server | None:
        return next((server for server in self.servers.values() if server.url == url), None)

    async def start_missing(self, model: Path) -> list[str]:
        """Start a server wherever none is alive, and return their addresses."""
        started = []
        for place, slot in enumerate(self.slots):
            if (old := self.servers.get(place)) and old.is_alive:
                continue
            if old:
                old.stop()
            self.servers[place] = server = Server.start(self.config, model, slot.gpus, slot.flags)
            log.info("Starting SGLang; its log is %s", server.log)
            started.append(server)
        await together(asyncio.to_thread(self._await, server) for server in started)
        return [server.url for server in started]

    def _await(self, server: Server) -> None:
        assert server.child is not None
        server.child.wait_until_answers(f"{server.url}/ready", "SGLang", self.config.start_seconds)

    @property
    def can_be_kept(self) -> bool:
        return bool(self._note and self.servers) and all(server.is_alive for server in self.servers.values())

    def keep(self) -> None:
        assert self._note is not None
        servers = [(each.url, each.log, each.pid) for _, each in sorted(self.servers.items())]
        text = json.dumps({"kind": self._kind, "servers": servers, "resting": sorted(self.resting)})
        self._note.leave(text, [server.child for server in self.servers.values() if server.child])
        self.servers = {}

    def stop(self) -> None:
        while self.servers:
            self.servers.popitem()[1].stop()
