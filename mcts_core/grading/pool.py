"""Grader processes, started on demand and replaced when one overruns its time limit."""

import json
import os
import queue
import selectors
import subprocess
import sys
from contextlib import suppress
from typing import Any

from mcts_core.errors import MctsDpoError, UserError

START_SECONDS = 120


class _Worker:
    def __init__(self, function: str | None) -> None:
        self.function = function
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mcts_core.grading.worker", *filter(None, [function])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        if self.reply(START_SECONDS) is None:
            raise MctsDpoError("a grader process did not start")

    def reply(self, seconds: float) -> dict[str, Any] | None:
        assert self.process.stdout is not None
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            line = self.process.stdout.readline() if selector.select(seconds) else b""
        reply = json.loads(line) if line else None
        if reply is None or "error" in reply:
            self.stop()
        if reply and "error" in reply:
            if self.function:
                raise UserError(f"grading.function {self.function} failed: {reply['error']}")
            raise MctsDpoError(f"a grader process failed: {reply['error']}")
        return reply

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any] | None:
        assert self.process.stdin is not None
        self.process.stdin.write(json.dumps(request | {"seconds": seconds}).encode() + b"\n")
        self.process.stdin.flush()
        return self.reply(seconds)

    def stop(self) -> None:
        self.process.kill()
        with suppress(BrokenPipeError), self.process:
            pass  # leaving the block closes its pipes and reaps it


class WorkerPool:
    """Safe to use from any thread. It holds as many processes as threads have used it at once."""

    def __init__(self, seconds: float, function: str | None = None) -> None:
        self.seconds, self.function = seconds, function
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def start_one(self) -> None:
        self._idle.put(_Worker(self.function))

    def ask(self, request: dict[str, Any]) -> bool | None:
        """None if the time ran out."""
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = _Worker(self.function)
        reply = worker.ask(request, self.seconds)
        if reply is None:
            return None
        self._idle.put(worker)
        return bool(reply["right"])

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().stop()
