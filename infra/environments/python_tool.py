"""The built-in tool: the model's Python, in the sandbox."""

from collections.abc import Mapping
from typing import Any

from infra.sandbox import Bubblewrap
from mcts_core.config.environment import PYTHON

SCHEMA = {
    "type": "function",
    "function": {
        "name": PYTHON,
        "description": "Runs a Python program, and returns what it prints. Nothing is kept between calls.",
        "parameters": {
            "type": "object",
            "properties": {"code": {"type": "string", "description": "The program."}},
            "required": ["code"],
        },
    },
}


def run(sandbox: Bubblewrap, arguments: Mapping[str, Any], seconds: float) -> tuple[str, int, bool]:
    """What it printed or its error, the length of that, and whether it ended well."""
    if arguments.keys() != {"code"} or not isinstance(arguments["code"], str):
        return "python takes one argument, `code`, which is text.", 0, False
    execution = sandbox.run(arguments["code"], seconds=seconds, with_errors=True)
    if execution.status == "timeout":
        raise TimeoutError
    output = execution.output.strip()
    if execution.status == "ok":
        return output, len(output), True
    return output.rpartition("\n")[2] or "The program printed too much, or was killed.", 0, False
