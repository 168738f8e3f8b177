"""Whether the driver and the CUDA Toolkit suit the torch in SGLang's environment."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from infra.machine.devices import driver_version
from mcts_core.errors import UserError

LEAST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_ASK_TORCH = "import torch; print('cuda', torch.version.cuda, torch.cuda.is_available())"


def _output_of(*words: str) -> str:
    return subprocess.run(words, capture_output=True, text=True, check=False).stdout


def check_sglangs_cuda(python: Sequence[str]) -> str:
    """What was found. Raises `UserError` with the cause and the fix, if SGLang could not start on this GPU."""
    reinstall = "install infra/deploy/sglang.txt there, as docs/gpu.md shows"
    found = re.search(r"cuda (None|(\d+)\.\d+) (True|False)", _output_of(*python, "-c", _ASK_TORCH))
    if not found:
        raise UserError(f"{python[0]} cannot import torch; {reinstall}")
    if not found[2]:
        raise UserError(f"the torch of {python[0]} is built for CPUs alone; {reinstall}")
    version, major = found[1], int(found[2])
    if found[3] != "True":
        least = f" to {LEAST_DRIVER[major]} or later" if major in LEAST_DRIVER else ""
        raise UserError(
            f"SGLang's torch is built for CUDA {version}, which the driver ({driver_version()}) does not offer; "
            f"update the driver{least}"
        )
    return f"with CUDA {version} and the Toolkit {_toolkit_for(major)}"


def _toolkit_for(major: int) -> str:
    """The version of the compiler with which SGLang would build its kernels. It is sought as torch seeks it."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    compiler = Path(home, "bin/nvcc") if home else Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
    release = re.search(r"release ((\d+)\.\d+)", _output_of(str(compiler), "--version")) if compiler.exists() else None
    if not release or int(release[2]) < major:
        state = f"is of CUDA {release[1]}" if release else "is missing"
        raise UserError(
            f"SGLang compiles kernels when it starts, and {compiler} {state}; install the CUDA {major} Toolkit, and "
            "set CUDA_HOME to its folder"
        )
    return release[1]
