"""What a round costs beside its work: many small rounds of `grpo`, through the command, with MLflow and Prefect.

It reads the run's files as they are on disk, so `--checkout` can time any release in the same way.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.measuring import MODEL
from benchmarks.table import publish

POLL_SECONDS = 0.5
SETTINGS = [f"model={MODEL}", "search.problems=4", "eval.every=20", "prompt.response_tokens=64", "train.updates=1"]
SETTINGS += ["data={train: {source: word-problems, count: 400}, test: [], validation_size: 16, test_size: 0}"]
SETTINGS += ["grading.function=reward.py:variety"]
# Answers differ under this reward, so that every round has something to train on.
REWARD = "def variety(completions, **_):\n    return [len(set(str(each))) / 100 for each in completions]\n"


def on_disk(folder: Path) -> tuple[int, int]:
    """How many models lie in a folder, and the bytes of all its files. Weights in memory do not count."""
    sizes, models = {}, set()
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                status = file.lstat()
                sizes[status.st_ino] = status.st_size  # a file with two names takes its room once
                if file.name == "model.safetensors" and not file.is_symlink():
                    models.add(status.st_ino)
    return len(models), sum(sizes.values())


def work_in(stages: list[dict[str, Any]], name: str) -> float:
    """The seconds in which the engine or the trainer computed for the stages whose names begin so."""
    named = (stage for stage in stages if stage["stage"].startswith(name))
    return float(sum(seconds for stage in named for _, _, seconds in stage["details"].get("busy", ())))


def figures_of(run: Path) -> dict[str, float]:
    """The time counts from the end of round 0 to the last commit."""
    manifests = [json.loads(file.read_text()) for file in run.glob("commits/*/*.json")]
    stages = [each.get("content", each) for each in manifests]
    began = max(stage["time"] for stage in stages if stage["round"] == 0)
    stages = [stage for stage in stages if stage["round"]]
    whole = max(stage["time"] for stage in stages) - began - work_in(stages, "eval-")
    sampling, training = work_in(stages, "search"), work_in(stages, "train")
    return {
        "rounds_with_updates": sum(bool(stage["summary"]["updates"]) for stage in stages if stage["stage"] == "train"),
        "sampled_tokens": sum(stage["summary"]["sampled_tokens"] for stage in stages if stage["stage"] == "search"),
        "seconds": whole,
        "sampling_seconds": sampling,
        "training_seconds": training,
        "other_share": 1 - (sampling + training) / whole,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="changes to the `grpo` recipe, each as key=value")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1], help="the code to time")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        run, most_models, most_bytes = Path(folder, "run"), 0, 0
        Path(folder, "reward.py").write_text(REWARD)
        words = [sys.executable, "-c", "import sys, flows.cli; sys.exit(flows.cli.main(sys.argv[1:]))", "run", "grpo"]
        words += ["--out", str(run), f"rounds={options.rounds}", *SETTINGS, *options.settings]
        environment = os.environ | {"PYTHONPATH": str(options.checkout.absolute()), "MCTS_DPO_HOME": f"{folder}/home"}
        with subprocess.Popen(words, cwd=folder, env=environment, stdout=sys.stderr) as command:
            while command.poll() is None:
                models, size = on_disk(Path(folder))
                most_models, most_bytes = max(most_models, models), max(most_bytes, size)
                time.sleep(POLL_SECONDS)
        if command.returncode:
            raise SystemExit(command.returncode)
        publish(figures_of(run) | {"most_models": most_models, "most_gigabytes": most_bytes / 1e9})


if __name__ == "__main__":
    main()
