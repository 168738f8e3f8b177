"""What the benchmarks share: their table, their data, and running one side in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BESIDE = Path(__file__).parents[2] / "shared/data/gsm8k/train.jsonl"
GSM8K = str(_BESIDE) if _BESIDE.exists() else "gsm8k"


def publish(figures: dict[str, object]) -> None:
    rounded = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in figures.items()}
    width = max(map(len, rounded))
    for name, value in rounded.items():
        print(f"{name:<{width}}  {value}")
    print(json.dumps(rounded))


def in_own_process(module: str, function: str, *arguments: object) -> dict[str, float]:
    """What the function returns, with `peak_mb`: the peak memory of its process or of the largest that it started."""
    code = (
        f"import json, resource, {module} as module; figures = module.{function}(*{arguments!r}); "
        "peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)); "
        "print(); print(json.dumps(figures | {'peak_mb': peak / 1024}))"
    )
    root = {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True, env=os.environ | root)
    return json.loads(done.stdout.splitlines()[-1])
