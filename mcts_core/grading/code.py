"""Running a response's code against its tests, in a sandbox that someone else provides."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from mcts_core.grading.verdict import Verdict, verdict_of

# The receipt is printed only after the last test, so exiting early or claiming success earns nothing.
_HARNESS = """
import json, os, sys, types
def check(write=os.write, leave=os._exit):
    job = json.load(sys.stdin)
    tests = [compile(test, "<test>", "exec") for test in job.pop("tests")]
    module = sys.modules["solution"] = types.ModuleType("solution")
    exec(compile(job["code"], "<solution>", "exec"), module.__dict__)
    for test in tests:
        exec(test, module.__dict__)
    write(1, job["receipt"].encode())
    leave(0)
check()
"""


@dataclass(frozen=True, slots=True)
class Execution:
    status: Literal["ok", "failed", "timeout"]
    output: str


class Sandbox(Protocol):
    def run(self, source: str, stdin: str = "", seconds: float | None = None) -> Execution:
        """Run a Python program. Any thread may call this."""


def run_tests(sandbox: Sandbox, code: str, setup: str, tests: Sequence[str], seconds: float | None = None) -> Verdict:
    """Set-up runs after the code, since it may use what the code defines."""
    receipt = secrets.token_hex(16)
    job = {"code": code, "tests": [setup, *tests], "receipt": receipt}
    execution = sandbox.run(_HARNESS, json.dumps(job), seconds)
    if execution.status == "timeout":
        return "timeout"
    return verdict_of(execution.status == "ok" and receipt in execution.output)
