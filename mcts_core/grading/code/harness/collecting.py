"""Finding and running the test functions and classes that a test's source has defined."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from types import SimpleNamespace
from typing import Any

from mcts_core.grading.code.harness import pytest_subset


def run_defined(
    defined: dict[str, Any], scope: dict[str, Any], uncalled: Collection[str], candidate: Callable[[], Any]
) -> None:
    known = vars(pytest_subset) | scope
    for name, found in defined.items():
        if inspect.isfunction(found) and not _options(found) and (name.startswith("test") or name in uncalled):
            unknown = [p for p in _parameters(found) if name in uncalled and p not in known]
            _run(found, known, [{parameter: candidate() for parameter in unknown}])
        elif isinstance(found, type):
            _run_class(found, known)


def _options(thing: Any) -> dict[str, Any]:
    """A fixture's, and none for anything else."""
    return getattr(thing, "fixture_options", {}) if inspect.isfunction(thing) or inspect.ismethod(thing) else {}


def _run_class(kind: Any, known: dict[str, Any]) -> None:
    if (unittest := sys.modules.get("unittest")) and issubclass(kind, unittest.TestCase):
        assert unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(unittest.TestResult()).wasSuccessful()
    elif kind.__name__.startswith("Test"):
        _prepare(getattr(kind, "setup_class", None), kind)
        for name, member in inspect.getmembers(kind):
            if isinstance(member, type) and name.startswith("Test"):
                _run_class(member, known)
            elif name.startswith("test") and callable(member):
                _run(member, known, getattr(kind, "cases", [{}]), kind)


def _prepare(hook: Any, subject: Any) -> None:
    if hook:
        hook(*[subject][: len(inspect.signature(hook).parameters)])


def _run(test: Any, known: dict[str, Any], given: list[dict[str, Any]], kind: type | None = None) -> None:
    """Once for each case. A method gets a new instance each time, whose fixtures come first."""

    def fresh() -> tuple[Any, dict[str, Any]]:
        if not kind:
            return test, known
        instance = kind()
        own = {name: getattr(instance, name) for name, member in inspect.getmembers(kind) if _options(member)}
        return getattr(instance, test.__name__), known | own

    for case in (outer | inner for outer in given for inner in getattr(test, "cases", [{}])):
        for requests in _requests(*fresh(), case):
            function, scope = fresh()
            with ExitStack() as stack, suppress(pytest_subset.Skipped):
                _prepare(getattr(function.__self__, "setup_method", None) if inspect.ismethod(function) else None, test)
                resolver = _Fixtures(scope, dict(case), requests, stack)
                for name in _automatic(scope):
                    resolver.value(name)
                assert resolver.call(function) is not False


def _automatic(scope: dict[str, Any]) -> list[str]:
    return [name for name, found in scope.items() if _options(found).get("autouse")]


def _parameters(function: Any, given: Collection[str] = ()) -> list[str]:
    """Those that need a value. `mock.patch` fills the first ones itself."""
    patched = sum(patch.new is sys.modules["unittest.mock"].DEFAULT for patch in getattr(function, "patchings", ()))
    parameters = list(inspect.signature(function).parameters.values())[patched:]
    return [p.name for p in parameters if p.default is p.empty or p.name in given]


def _requests(test: Any, scope: dict[str, Any], case: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each combination of the `params` of the fixtures that a test needs."""
    needed = [name for name in (*_parameters(test), *_automatic(scope)) if name not in case]
    for name in needed:
        needed += [n for n in _parameters(scope[name]) if n not in (*needed, *case, "request")]
    varied = {name: params for name in needed if (params := _options(scope[name]).get("params"))}
    return (dict(zip(varied, values, strict=True)) for values in product(*varied.values()))


class _Fixtures:
    def __init__(self, scope: dict[str, Any], values: dict[str, Any], params: dict[str, Any], stack: ExitStack) -> None:
        self.scope, self.values, self.params, self.stack = scope, values, params, stack

    def value(self, name: str) -> Any:
        if name not in self.values:
            self.values[name] = self.call(self.scope[name], SimpleNamespace(param=self.params.get(name)))
        return self.values[name]

    def call(self, function: Any, request: Any = None) -> Any:
        names = _parameters(function, self.values)
        arguments = {name: request if request and name == "request" else self.value(name) for name in names}
        if inspect.isgeneratorfunction(function):
            return self.stack.enter_context(contextmanager(function)(**arguments))
        if inspect.iscoroutinefunction(function):
            import asyncio

            return asyncio.run(function(**arguments))
        return function(**arguments)
