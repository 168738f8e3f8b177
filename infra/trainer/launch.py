"""Starting the trainer's processes and following them to the end."""

import atexit
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from infra.machine.devices import gpu_count
from infra.machine.home import home
from infra.processes.children import Child, Command, child_environment, free_port, python_module
from infra.processes.fork_server import ForkServer
from infra.trainer.job import Job, Result
from mcts_core import records
from mcts_core.config import TrainerConfig
from mcts_core.errors import FinalError, TrainerError, UserError

log = logging.getLogger("mcts_dpo")
HALVED, SMALLEST = {"row_tokens", "logit_chunk"}, 64
PRELOADED, WORKER = "infra.trainer.preloaded", "infra.trainer.worker"
FULL_DISK_BYTES = 1 << 20
POLL_SECONDS = 0.05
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
    """A DeepSpeed checkpoint loads only into the layout that wrote it."""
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
    while _idle:
        server = _idle.pop()
        if server.child.exit_code is None:
            return server
        server.stop()
    # The usual check for a GPU starts the CUDA driver, which a fork could then not use.
    return ForkServer([PRELOADED, WORKER], _log(f"server-{next(_numbers)}"), {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})


@contextmanager
def _local_ranks(job: Job, file: Path) -> Iterator[Callable[[], bool]]:
    """Yields a function that waits a moment, and tells whether all have ended. It raises if one has failed."""
    ranks = rank_count(job.trainer)
    shared = {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "MCTS_DPO_RENDEZVOUS": (job.work / "rendezvous").as_uri(),  # a TCP one would listen on every interface
        "GLOO_SOCKET_IFNAME": "lo",
    }
    commands = [
        Command([str(file)], _log(rank), child_environment(shared | {"RANK": rank, "LOCAL_RANK": rank}))
        for rank in map(str, range(ranks))
    ]
    server, running = _take_server(), set(range(ranks))

    def have_ended() -> bool:
        try:
            ended = server.next_exit(POLL_SECONDS)
        except EOFError:
            raise _failure(job, server.child.command, server.child.process.wait()) from None
        if ended:
            rank, code = ended
            running.remove(rank)
            if code:
                raise _failure(job, commands[rank], code)
        return not running

    try:
        with suppress(ConnectionError):  # a server that has just died is found out, and explained, above
            server.start(commands)
        yield have_ended
    finally:
        if running:
            server.stop()
        else:
            _idle.append(server)
    for command in commands:
        command.log.unlink()


@contextmanager
def _hostfile_ranks(job: Job, file: Path) -> Iterator[Callable[[], bool]]:
    """Likewise, through DeepSpeed's launcher."""
    words = [*python_module("deepspeed.launcher.runner"), "--hostfile", str(job.trainer.hostfile)]
    words += ["--master_port", str(free_port()), *job.trainer.launcher_arguments, "--module", WORKER, str(file)]

    def have_ended() -> bool:
        time.sleep(POLL_SECONDS)
        if code := launcher.exit_code:
            raise _failure(job, launcher.command, code)
        return code == 0

    # The launcher would put MLflow's variables, passwords included, on a command line, where `ps` shows them.
    withheld = dict.fromkeys(name for name in os.environ if name.startswith("MLFLOW"))
    with Child(words, _log("launcher"), withheld | {"PYTHONSAFEPATH": "1"}) as launcher:
        yield have_ended
    launcher.log.unlink()


class _OutOfMemoryError(Exception):
    pass


def lighter(job: Job) -> Job:
    """The same updates in less memory: rows of half the size, and from the second time on, recomputed activations."""
    trainer = job.trainer
    changes = {name: max(min(SMALLEST, size), size // 2) for name, size in trainer.model_dump(include=HALVED).items()}
    changes["gradient_checkpointing"] = trainer.gradient_checkpointing or job.split_trees
    return replace(job, trainer=trainer.model_copy(update=changes), split_trees=True)


def train(
    job: Job,
    on_event: Callable[[dict[str, Any]], None] = lambda _: None,
    latest_checkpoint: Callable[[], Path | None] = lambda: None,
) -> Result:
    """Run the job. Its files are then in `job.output`.

    When a rank runs out of memory, all start again from the latest checkpoint, since the others are left waiting in
    the middle of a pass. Rows only split a sum, so smaller ones give the same result.
    """
    for lightened in count():
        try:
            return replace(_attempt(job, on_event), lightened=lightened)
        except _OutOfMemoryError:
            if lighter(job) == job:
                break
        job = lighter(job)
        if state := latest_checkpoint():
            job = replace(job, state=state, resume=True)
        log.warning("The trainer ran out of memory, and goes on with trainer.row_tokens=%d", job.trainer.row_tokens)
    raise FinalError(
        "the trainer ran out of memory even with one example at a time. Raise trainer.zero, or set "
        "trainer.offload_optimizer=true or train.lora.rank"
    )


def _attempt(job: Job, on_event: Callable[[dict[str, Any]], None]) -> Result:
    shutil.rmtree(job.output, ignore_errors=True)
    job.output.mkdir()
    (job.work / "rendezvous").unlink(missing_ok=True)
    file = job.work / "job.json"
    file.write_bytes(records.dump(job))
    job.events.write_bytes(b"")
    start_ranks = _hostfile_ranks if job.trainer.hostfile else _local_ranks
    with start_ranks(job, file) as have_ended, job.events.open() as events:
        ended, pending = False, ""
        while not ended:
            try:
                ended = have_ended()
            finally:  # a rank's own account of its failure says more than its exit code
                *lines, pending = (pending + events.read()).split("\n")
                for event in map(json.loads, lines):
                    if "out_of_memory" in event:
                        raise _OutOfMemoryError
                    if "error" in event:
                        _check_disk(job, event["error"])
                        raise (UserError if event.get("mistake") else FinalError)(event["error"])
                    on_event(event)
    return records.load(Result, (job.work / "result.json").read_bytes())


def _check_disk(job: Job, last_words: str) -> None:
    """A full disk shows as all kinds of error, so it is looked for before any is believed."""
    if "No space left on device" in last_words or shutil.disk_usage(job.work).free < FULL_DISK_BYTES:
        raise FinalError(f"the disk that holds {job.work} is full. Free some space, and run the same command again")


def _failure(job: Job, command: Command, code: int) -> Exception:
    _check_disk(job, command.tail(60))
    cause = "was killed, perhaps for want of memory" if code == 137 else f"exited with {code}"
    return TrainerError(f"the trainer {cause}. The end of {command.log}:\n{command.tail()}")
