"""An SGLang server that we start, from its own environment, and stop."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from infra.machine.footprint import flag
from infra.machine.home import home
from infra.machine.placement import OWN_REPLICAS
from infra.processes.children import RANKS_ON_LOOPBACK, Child, Command, free_port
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


def on_loopback(rendezvous: Path | None) -> dict[str, str]:
    """The variables that keep a server's inner sockets on loopback. `--host` covers only its HTTP port.

    Its ranks meet in the file `rendezvous`. Without one they meet over TCP, for which torch listens on every interface.
    """
    variables = RANKS_ON_LOOPBACK | {"SGLANG_HOST_IP": "127.0.0.1"}
    if rendezvous:
        rendezvous.unlink(missing_ok=True)
        variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = rendezvous.as_uri()
    return variables


def _environment(program: str, gpus: Sequence[str]) -> dict[str, str | None]:
    # Users set these for the trainer, and SGLang's memory saver does not start under `expandable_segments`.
    changes: dict[str, str | None] = dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
    # The saver is preloaded, and so would look for the CUDA runtime only in the system's folders, and not beside torch.
    if runtime := next(Path(program).parent.parent.glob("lib/python*/site-packages/nvidia/*/lib/libcudart.so*"), None):
        changes["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, (os.getenv("LD_LIBRARY_PATH"), str(runtime.parent))))
    if gpus:
        changes["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return changes | {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}


@dataclass
class Server:
    """`child` is None where another process has started it."""

    url: str
    log: str
    pid: int
    child: Child | None = None

    @classmethod
    def start(cls, config: EngineConfig, model: Path, gpus: Sequence[str] = (), flags: Sequence[str] = ()) -> Self:
        """It is not ready yet. The user's own flags come last, and so overrule the others."""
        port, command = free_port(), launch_command(config)
        words = [*command, "--model-path", str(model), "--host", "127.0.0.1", "--port", str(port), *flags]
        words.append("--sleep-on-idle")  # else a resting server spins a core
        if gpus:  # bfloat16 logits move in steps of 0.125, which blurs which token was the closest call
            words.append("--enable-fp32-lm-head")
        if config.precision != "auto":
            words += ["--dtype", config.precision]
        if config.deterministic:
            words.append("--enable-deterministic-inference")
        log = home() / "logs" / f"sglang-{port}.log"
        # Replicas inside one server would take each other for their own ranks, if they met in one file.
        rendezvous = None if flag(config, *OWN_REPLICAS) else log.with_suffix(".rendezvous")
        child = Child([*words, *config.arguments], log, _environment(command[0], gpus) | on_loopback(rendezvous))
        return cls(f"http://127.0.0.1:{port}", str(log), child.process.pid, child)

    @property
    def is_alive(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        return False

    def tail(self) -> str:
        return Command((), Path(self.log), os.environ).tail()

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            if self.is_alive:
                supervisor = psutil.Process(self.pid)
                supervisor.terminate()
                supervisor.wait(5)
        if self.child:
            self.child.stop()
