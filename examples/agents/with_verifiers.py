"""An environment of `verifiers`, through its own command. A row names a task: {"taskset": "reverse", "task": 3}."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

COMMAND = os.environ.get("VF_EVAL", "vf-eval")  # in a virtual environment of its own, where the tasksets are installed
# Its defaults would run the task on a hosted service, and push the result there.
LOCAL = ["--no-push", "--no-rich", "--env.agent.runtime.type", "subprocess", "--env.agent.harness.id", "null"]


def solve(row, base_url):
    folder = Path(tempfile.mkdtemp())
    words = [COMMAND, row["taskset"], "--select.include.idx", str(row["task"]), "--output-dir", folder, *LOCAL]
    words += ["--model", "policy", "--client.base-url", base_url, "--client.api-key-var", "NO_KEY_NEEDED"]
    subprocess.run(words, check=True)
    [episode] = [json.loads(file.read_text()) for file in folder.glob("*/traces.jsonl")]
    [trace] = episode["traces"]
    return {name: reward["score"] * reward["weight"] for name, reward in trace["rewards"].items()}
