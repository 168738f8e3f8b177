"""The GPUs of this machine."""

import os
import re
import shutil
import subprocess


def gpu_count() -> int:
    """Asked of the driver, so that this process need not import torch or touch CUDA."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([device for device in visible.split(",") if device.strip() not in ("", "-1")])
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return len(re.findall("^GPU ", listing, re.MULTILINE))
