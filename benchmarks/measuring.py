"""What the benchmarks share: their data, and running one side in a process of its own."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from infra.machine.processor import has_bfloat16

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BESIDE = Path(__file__).parents[2] / "shared/data/gsm8k/train.jsonl"
GSM8K = str(_BESIDE) if _BESIDE.exists() else "gsm8k"


def add_precision_option(parser: argparse.ArgumentParser) -> None:
    default = ["float32", "bfloat16"] if has_bfloat16() else ["float32"]
    parser.add_argument("--precision", nargs="+", choices=["float32", "bfloat16"], default=default)


def by_precision(precisions: list[str], measure: Callable[[str], dict[str, float]]) -> dict[str, float]:
    """float32's figures under their own names, and bfloat16's beside them."""
    return {
        name if precision == "float32" else f"{precision}_{name}": figure
        for precision in precisions
        for name, figure in measure(precision).items()
    }


def run_command(*words: object) -> None:
    """`mcts-dpo`, as a user runs it."""
    command = [Path(sys.executable).with_name("mcts-dpo"), *map(str, words)]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise SystemExit(done.stderr)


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
