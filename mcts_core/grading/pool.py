"""Grader processes, started on demand and replaced when one overruns its time limit."""

import json
import logging
import os
import queue
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil

from mcts_core.errors import MctsDpoError, PluginError
from mcts_core.plugins.finding import source_file

log = logging.getLogger("mcts_dpo")
START_SECONDS = 120
SHOWN_BYTES = 3000


class _DiedError(MctsDpoError):
    pass


class _Worker:
    def __init__(self, function: str | None, options: Mapping[str, Any], gym: bool) -> None:
        self.function = function
        self.output = tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mcts_core.grading.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.output,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
        file = function and source_file(function)
        files = [str(file)] if file else []
        if self.ask({"function": function, "options": options, "files": files, "gym": gym}, START_SECONDS) is None:
            raise MctsDpoError(f"a grader process did not start in {START_SECONDS} s")

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any] | None:
        """None if the time ran out. The process is then stopped, as it is after any error."""
        assert self.process.stdin is not None and self.process.stdout is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request | {"seconds": seconds}).encode() + b"\n")
            self.process.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            answered = bool(selector.select(seconds))
        reply: dict[str, Any] = json.loads((answered and self.process.stdout.readline()) or "null")
        if reply is not None and "error" not in reply:
            self.output.truncate(0)
            return reply
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1 if answered else 0)
        code, said = self.process.returncode, self._last_output()
        self.stop()
        if reply:
            raise PluginError(reply["error"])
        if code is None:
            return None
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        cause = how + (f". Its last output:\n{said}" if said else "")
        if self.function:
            raise PluginError(f"the process of grading.function {self.function} {cause}")
        raise _DiedError(f"a grader process {cause}")

    def _last_output(self) -> str:
        self.output.seek(max(0, self.output.seek(0, os.SEEK_END) - SHOWN_BYTES))
        return self.output.read().decode(errors="replace").strip()

    def stop(self) -> None:
        """Its children go too: those in its group, and those that have left it."""
        descendants = []
        if self.process.returncode is None:
            with suppress(psutil.Error):
                descendants = psutil.Process(self.process.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        with suppress(BrokenPipeError), self.output, self.process:
            pass  # leaving the block closes its pipes and reaps it


class WorkerPool:
    """Safe to use from any thread. It holds as many processes as threads have used it at once."""

    def __init__(
        self, seconds: float, function: str | None = None, options: Mapping[str, Any] | None = None, gym: bool = False
    ) -> None:
        """With `gym`, each process imports reasoning-gym before its clock runs."""
        self.gym = gym
        self.seconds, self.function, self.options = seconds, function, options or {}
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def start_one(self) -> None:
        self._idle.put(_Worker(self.function, self.options, self.gym))

    def ask(self, request: dict[str, Any]) -> bool | None:
        """None if the time ran out."""
        reply = self.reply(request)
        return None if reply is None else bool(reply["right"])

    def reply(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """The whole reply, whose `right` may be a user's reward."""
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = _Worker(self.function, self.options, self.gym)
        try:
            reply = worker.ask(request, self.seconds)
        except _DiedError as error:  # our algebra, on an answer that is too large for it
            log.warning("An answer counts as wrong, because %s", error)
            return {"right": False}
        if reply is not None:
            self._idle.put(worker)
        return reply

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().stop()
