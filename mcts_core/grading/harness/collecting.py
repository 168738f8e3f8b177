"""Finding and running the test functions and classes that a test's source has defined."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from mcts_core.grading.harness import pytest_subset


def run_defined(defined: dict[str, Any], scope: dict[str, Any]) -> None:
    for name, found in defined.items():
        if inspect.isfunction(found) and name.startswith("test") and not hasattr(found, "fixture_options"):
            _run(lambda test=found: test, scope)  # type: ignore[misc]
        elif (
            isinstance(found, type)
            and "unittest" in sys.modules
            and issubclass(found, sys.modules["unittest"].TestCase)
        ):
            unittest = sys.modules["unittest"]
            assert unittest.defaultTestLoader.loadTestsFromTestCase(found).run(unittest.TestResult()).wasSuccessful()
        elif isinstance(found, type) and name.startswith("Test"):
            for method in (method for method in dir(found) if method.startswith("test")):
                _run(lambda kind=found, method=method: _bound(kind, method), scope)  # type: ignore[misc]


def _bound(kind: type, method: str) -> Any:
    test = getattr(instance := kind(), method)
    if prepare := getattr(instance, "setup_method", None):
        prepare(*[test][: len(inspect.signature(prepare).parameters)])
    return test


def _run(fresh: Callable[[], Any], scope: dict[str, Any]) -> None:
    for case in getattr(fresh(), "cases", [{}]):
        with ExitStack() as stack, suppress(pytest_subset.Skipped):
            assert _call(fresh(), dict(case), vars(pytest_subset) | scope, stack) is not False


def _call(function: Any, values: dict[str, Any], scope: dict[str, Any], stack: ExitStack) -> Any:
    """With the fixtures that it names. `mock.patch` fills the first parameters itself."""
    patched = sum(patch.new is sys.modules["unittest.mock"].DEFAULT for patch in getattr(function, "patchings", ()))
    parameters = list(inspect.signature(function).parameters.values())[patched:]
    names = [p.name for p in parameters if p.default is p.empty or p.name in values]
    for name in names:
        if name not in values:
            values[name] = _call(scope[name], values, scope, stack)
    arguments = {name: values[name] for name in names}
    if inspect.isgeneratorfunction(function):
        return stack.enter_context(contextmanager(function)(**arguments))
    if inspect.iscoroutinefunction(function):
        import asyncio

        return asyncio.run(function(**arguments))
    return function(**arguments)
