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

from mcts_core.grading.harness import solution
from mcts_core.grading.harness.link import Link, StandIn

TOLERANCE = 1e-6
_SET_DUMPABLE = 4


def is_check(node: ast.AST) -> bool:
    """Whether a piece of a test can tell a wrong solution from a right one."""
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        return name.startswith("assert") or name == "raises"
    if isinstance(node, ast.Assert):
        return any(isinstance(part, ast.Name) for part in ast.walk(node.test))
    if isinstance(node, ast.If | ast.Try):  # one that raises, or asserts False, on one of its ways
        return any(isinstance(part, ast.Raise | ast.Assert) for part in ast.walk(node))
    return isinstance(node, ast.Expr | ast.Return) and _is_condition(node.value)


def _is_condition(node: ast.expr | None) -> bool:
    inner = node.values[-1] if isinstance(node, ast.BoolOp) else node
    return isinstance(inner, ast.Compare) or isinstance(getattr(inner, "op", None), ast.Not)


class _Counting(ast.NodeTransformer):
    """Turns a bare comparison into an assertion, and notes each check that is reached."""

    def visit(self, node: ast.AST) -> Any:
        header = (
            [item.context_expr for item in node.items] if isinstance(node, ast.With) else [getattr(node, "value", node)]
        )
        checks = isinstance(node, ast.stmt) and (is_check(node) or any(is_check(part) for part in header if part))
        self.generic_visit(node)
        if isinstance(node, ast.Expr) and _is_condition(node.value):
            node = ast.copy_location(ast.Assert(node.value), node)
        return [*ast.parse("__checked__.append(1)").body, node] if checks else node


class _Tests:
    def __init__(self, link: Link, job: dict[str, Any]) -> None:
        self.link, self.job = link, job
        self.defined: dict[str, Any] = {}

    def load(self) -> None:
        self.defined = self.defined or self.link.ask(
            "load", self.job["setup"], self.job["code"], lambda *prompt: input(*prompt)
        )

    def get(self, name: str) -> Any:
        """A module that the solution has imported is imported anew, so that it cannot have been tampered with."""
        if name not in self.defined:
            raise AttributeError(name)
        module = name if name in self.job["modules"] else self.defined[name]
        return importlib.import_module(module) if module else self.link.ask("get", name)

    def run_python(self, tests: list[str]) -> None:
        self.load()
        trees = [ast.parse(source) for source in (self.job["setup"], *tests)]
        wanted = [name for name in self.job["free"] if name in self.defined]
        module = sys.modules["solution"] = types.ModuleType("solution")
        vars(module).update(__getattr__=self.get, __all__=wanted)
        scope: dict[str, Any] = {"__name__": "tests", "__checked__": []} | {name: self.get(name) for name in wanted}
        if any("test" in source.lower() for source in (self.job["setup"], *tests)):
            self._offer_frameworks(" ".join([self.job["setup"], *tests]), scope)
        for place, tree in enumerate(trees):
            before = dict(scope)
            exec(compile(ast.fix_missing_locations(_Counting().visit(tree)), "<test>", "exec"), scope)
            if not place:  # a stub of the function that is asked for gives way to the solution; helpers do not
                scope |= {name: self.get(name) for name in self.job["asked_for"] if name in self.defined}
            if new := {
                n: v
                for n, v in scope.items()
                if before.get(n) is not v and (n.startswith("test") or isinstance(v, type))
            }:
                importlib.import_module("mcts_core.grading.harness.collecting").run_defined(new, scope)
        assert scope["__checked__"]

    def _offer_frameworks(self, source: str, scope: dict[str, Any]) -> None:
        if "pytest" in source:
            scope["pytest"] = sys.modules["pytest"] = importlib.import_module("mcts_core.grading.harness.pytest_subset")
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
    """`expected` is JSON, which has neither tuples nor keys that are numbers."""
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
