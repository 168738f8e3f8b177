"""Reading a row's tests and reference solution, in the forms that code sets have."""

import ast
import base64
import json
import pickletools
import re
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mcts_core.errors import UserError
from mcts_core.grading.code.suite import Case, Needs, asks_for_something, cases_in, checks_something, foreign_packages
from mcts_core.problems import python_code
from mcts_core.problems.cells import Cells, literal, texts
from mcts_core.problems.files.rows import MAX_BULKY_ROW_CHARS
from mcts_core.problems.types import Problem, SkippedRow

MAX_CASES_CHARS = 20_000_000  # of one problem
FURTHER_TESTS = ("privatetests", "generatedtests", "privatetestcases")
PYTHON_3 = "3"  # among CodeContests' languages
# What a judge such as LeetCode's has imported before a solution runs.
_MODULES = ("typing", "collections", "functools", "itertools", "heapq", "bisect")
USUAL_IMPORTS = "".join(f"from {name} import *\n" for name in _MODULES) + f"import {', '.join(_MODULES)}, math, re, sys"


def tests_in(answer: Any) -> Any:
    """The tests that stand where verl's sets have the answer, if any do."""
    if isinstance(answer, str) and answer.lstrip().startswith(("{", "[")) and '"' in answer:
        with suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    if isinstance(answer, dict) and (
        python := answer.get("functional") or answer.get("pytest") or answer.get("assert_case")
    ):
        return python
    if (first := answer[0] if isinstance(answer, list) and answer else answer) and str(first).startswith("assert "):
        return answer
    return answer if isinstance(answer, dict | list) and cases_in(answer) else None


def code_problem(problem: Problem, cells: Cells) -> Problem:
    tests = cells.raw("tests")
    solution = _reference(cells.raw("solution")) or (cells.text("answer") if tests else "")
    problem = replace(problem, kind="code", solution=solution, setup=cells.text("setup"))
    if entry := cells.column("entrypoint", "function"):
        return _completion(problem, cells, tests, entry)
    tests = tests or tests_in(cells.raw("answer"))
    if cells.layout.columns.get("tests") == "inputoutput" and not (tests and cases_in(tests)):
        raise SkippedRow("there are no tests")
    if (cases := _cases(tests, cells)) is not None:
        return _with_cases(problem, cases, cells.text("starter"))
    tests = literal(tests) if isinstance(tests, str) and tests.lstrip().startswith("[") else tests
    tests = _checked(texts(tests if isinstance(tests, list) else [tests]), problem.setup)
    question = problem.question
    if "assert " not in question:  # without one test in view, the model cannot know the function's name
        lines = [line.strip() for test in tests for line in test.splitlines()]
        names = Needs.of(problem.setup, tests).free
        calls = [line for line in lines if any(name in line for name in names)]
        shown = [line for line in calls if "assert" in line] or [line for line in calls if "(" in line] or lines
        call = _call_in(shown[0], names) if len(shown) == 1 else None  # the only result is not given away
        question += (
            f"\nYour code will be called as {call}." if call else f"\nYour code must pass this test:\n{shown[0]}"
        )
    return replace(problem, question=question, tests=tests)


def _call_in(line: str, names: list[str]) -> str | None:
    nodes = ast.walk(python_code.parse(line) or ast.Pass())
    calls = (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", None) in names)
    return next(map(ast.unparse, calls), None)


def _checked(tests: list[str], setup: str) -> tuple[str, ...]:
    if not tests:
        raise UserError("a code problem needs tests")
    for test in tests:
        if python_code.parse(test) is None:
            raise UserError(f"a test is not valid Python: {test[:80]}")
    if not checks_something(tests):
        raise UserError(
            f"its tests check nothing, so any code would pass: `{tests[0][:80]}`. Write asserts, test functions, or "
            "JSON with inputs and outputs"
        )
    if foreign_packages(setup, tests):
        raise SkippedRow("the tests import a package that the sandbox lacks; it has the standard library and NumPy")
    if not asks_for_something(setup, tests):
        raise UserError(f"its tests use nothing of the solution, so any code would pass: `{tests[0][:80]}`")
    return tuple(tests)


def _completion(problem: Problem, cells: Cells, tests: Any, entry: str) -> Problem:
    """HumanEval's form: a stub to complete, and a function `check` that takes the solution."""
    stub = str(cells.raw("question"))
    # The stub may define helpers that the tests call.
    setup = f"_given = {{}}\nexec({stub!r}, _given)\nglobals().update(_given | globals())"
    return replace(
        problem,
        question=f"Complete this function.\n```python\n{stub.strip()}\n```",
        solution=(stub + str(cells.raw("solution"))).strip() if cells.raw("solution") else "",
        tests=_checked([f"{tests}\ncheck({entry})"], ""),
        setup=setup,
    )


def _reference(solutions: Any) -> str:
    """The first that is Python 3, where a set has several."""
    if isinstance(solutions, dict):
        both = zip(solutions.get("language") or (), solutions.get("solution") or (), strict=False)
        solutions = [code for language, code in both if language in (PYTHON_3, "PYTHON3")]
    elif isinstance(solutions, str) and re.match(r'\s*\[\s*["\]]', solutions):
        solutions = literal(solutions)
    if isinstance(solutions, list):
        return next((code.strip() for code in solutions if isinstance(code, str) and python_code.parse(code)), "")
    return str(solutions or "").strip()


def _cases(tests: Any, cells: Cells) -> list[Case] | None:
    if isinstance(tests, list | dict):  # the row's own values, in which numbers are still numbers
        tests = cells.original("tests") or tests
    function = cells.column("metadata.funcname", "function")
    with suppress(ValueError, KeyError, TypeError):
        function = function or json.loads(cells.values["metadata"])["func_name"]
        cells.column("metadata", "function")
    function = function or cells.column("fnname", "function") or cells.column("functionname", "function")
    if not tests or (cases := cases_in(tests, function)) is None:
        return None
    for name in FURTHER_TESTS:
        if further := cells.column(name, "tests"):
            cases += cases_in(further, function) or cases_in(_unpacked(further), function) or ()
    return cases


def _unpacked(packed: Any) -> str | None:
    """LiveCodeBench stores JSON text pickled, compressed and in Base64. The pickle is only read, never run."""
    if not isinstance(packed, str) or packed.lstrip().startswith(("[", "{")):
        return None
    with suppress(ValueError, zlib.error, StopIteration):
        pickled = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_BULKY_ROW_CHARS)
        return next(
            text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str) and text.startswith("[")
        )
    raise UserError("its packed tests hold no JSON text")


def _with_cases(problem: Problem, cases: list[Case], starter: str) -> Problem:
    tests = {json.dumps({name: value for name, value in case.items() if name != "or" or value}): case for case in cases}
    if sum(map(len, tests)) > MAX_CASES_CHARS:  # with some of them left out, wrong code could pass
        raise SkippedRow(f"the tests hold more than {MAX_CASES_CHARS // 10**6} MB")
    function = next((case.get("function") for case in tests.values()), None)
    if not tests or not (function or any(case["output"].strip() for case in tests.values())):
        raise SkippedRow("there are no tests that check anything")
    if not function:
        return replace(
            problem, question=f"{problem.question}\nRead standard input, and print the answer.", tests=tuple(tests)
        )
    asked = f"Begin with:\n```python\n{starter}\n```" if starter else f"Call your function {function}."
    return replace(
        problem, question=f"{problem.question}\n{asked}", tests=tuple(tests), setup=problem.setup or USUAL_IMPORTS
    )
