"""Starting the trainer's processes, on this machine or through DeepSpeed's launcher."""

import atexit
import os
import re
import shutil
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

from infra.machine.devices import gpu_count
from infra.machine.home import home
from infra.processes.children import RANKS_ON_LOOPBACK, Child, Command, child_environment, free_port, python_module
from infra.processes.fork_server import ForkServer
from infra.trainer.job import END, ORDERS, Job
from infra.trainer.memory_file import address_of
from mcts_core.config import TrainerConfig
from mcts_core.errors import FinalError, TrainerError, UserError

PRELOADED, RANK = "infra.trainer.preloaded", "infra.trainer.rank"
FULL_DISK_BYTES = 1 << 20
POLL_SECONDS, EXIT_SECONDS = 0.01, 30
_idle: list[ForkServer] = []  # kept for the life of this process, so that only its first round pays for imports
_numbers = count()


def rank_count(config: TrainerConfig) -> int:
    if not config.hostfile:
        return config.ranks or gpu_count() or 1
    try:
        return sum(map(int, re.findall(r"^[^#\n]*slots=(\d+)", Path(config.hostfile).read_text(), re.MULTILINE)))
    except OSError as error:
        raise UserError(f"cannot read trainer.hostfile {config.hostfile}: {error.strerror}") from None


def state_layout(config: TrainerConfig) -> dict[str, Any]:
    """The number of ranks, the ZeRO stage and the precision. A DeepSpeed checkpoint loads only into the same."""
    automatic = "bfloat16" if gpu_count() else "float32"
    return {
        "ranks": rank_count(config),
        "zero": config.zero,
        "offload": config.offload_optimizer,
        "precision": automatic if config.precision == "auto" else config.precision,
    }


def warm_up(config: TrainerConfig) -> None:
    """Let the trainer's imports begin now, beside whatever comes before the first training."""
    if not config.hostfile:
        _idle.append(_take_server())


@atexit.register
def shut_down() -> None:
    """Free the memory of idle trainers. They end with this process anyway, however it ends."""
    while _idle:
        server = _idle.pop()
        server.stop()
        server.child.log.unlink(missing_ok=True)


def _log(name: str) -> Path:
    return home() / "logs" / f"trainer-{os.getpid()}-{name}.log"


def _take_server() -> ForkServer:
    """An idle fork server, or else a new one."""
    while _idle:
        server = _idle.pop()
        if server.child.exit_code is None:
            return server
        server.stop()
    # The usual check for a GPU starts the CUDA driver, which a fork could then not use.
    return ForkServer([PRELOADED, RANK], _log(f"server-{next(_numbers)}"), {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})


class RankError(Exception):
    """A rank has ended with an error."""

    def __init__(self, command: Command, code: int) -> None:
        self.command, self.code = command, code

    def explained(self, job: Job) -> Exception:
        check_disk(job, self.command.tail(60))
        cause = "was killed, perhaps for want of memory" if self.code == 137 else f"exited with {self.code}"
        return TrainerError(f"the trainer {cause}. The end of {self.command.log}:\n{self.command.tail()}")


def check_disk(job: Job, last_words: str) -> None:
    """Raise `FinalError` if the disk is full. That shows as all kinds of error, so it is looked for first."""
    if "No space left on device" in last_words or shutil.disk_usage(job.work).free < FULL_DISK_BYTES:
        raise FinalError(f"the disk that holds {job.work} is full. Free some space, and run the same command again")


class LocalRanks:
    """Ranks on this machine, forked from a server that has done the imports. They take orders until told to end."""

    takes_orders = True

    def __init__(self, job: Job, file: Path) -> None:
        ranks, name = rank_count(job.trainer), str(next(_numbers))
        self._rendezvous = _log(name).with_suffix(".rendezvous")  # a TCP one would listen on every interface
        self._rendezvous.unlink(missing_ok=True)
        shared = {
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "MCTS_DPO_RENDEZVOUS": self._rendezvous.as_uri(),
            **RANKS_ON_LOOPBACK,
        } | ({"CUDA_VISIBLE_DEVICES": ",".join(job.gpus)} if job.gpus else {})
        self._pipes, self._commands = [os.pipe() for _ in range(ranks)], []
        for rank, (orders, _) in enumerate(self._pipes):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), ORDERS: str(address_of(orders))}
            self._commands.append(Command([str(file)], _log(f"{name}-{rank}"), child_environment(shared | own)))
        self._server, self._running = _take_server(), ranks
        with suppress(ConnectionError):  # a server that has just died is found out, and explained, by `watch`
            self._server.start(self._commands)

    def order(self, line: str) -> None:
        for _, end in self._pipes:
            os.write(end, f"{line}\n".encode())

    def watch(self) -> None:
        """Wait a moment. Raises `RankError` if a rank has failed."""
        try:
            ended = self._server.next_exit(POLL_SECONDS)
        except EOFError:
            raise RankError(self._server.child.command, self._server.child.process.wait()) from None
        if ended:
            self._running -= 1
            if ended[1]:
                raise RankError(self._commands[ended[0]], ended[1])

    def end(self, idle: bool) -> None:
        """End the ranks. Idle ones leave their server for the next; any others are killed, and their logs kept."""
        deadline = time.monotonic() + EXIT_SECONDS
        if idle:
            self.order(END)
            with suppress(RankError):
                while self._running and time.monotonic() < deadline:
                    self.watch()
                for command in self._commands:
                    command.log.unlink(missing_ok=True)
        if self._running:
            self._server.stop()
        else:
            _idle.append(self._server)
        self._rendezvous.unlink(missing_ok=True)
        for pipe in self._pipes:
            for end in pipe:
                os.close(end)


class HostfileRanks:
    """Ranks that DeepSpeed's launcher starts on several machines. They do one job, save it, and end."""

    takes_orders = False

    def __init__(self, job: Job, file: Path) -> None:
        hostfile = Path(job.trainer.hostfile or "").absolute()
        words = [*python_module("deepspeed.launcher.runner"), "--hostfile", str(hostfile)]
        words += ["--master_port", str(free_port()), *job.trainer.launcher_arguments, "--module", RANK, str(file)]
        # The launcher would put MLflow's variables, passwords included, on a command line, where `ps` shows them.
        environment: dict[str, str | None] = dict.fromkeys(name for name in os.environ if name.startswith("MLFLOW"))
        # On other hosts it puts the working folder first on the import path, where a user's `tasks.py` would hide ours.
        self._launcher = Child(words, _log("launcher"), environment | {"PYTHONSAFEPATH": "1"}, folder=job.work)

    def order(self, line: str) -> None:
        """Do nothing, since these ranks measure and save unasked."""

    def watch(self) -> None:
        time.sleep(POLL_SECONDS)
        if code := self._launcher.exit_code:
            raise RankError(self._launcher.command, code)

    def end(self, idle: bool) -> None:
        if idle:
            with suppress(TimeoutExpired):
                self._launcher.process.wait(EXIT_SECONDS)
                self._launcher.log.unlink()
        self._launcher.stop()
