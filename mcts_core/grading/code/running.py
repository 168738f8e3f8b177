"""Running a response's code against its tests, in a sandbox that someone else provides."""

import functools
import json
import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Protocol

from mcts_core.grading.code import harness
from mcts_core.grading.code.suite import Needs, cases_in
from mcts_core.grading.verdict import Verdict, verdict_of

# Makes the harness importable where our package is not.
_LOADER = """
import importlib.machinery, sys
class Finder:
    def find_spec(name, *_):
        if name in SOURCES or any(known.startswith(name + ".") for known in SOURCES):
            return importlib.machinery.ModuleSpec(name, Finder, is_package=name not in SOURCES)
    def create_module(spec): pass
    def exec_module(module): exec(SOURCES.get(module.__name__, ""), vars(module))
sys.meta_path.insert(0, Finder)
from mcts_core.grading.code.harness import tester
tester.main()
"""


@dataclass(frozen=True, slots=True)
class Execution:
    status: Literal["ok", "failed", "timeout"]
    output: str


class Sandbox(Protocol):
    def run(self, source: str, stdin: str = "", seconds: float | None = None) -> Execution:
        """Run a Python program. Any thread may call this."""


@functools.cache
def _harness() -> str:
    files = sorted(Path(harness.__file__).parent.glob("[a-z]*.py"))
    return f"SOURCES = { {f'{harness.__name__}.{file.stem}': file.read_text('utf-8') for file in files}!r}{_LOADER}"


def run_tests(
    sandbox: Sandbox,
    code: str,
    setup: str,
    tests: Sequence[str],
    seconds: float | None = None,
    program: str | None = None,
) -> Verdict:
    """A test is Python, or JSON with inputs and outputs. `program` is the code for those that use standard input."""
    read = {test: cases_in(test) for test in tests}
    python, receipt = [test for test, cases in read.items() if cases is None], secrets.token_hex(16)
    job = {"code": code, "program": program or code, "setup": setup, "tests": python, "receipt": receipt}
    needs = {"cases": [case for cases in read.values() for case in cases or ()]} | asdict(Needs.of(setup, python))
    execution = sandbox.run(_harness(), json.dumps(job | needs), seconds)
    if execution.status == "timeout":
        return "timeout"
    return verdict_of(execution.status == "ok" and receipt in execution.output)
