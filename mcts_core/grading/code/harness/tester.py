"""The tests' process. It prints the receipt only after the last test, and only if something was checked."""

import ast
import importlib
import io
import json
import math
import os
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mcts_core.grading.code.harness import checks, solution
from mcts_core.grading.code.harness.link import Link, StandIn
from mcts_core.grading.code.harness.values import ARRAY, form_of

TOLERANCE = 1e-6
_SET_DUMPABLE = 4
# The builtin ones take a solution's StopIteration for the end of their items, and `all` of no items is true.
_ITERATORS = {
    "map": lambda function, *columns: (function(*row) for row in zip(*columns, strict=False)),
    "filter": lambda keep, items: (item for item in items if (keep or bool)(item)),
}
# Tests often count on the solution to import these, but must not get its own.
USUAL_HELPERS = {"isclose": "math", "deepcopy": "copy", "Counter": "collections"}


class _Tests:
    def __init__(self, link: Link, job: dict[str, Any]) -> None:
        self.link, self.job = link, job
        self.defined: dict[str, Any] = {}
        self.is_used = False

    def load(self) -> None:
        self.defined = self.defined or self.link.ask(
            "load", self.job["setup"], self.job["code"], lambda *prompt: input(*prompt)
        )

    def get(self, name: str) -> Any:
        """A module that the solution has imported is imported anew, so that it cannot have been tampered with."""
        if name not in self.defined:
            raise AttributeError(name)
        if module := self.defined[name]:
            return importlib.import_module(module)
        self.is_used = True
        return self.link.ask("get", name)

    def run_python(self, tests: list[str]) -> None:
        self.load()
        trees = [ast.parse(source) for source in (self.job["setup"], *tests)]
        scope, uncalled = self._scope(set().union(*map(checks.names_in, trees))), checks.uncalled(trees[1:])
        self._offer_frameworks(" ".join([self.job["setup"], *tests]), scope)
        for place, tree in enumerate(trees):
            before = dict(scope)
            try:
                exec(compile(ast.fix_missing_locations(checks.Binding().visit(tree)), "<test>", "exec"), scope)
            except SystemExit as leaving:  # as in `sys.exit(pytest.main())`; the link lets no solution's through
                assert not leaving.code
            if not place:  # a stub of the function that is asked for gives way to the solution; helpers do not
                scope |= {name: self.get(name) for name in self.job["asked_for"] if name in self.defined}
                scope["__name__"] = "__main__"
            new = {name: value for name, value in scope.items() if before.get(name) is not value}
            if any(name.startswith("test") or name in uncalled or isinstance(new[name], type) for name in new):
                collecting = importlib.import_module("mcts_core.grading.code.harness.collecting")
                collecting.run_defined(new, scope, uncalled, self._candidate)
        assert scope["__checked__"] and self.is_used

    def _scope(self, used: set[str]) -> dict[str, Any]:
        free, modules = self.job["free"], self.job["modules"]
        wanted = [name for name in free if name in self.defined and name not in modules]
        module = sys.modules["solution"] = types.ModuleType("solution")
        vars(module).update(__getattr__=self.get, __all__=wanted)
        helpers = (used & USUAL_HELPERS.keys()) - {*free}
        return (
            {"__name__": "tests", "__file__": "tests.py", "__checked__": [], **_ITERATORS}
            | {name: getattr(importlib.import_module(USUAL_HELPERS[name]), name) for name in helpers}
            | {name: importlib.import_module(name) for name in modules}
            | {name: self.get(name) for name in wanted}
        )

    def _candidate(self) -> Any:
        """For `check(candidate)`: the function that other tests name, or else the solution's last."""
        own = [name for name, module in self.defined.items() if not module and not name.startswith("_")]
        return self.get(([name for name in own if name in self.job["free"]] or own)[-1])

    def _offer_frameworks(self, source: str, scope: dict[str, Any]) -> None:
        if "pytest" in source:
            scope["pytest"] = sys.modules["pytest"] = importlib.import_module(
                "mcts_core.grading.code.harness.pytest_subset"
            )
        if "unittest" in source:
            scope["unittest"] = importlib.import_module("unittest")
            scope["unittest"].main = lambda *_, **__: None

    def run_case(self, case: dict[str, Any]) -> None:
        if not (name := case.get("function")):
            printed = self.link.ask("run", self.job["program"], case["input"])
            assert isinstance(printed, str) and _same_words(printed.split(), case["output"].split())
            return
        self.load()
        function = self.get(name) if name in self.defined else getattr(self.get("Solution")(), name)
        result = function(*case["input"])
        assert any(_same(result, expected) for expected in (case["output"], *case.get("or", ())))


def _same_words(printed: list[str], expected: list[str]) -> bool:
    def close(mine: str, theirs: str) -> bool:
        with suppress(ValueError):
            return "." in theirs and _same(float(mine), float(theirs))
        return False

    return len(printed) == len(expected) and all(a == b or close(a, b) for a, b in zip(printed, expected, strict=True))


def _same(result: Any, expected: Any) -> bool:
    """`expected` is JSON, which has no tuples, no arrays and no keys that are numbers."""
    result = result.tolist() if form_of(result) == ARRAY else result
    if isinstance(expected, list) and isinstance(result, list | tuple | StandIn):
        items = list(result)  # type: ignore[arg-type]
        return len(items) == len(expected) and all(map(_same, items, expected))
    if isinstance(expected, dict) and isinstance(result, dict):
        named = {str(key): value for key, value in result.items()}
        return named.keys() == expected.keys() and all(_same(named[key], value) for key, value in expected.items())
    if isinstance(expected, float) and isinstance(result, int | float):
        return math.isclose(result, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return bool(expected == result)


def _pipes() -> Iterator[Any]:
    for _ in range(2):
        reading, writing = os.pipe()
        yield from (os.fdopen(reading), os.fdopen(writing, "w"))


def main() -> None:
    with suppress(ImportError):  # so that the solution's process cannot read this one's memory
        importlib.import_module("ctypes").CDLL(None).prctl(_SET_DUMPABLE, 0)
    to_solution, from_tests, to_tests, from_solution = _pipes()
    if not os.fork():
        solution.serve(Link(to_solution, from_solution, guarded=False))
    from_solution.close()
    job, verdict = json.load(sys.stdin), os.dup(1)
    sys.stdout = io.StringIO()
    tests = _Tests(Link(to_tests, from_tests, guarded=True), job)
    try:
        if job["tests"] or not job["cases"]:
            tests.run_python(job["tests"])
        for case in job["cases"]:
            tests.run_case(case)
        os.write(verdict, job["receipt"].encode())
    finally:
        os._exit(0)
