"""A process that imports a user's tools or agent once, and forks processes for each episode.

Its arguments are a socket's descriptor and its settings. It is sent one more socket for each episode, on which a worker
reads a request a line, and answers each with a line of JSON. The worker's parent, a warden, ends whatever the worker
leaves running. The socket closes only after that.

Forks would share a connection that the import has opened, and lose its threads. Such tools are imported in each worker.
"""

import ctypes
import functools
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from infra.agents.solver import Solver, tell_of_new_secrets
from infra.environments.session import Session
from infra.environments.watch import Watch
from infra.processes.children import python_module, redact
from mcts_core.errors import MctsDpoError
from mcts_core.outages import is_outage
from mcts_core.plugins import loading

APART = "--import-in-each-fork"
_PR_SET_CHILD_SUBREAPER = 36  # orphans among a process's descendants become its own children
Imported = Session | Solver | MctsDpoError


def _imported() -> Imported:
    settings = json.loads(sys.argv[2])
    try:
        return Solver(settings) if "agent" in settings else Session(settings)
    except MctsDpoError as error:
        return error  # the first episode reports it


def _reply_to(session: Imported, name: str, arguments: list[Any]) -> dict[str, Any]:
    try:
        if isinstance(session, MctsDpoError):
            raise session
        with loading.blaming():
            return {"result": getattr(session, name)(*arguments)}
    except Exception as error:
        said = str(error) if isinstance(error, MctsDpoError) else traceback.format_exc()
        return {"error": redact(said), "is_outage": is_outage(error)}


def _work(session: Imported | None, connection: socket.socket, folder: str, is_watched: bool) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    watch = Watch(Path(folder)) if is_watched else None
    with connection.makefile("rw", encoding="utf-8") as stream, suppress(ConnectionError):
        print(json.dumps({"pid": os.getpid(), "imports_anew": session is None}), file=stream, flush=True)
        session = session or _imported()
        if isinstance(session, Session):
            session.watch = watch
        if isinstance(session, Solver):
            tell_of_new_secrets(lambda new: connection.sendall(json.dumps({"secrets": new}).encode() + b"\n"))
        for name, arguments in map(json.loads, stream):
            print(json.dumps(_reply_to(session, name, arguments)), file=stream, flush=True)
    if isinstance(session, Session):
        session.close()


def _ward(work: Callable[[], None]) -> None:
    """Run `work` in a child, and when that has ended, end every process that it has started."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.waitpid(_fork(work), 0)
    with suppress(ChildProcessError):  # which says that none is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
                os.wait()


def _fork(work: Callable[[], None]) -> int:
    sys.stdout.flush()
    if child := os.fork():
        return child
    try:
        work()
    except Exception:
        print(redact(traceback.format_exc()))
    finally:
        sys.stdout.flush()
        os._exit(0)


def _begin(session: Imported | None, line: socket.socket, descriptor: int, order: bytes) -> None:
    """`order` has the name of the episode's folder, and whether a trial watches it."""
    line.close()
    _ward(lambda: _work(session, socket.socket(fileno=descriptor), *json.loads(order)))


def main() -> None:
    line = socket.socket(fileno=int(sys.argv[1]))
    files = psutil.Process().num_fds()
    session = None if APART in sys.argv else _imported()
    if psutil.Process().num_fds() > files or threading.active_count() > 1:
        os.execv(sys.executable, [*python_module("infra.environments.host"), *sys.argv[1:], APART])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a warden
    signal.signal(signal.SIGTERM, lambda *_: None)  # which ends the workers, whose wardens then clear up
    while (received := socket.recv_fds(line, 1 << 13, 1))[1]:
        order, [descriptor], *_ = received
        _fork(functools.partial(_begin, session, line, descriptor, order))
        os.close(descriptor)
    with suppress(ChildProcessError):
        os.wait()  # for all wardens, since their ends are ignored
    shutil.rmtree(json.loads(sys.argv[2])["folder"], ignore_errors=True)


if __name__ == "__main__":
    main()
