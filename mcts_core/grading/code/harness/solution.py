"""The solution's process. It is forked before any test has been read, so it holds nothing worth finding."""

import builtins
import os
import sys
import tempfile
import types
from contextlib import suppress
from typing import Any

from mcts_core.grading.code.harness.link import Link


def _load(setup: str, code: str, read_line: Any) -> dict[str, Any]:
    """Returns what it defines. The set-up may need the code, and then only the tests get it."""
    module = sys.modules["solution"] = types.ModuleType("solution")
    builtins.input = lambda *prompt: read_line(*prompt)  # so that a test can patch it
    with suppress(Exception):
        exec(setup, vars(module))
    exec(compile(code, "<solution>", "exec"), vars(module))
    return {name: isinstance(value, types.ModuleType) and value.__name__ for name, value in vars(module).items()}


def _run_program(code: str, given: str) -> str | None:
    """What the code prints as a fresh program with this standard input, or None if it fails."""
    with tempfile.TemporaryFile() as feed, tempfile.TemporaryFile() as output:
        feed.write(given.encode())
        feed.seek(0)
        if not (child := os.fork()):
            os.dup2(feed.fileno(), 0)
            os.dup2(output.fileno(), 1)
            os._exit(_as_main(code))
        failed = os.waitpid(child, 0)[1]
        output.seek(0)
        return None if failed else output.read().decode(errors="replace")


def _as_main(code: str) -> int:
    import atexit
    import threading

    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = printed = open(1, "w", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        try:
            exec(compile(code, "<solution>", "exec"), vars(module))
        except SystemExit as leaving:
            if leaving.code:
                raise
        # What an interpreter does as it ends. Contest programs often run in a thread, or print on exit.
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and not thread.daemon:
                thread.join()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, printed):
            with suppress(ValueError):
                stream.flush()
    except BaseException:
        return 1
    return 0


def serve(link: Link) -> None:
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    sys.stdout = link.printed
    link.operations |= {"load": _load, "run": _run_program, "get": lambda name: vars(sys.modules["solution"])[name]}
    try:
        link.serve()
    finally:
        os._exit(0)
