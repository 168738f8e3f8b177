"""The GPUs of this machine."""

import functools
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path


def gpu_count() -> int:
    """Asked of the driver, so that this process need not import torch or touch CUDA."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([device for device in visible.split(",") if device.strip() not in ("", "-1")])
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return len(re.findall("^GPU ", listing, re.MULTILINE))


def memory_bytes() -> int:
    """Of the smallest GPU; with none, the main memory that this process may use."""
    if gpu_count() and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        listing = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        if sizes := re.findall(r"^\d+", listing, re.MULTILINE):
            return min(map(int, sizes)) << 20
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's
    allowed = limit.read_text().strip() if limit.exists() else ""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, int(allowed)) if allowed.isdigit() else physical


@functools.cache
def hardware() -> str:
    """Such as `16 x86_64 cores, 2 x NVIDIA H100`."""
    names = []
    if gpu_count() and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    return ", ".join([cores, *(f"{gpu_count()} x {name}" for name in names[:1])])
