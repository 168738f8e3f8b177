"""An SGLang server that we start, from its own environment, and stop."""

import os
import secrets
import shlex
from pathlib import Path

from infra.machine.devices import gpu_count
from infra.machine.home import home
from infra.processes.children import Child, free_port
from mcts_core.config import EngineConfig
from mcts_core.errors import UserError


def launch_command(config: EngineConfig) -> list[str]:
    if config.command:
        return config.command
    if python := os.environ.get("SGLANG_PYTHON"):
        return [*shlex.split(python), "-P", "-m", "sglang.launch_server"]
    raise UserError(
        "SGLang needs an environment of its own. Set SGLANG_PYTHON to that environment's python, "
        "or engine.urls to a running server"
    )


class Server:
    def __init__(self, config: EngineConfig, model: Path) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.admin_key = secrets.token_urlsafe(24)
        flags = ["--model-path", str(model), "--host", "127.0.0.1", "--port", str(port)]
        if config.precision != "auto":
            flags += ["--dtype", config.precision]
        if config.share_gpu and gpu_count():
            flags.append("--enable-memory-saver")
        if config.deterministic:
            flags.append("--enable-deterministic-inference")
        # Users set these for the trainer, and SGLang's memory saver does not start under `expandable_segments`.
        environment: dict[str, str | None] = dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
        environment |= {"SGLANG_ADMIN_API_KEY": self.admin_key, "SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}
        log = home() / "logs" / f"sglang-{port}.log"
        self.child = Child([*launch_command(config), *flags, *config.arguments], log, environment)
