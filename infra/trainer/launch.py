"""Starting the trainer's processes and following them to the end."""

import json
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from infra.devices import gpu_count
from infra.home import home
from infra.processes import Child, free_port, python_module
from infra.trainer.job import Job, Result
from mcts_core import records
from mcts_core.config import TrainerConfig
from mcts_core.errors import FinalError, TrainerError, UserError

WORKER = "infra.trainer.worker"
FULL_DISK_BYTES = 1 << 20


def rank_count(config: TrainerConfig) -> int:
    if not config.hostfile:
        return config.ranks or gpu_count() or 1
    try:
        return sum(map(int, re.findall(r"^[^#\n]*slots=(\d+)", Path(config.hostfile).read_text(), re.MULTILINE)))
    except OSError as error:
        raise UserError(f"cannot read trainer.hostfile {config.hostfile}: {error.strerror}") from None


def state_layout(config: TrainerConfig) -> dict[str, Any]:
    """A DeepSpeed checkpoint loads only into the layout that wrote it."""
    precision = config.precision if config.precision != "auto" else "bfloat16" if gpu_count() else "float32"
    return {
        "ranks": rank_count(config),
        "zero": config.zero,
        "offload": config.offload_optimizer,
        "precision": precision,
    }


def _commands(job: Job, file: Path) -> list[tuple[list[str], dict[str, str]]]:
    port = str(free_port())
    if job.trainer.hostfile:
        launcher = [
            *python_module("deepspeed.launcher.runner"),
            "--hostfile",
            job.trainer.hostfile,
            "--master_port",
            port,
        ]
        return [([*launcher, *job.trainer.launcher_arguments, "--module", WORKER, str(file)], {"PYTHONSAFEPATH": "1"})]
    ranks = rank_count(job.trainer)
    shared = {
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "MCTS_DPO_RENDEZVOUS": (job.work / "rendezvous").as_uri(),  # a TCP one would listen on every interface
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if ranks > 1:
        shared["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // ranks))
    command = [*python_module(WORKER), str(file)]
    return [(command, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(ranks)]


def train(job: Job, on_event: Callable[[dict[str, Any]], None] = lambda _: None) -> Result:
    """Run the job. Its files are then in `job.output`."""
    file = job.work / "job.json"
    file.write_bytes(records.dump(job))
    job.events.touch()
    with ExitStack() as stack, job.events.open() as events:
        logs = home() / "logs"
        children = [
            stack.enter_context(Child(command, logs / f"trainer-{os.getpid()}-{rank}.log", environment))
            for rank, (command, environment) in enumerate(_commands(job, file))
        ]
        pending = ""
        while True:
            codes = [child.exit_code for child in children]
            *lines, pending = (pending + events.read()).split("\n")
            for event in map(json.loads, lines):
                if "error" in event:
                    raise (UserError if event.get("mistake") else FinalError)(event["error"])
                on_event(event)
            for child, code in zip(children, codes, strict=True):
                if code:
                    raise _failure(job, child)
            if None not in codes:
                break
            time.sleep(0.05)
    for child in children:
        child.log.unlink()
    return records.load(Result, (job.work / "result.json").read_bytes())


def _failure(job: Job, child: Child) -> Exception:
    if "No space left on device" in child.tail(60) or shutil.disk_usage(job.work).free < FULL_DISK_BYTES:
        return FinalError(f"the disk that holds {job.work} is full. Free some space, and run the same command again")
    cause = "was killed, perhaps for want of memory" if child.exit_code == 137 else f"exited with {child.exit_code}"
    return TrainerError(f"the trainer {cause}. The end of {child.log}:\n{child.tail()}")
