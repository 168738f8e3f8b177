"""Reading a problem's tests without running them: which are Python, which are cases, and what they ask for."""

import ast
import builtins
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mcts_core.grading.code.harness.checks import holds_check, names_in
from mcts_core.grading.code.harness.tester import USUAL_HELPERS
from mcts_core.problems.python_code import parse

Case = dict[str, Any]  # `input` and `output`; with `function`, the input is its arguments, else standard input
_INPUTS, _OUTPUTS = ("input", "inputs", "stdin", "args"), ("output", "outputs", "stdout", "expected", "expected_output")
_FUNCTION = ("function", "fn_name", "func_name", "entry_point")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _first(values: dict[str, Any], names: Sequence[str]) -> str | None:
    keys = {key.replace("_", ""): key for key in values}
    return next((keys[plain] for name in names if (plain := name.replace("_", "")) in keys), None)


def cases_in(tests: Any, function: str | None = None) -> list[Case] | None:
    """Inputs with their outputs, in any of the forms that data sets have. None if `tests` is something else."""
    if isinstance(tests, str) and tests.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return cases_in(json.loads(tests), function)
        with suppress(ValueError, TypeError, RecursionError, IndexError, AttributeError):  # as KodCode writes them
            return cases_in(ast.literal_eval(parse(tests).body[0].value), function)  # type: ignore[union-attr]
    if isinstance(tests, list):
        found = [cases_in(item, function) for item in tests]
        return None if None in found else [case for cases in found for case in cases or ()]
    if not isinstance(tests, dict) or not ((given := _first(tests, _INPUTS)) and (due := _first(tests, _OUTPUTS))):
        return None
    function = tests.get(_first(tests, _FUNCTION) or "") or function
    inputs, outputs = tests[given], tests[due]
    in_columns = given == "inputs" or (not function and isinstance(inputs, list) and isinstance(outputs, list))
    if outputs is None and not function:
        return []
    if not in_columns:
        return [_case(inputs, outputs, function, tests.get("testtype") == "functional") | {"or": tests.get("or", [])}]
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        return None
    both = [(i, o) for i, o in zip(inputs, outputs, strict=True) if function or o is not None]
    cases = [_case(i, o, function, isinstance(i, str)) for i, o in both]
    # APPS and TACO wrap most, but not all, functions' results in a list.
    wrapped = function and all(isinstance(output, list) and len(output) == 1 for output in outputs)
    return [case | {"or": case["output"]} for case in cases] if wrapped else cases


def _case(given: Any, expected: Any, function: str | None, as_json_lines: bool) -> Case:
    if not function:
        given, expected = (
            "\n".join(map(str, side)) if isinstance(side, list) else str(side) for side in (given, expected)
        )
        return {"input": given, "output": expected}
    if as_json_lines:
        with suppress(ValueError, AttributeError):  # or else it is one argument, as it stands
            given = [json.loads(line) for line in given.splitlines() if line.strip()]
            expected = json.loads(expected) if isinstance(expected, str) else expected
    return {"function": function, "input": given if isinstance(given, list) else [given], "output": expected}


def _bound(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler)):
            yield node.name or ""
        elif isinstance(node, ast.Import | ast.ImportFrom) and getattr(node, "module", None) != "solution":
            yield from ((alias.asname or alias.name).partition(".")[0] for alias in node.names)


def _parsed(sources: Sequence[str]) -> ast.Module:
    return ast.Module([statement for source in sources if (tree := parse(source)) for statement in tree.body], [])


def checks_something(tests: Sequence[str]) -> bool:
    """Whether a check can be reached: at the top, in a test function or class, or in what those use."""
    body = _parsed(tests).body
    unused = {node.name: node for node in body if isinstance(node, _DEFINITIONS)}
    reached = [node for node in body if not isinstance(node, _DEFINITIONS)]
    for name, node in list(unused.items()):
        if name.lower().startswith("test") or any("TestCase" in ast.dump(base) for base in getattr(node, "bases", ())):
            reached.append(unused.pop(name))
    for statement in reached:
        reached += [unused.pop(name) for name in names_in(statement) & unused.keys()]
    return holds_check(*reached)


def asks_for_something(setup: str, tests: Sequence[str]) -> bool:
    """Not so where the tests define the function that they test."""
    needs, whole = Needs.of(setup, tests), _parsed([setup, *tests])
    return bool({*needs.free} - {*needs.modules, "pytest"}) or "solution" in _imported(whole.body)


def foreign_packages(setup: str, tests: Sequence[str]) -> set[str]:
    """Those that the tests import, and the sandbox lacks."""
    return _imported(_parsed([setup, *tests]).body) - {*sys.stdlib_module_names, "numpy", "pytest", "solution"}


def _imported(body: list[ast.stmt]) -> set[str]:
    modules = [alias.name for node in body if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in body if isinstance(node, ast.ImportFrom)]
    return {module.partition(".")[0] for module in modules}


@dataclass(frozen=True)
class Needs:
    """The names that Python tests take from the solution."""

    free: list[str]
    modules: list[str]
    """Those of `free` that are modules of the standard library."""
    asked_for: list[str]
    """Those that the set-up defines too, as stubs."""

    @classmethod
    def of(cls, setup: str, tests: Sequence[str]) -> "Needs":
        shown = _parsed([setup, *_stubs(setup)])
        whole = ast.Module([*_parsed([setup]).body, *_parsed(tests).body], [])
        stubs = [node.name for node in shown.body if isinstance(node, ast.FunctionDef) and _is_stub(node)]
        free = names_in(whole) - {*_bound(whole), *_bound(shown), "__file__"} | {*stubs}
        dotted = {n.value.id for n in ast.walk(whole) if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)}
        modules, built_in = free & dotted & {*sys.stdlib_module_names}, free & {*vars(builtins), *USUAL_HELPERS}
        # A builtin is the tests' own, unless they use nothing else: then it is the name of the function to write.
        imports_solution = any(getattr(node, "name", None) == "solution" for node in ast.walk(whole))
        if free - modules - built_in - {"pytest"} or imports_solution:
            free -= built_in
        else:
            free -= built_in - _innermost_calls(whole)
        return cls(sorted(free), sorted(modules), stubs)


def _stubs(setup: str) -> list[str]:
    """The source that a HumanEval problem's set-up holds as a string."""
    calls = (
        node for node in ast.walk(_parsed([setup])) if isinstance(node, ast.Call) and names_in(node.func) == {"exec"}
    )
    return [
        call.args[0].value
        for call in calls
        if call.args and isinstance(call.args[0], ast.Constant) and isinstance(call.args[0].value, str)
    ]


def _is_stub(function: ast.FunctionDef) -> bool:
    def does_nothing(statement: ast.stmt) -> bool:
        is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        return is_text or isinstance(statement, ast.Pass | ast.Import | ast.ImportFrom)

    return all(map(does_nothing, function.body))


def _innermost_calls(tree: ast.AST) -> set[str]:
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    return {name for call in calls if len(names_in(call)) == 1 for name in names_in(call)}
