"""The parts of pytest that data sets' tests use. The sandbox has only the standard library."""

import contextlib
import io
import re
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


class Skipped(BaseException):
    pass


class approx:
    def __init__(self, expected: Any, rel: float | None = None, abs: float | None = None, nan_ok: bool = False) -> None:
        self.expected, self.options = expected, (rel, abs, nan_ok)

    def __eq__(self, actual: Any) -> bool:
        expected, (rel, absolute, nan_ok) = self.expected, self.options
        if isinstance(expected, dict):
            same_keys = isinstance(actual, dict) and actual.keys() == expected.keys()
            return same_keys and all(approx(value, *self.options) == actual[key] for key, value in expected.items())
        if isinstance(expected, list | tuple):
            same_length = isinstance(actual, list | tuple) and len(actual) == len(expected)
            return same_length and all(approx(e, *self.options) == a for e, a in zip(expected, actual, strict=True))
        if actual == expected or (nan_ok and actual != actual and expected != expected):
            return True
        try:
            relative = 1e-6 if rel is None and absolute is None else rel or 0
            tolerance = max(relative * float(abs(expected)), 1e-12 if absolute is None else absolute)
            return bool(abs(actual - expected) <= tolerance < float("inf"))
        except TypeError:
            return False


@contextlib.contextmanager
def _raising(expected: Any, match: str | None) -> Iterator[Any]:
    caught = types.SimpleNamespace()
    try:
        yield caught
    except expected as error:
        caught.value, caught.type = error, type(error)
        assert match is None or re.search(match, str(error))
    else:
        raise AssertionError("nothing was raised")


def raises(expected: Any, *call: Any, match: str | None = None, **keywords: Any) -> Any:
    if not call:
        return _raising(expected, match)
    with _raising(expected, match) as caught:
        call[0](*call[1:], **keywords)
    return caught


def fail(reason: str = "") -> None:
    raise AssertionError(reason)


def skip(reason: str = "") -> None:
    raise Skipped


def main(*_: Any) -> None:
    """The tests are run anyway."""


def fixture(function: Any = None, **options: Any) -> Any:
    if function is None:
        return lambda function: fixture(function, **options)
    function.fixture_options = {"params": None} | options
    return function


class _Parameters(tuple[Any, ...]):
    pass


def param(*values: Any, **_: Any) -> _Parameters:
    return _Parameters(values)


class _Marks:
    def parametrize(self, names: Any, rows: Any, **_: Any) -> Callable[[Any], Any]:
        keys = names.replace(",", " ").split() if isinstance(names, str) else list(names)
        cases = [
            dict(zip(keys, row if len(keys) > 1 or isinstance(row, _Parameters) else [row], strict=True))
            for row in rows
        ]

        def mark(test: Any) -> Any:
            test.cases = [case | earlier for case in cases for earlier in getattr(test, "cases", [{}])]
            return test

        return mark

    def __getattr__(self, name: str) -> Any:
        def mark(*arguments: Any, **_: Any) -> Any:
            if len(arguments) != 1 or not callable(arguments[0]):
                return mark if name != "skipif" or all(arguments[:1]) else lambda test: test
            if name in ("skip", "skipif", "xfail"):
                arguments[0].cases = []
            return arguments[0]

        return mark


mark = _Marks()


@fixture
def capsys() -> Iterator[Any]:
    def readouterr() -> Any:
        import collections

        text, sys.stdout = sys.stdout.getvalue(), io.StringIO()  # type: ignore[union-attr]
        return collections.namedtuple("Captured", "out err")(text, "")  # type: ignore[call-arg]

    with contextlib.redirect_stdout(io.StringIO()):
        yield types.SimpleNamespace(readouterr=readouterr)


capfd = capsys


@fixture
def tmp_path() -> Path:
    return Path(tempfile.mkdtemp())


@fixture
def monkeypatch() -> Iterator[Any]:
    from unittest import mock

    with contextlib.ExitStack() as undo:
        yield types.SimpleNamespace(
            setattr=lambda *how: undo.enter_context(mock.patch(*how) if len(how) == 2 else mock.patch.object(*how))
        )
