"""The GPUs of this machine."""

import functools
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

_CGROUP = Path("/sys/fs/cgroup")


def _ask_driver(*fields: str) -> list[list[str]]:
    """A row for each GPU. So this process need not import torch or touch CUDA."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if done.returncode else [line.split(", ") for line in done.stdout.splitlines()]


def visible_gpus() -> list[str]:
    """Their names in `CUDA_VISIBLE_DEVICES`."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [index for [index] in _ask_driver("index")]
    return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]


def gpu_count() -> int:
    return len(visible_gpus())


def driver_version() -> str | None:
    """None on a machine with no GPU, whatever `CUDA_VISIBLE_DEVICES` names. DeepSpeed's launcher sets that anywhere."""
    return next((version for [version] in _ask_driver("driver_version")), None)


def memory_bytes(kind: Literal["total", "free"] = "total") -> int:
    """The least of any visible GPU; with none, the main memory that this process may use."""
    if visible := visible_gpus():
        rows = [row for row in _ask_driver("index", "uuid", f"memory.{kind}") if row[2].isdigit()]
        ours = [row for row in rows if row[0] in visible or row[1] in visible] or rows
        if ours:
            return min(int(row[2]) for row in ours) << 20
    return main_memory_bytes()


def most_gpu_bytes_in_use() -> int:
    """On any one visible GPU."""
    visible, rows = visible_gpus(), _ask_driver("index", "uuid", "memory.used")
    return max((int(row[2]) for row in rows if {*row[:2]} & {*visible} and row[2].isdigit()), default=0) << 20


def main_memory_bytes() -> int:
    """All that this process may use."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, _containers_limit() or physical)


def _containers_limit() -> int | None:
    limit = _CGROUP / "memory.max"
    allowed = limit.read_text().strip() if limit.exists() else ""
    return int(allowed) if allowed.isdigit() else None


def free_main_memory() -> int:
    """The bytes that new processes may still take. Cached files do not count as taken."""
    import psutil

    free = psutil.virtual_memory().available
    if not (limit := _containers_limit()):
        return free
    used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    return min(free, limit - int(used["anon"]) - int(used.get("shmem", 0)))


@functools.cache
def hardware() -> str:
    """Such as `16 x86_64 cores, 2 x NVIDIA H100`."""
    names = [name for [name] in _ask_driver("name")] if gpu_count() else []
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    return ", ".join([cores, *(f"{gpu_count()} x {name}" for name in names[:1])])


@dataclass(frozen=True)
class Machine:
    gpus: list[str]
    total_bytes: int
    free_bytes: int
    """Both are those of one GPU, or with none, of main memory."""

    @classmethod
    def here(cls) -> Self:
        return cls(visible_gpus(), memory_bytes(), memory_bytes("free"))
