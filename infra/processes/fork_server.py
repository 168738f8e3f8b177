"""A fork server: a process that imports modules once, and then runs the last one's `main` in forks of itself.

Its arguments are a descriptor and the modules. Forks stay in its process group, and so die with it.
"""

import importlib
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from infra.machine.allocator import lasting_objects
from infra.processes.children import Child, Command, open_log, python_module


class ForkServer:
    """Runs one group of commands at a time. It imports in the background, so start it early."""

    def __init__(self, modules: Sequence[str], log: Path, environment: Mapping[str, str] | None = None) -> None:
        self._line, theirs = Pipe()
        with theirs:
            command = [*python_module(__name__), str(theirs.fileno()), *modules]
            self.child = Child(command, log, environment, descriptors=[theirs.fileno()])

    def start(self, commands: Sequence[Command]) -> None:
        """Each command's words become `sys.argv[1:]` of one fork."""
        self._line.send((Path.cwd(), list(commands)))

    def next_exit(self, seconds: float) -> tuple[int, int] | None:
        """The place and exit code of a fork that ends within that time. Raises `EOFError` if the server has died."""
        try:
            return self._line.recv() if self._line.poll(seconds) else None
        except ConnectionError:
            raise EOFError from None

    def stop(self) -> None:
        self.child.stop()
        self._line.close()


def _become(module: str, command: Command, folder: Path) -> NoReturn:
    code = 1
    try:
        with open_log(command.log) as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(command.environment)
        sys.argv[1:] = command.words
        sys.modules[module].main()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:
            os._exit(code)


def _serve(line: Connection, modules: Sequence[str]) -> None:
    with lasting_objects():
        for name in modules:
            importlib.import_module(name)
    while True:
        folder, commands = line.recv()
        sys.stdout.flush()
        places = {}
        for place, command in enumerate(commands):
            if not (pid := os.fork()):
                line.close()
                _become(modules[-1], command, folder)
            places[pid] = place
        while places:
            pid, status = os.wait()
            if pid in places:
                code = os.waitstatus_to_exitcode(status)
                line.send((places.pop(pid), code if code >= 0 else 128 - code))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2:])
