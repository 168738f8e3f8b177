"""Grader processes, started on demand and replaced when one overruns its time limit."""

import functools
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import IO, Any, cast

import psutil

from mcts_core.config import GradingConfig
from mcts_core.errors import MctsDpoError, PluginError
from mcts_core.plugins.finding import source_file

log = logging.getLogger("mcts_dpo")
START_SECONDS, GRACE_SECONDS = 120, 2
SHOWN_BYTES = 3000


class _DiedError(MctsDpoError):
    pass


class _Worker:
    """Several threads may ask it at once. Replies find their way back by number."""

    def __init__(self, functions: Sequence[str], config: GradingConfig, gym: bool) -> None:
        self.functions, self.is_stopped = functions, False
        self.output = tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mcts_core.grading.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.output,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
        self._waiting: dict[int, queue.SimpleQueue[dict[str, Any]]] = {}
        self._numbers, self._lock, self._writing = count(), threading.RLock(), threading.Lock()
        self._failure: MctsDpoError | None = None
        self._has_ended = False
        threading.Thread(target=self._listen, name="grader replies", daemon=True).start()
        files = {address: str(source_file(address) or "") for address in functions}
        setup = {"functions": files, "config": config.model_dump(mode="json"), "gym": gym}
        if (ready := self.ask(setup, START_SECONDS)) is None:
            raise MctsDpoError(f"a grader process did not start in {START_SECONDS} s")
        self.forms: dict[str, dict[str, bool]] = ready["forms"]

    def _listen(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout, suppress(ValueError):  # a line that was cut short
            for reply in map(json.loads, self.process.stdout):
                if asker := self._waiting.pop(reply["number"], None):
                    asker.put(reply)
        self._has_ended = True
        for asker in list(self._waiting.values()):
            asker.put({})

    def ask(self, request: dict[str, Any], seconds: float, grace: float = 0) -> dict[str, Any] | None:
        """None if the time ran out. The process is then stopped, as it is after any error."""
        assert self.process.stdin is not None
        number, replies = next(self._numbers), queue.SimpleQueue[dict[str, Any]]()
        self._waiting[number] = replies
        with self._writing, suppress(BrokenPipeError, ValueError):
            self.process.stdin.write(json.dumps(request | {"number": number, "seconds": seconds}).encode() + b"\n")
            self.process.stdin.flush()
        reply = None
        with suppress(queue.Empty):
            reply = {} if self._has_ended else replies.get(timeout=seconds + grace)
        with self._lock:
            if reply and "error" not in reply:
                if not self.is_stopped:
                    self.output.truncate(0)
                return reply
            if not self.is_stopped:  # the first to learn of it names the cause for all
                self._failure = PluginError(reply["error"]) if reply else self._death(has_ended=reply == {})
                self.stop()
        if self._failure:
            raise self._failure
        return None

    def _death(self, has_ended: bool) -> MctsDpoError | None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1 if has_ended else 0)
        if (code := self.process.returncode) is None:
            return None
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        said = self._last_output()
        cause = how + (f". Its last output:\n{said}" if said else "")
        if self.functions:
            return PluginError(f"the process of grading.function {', '.join(self.functions)} {cause}")
        return _DiedError(f"a grader process {cause}")

    def _last_output(self) -> str:
        self.output.seek(max(0, self.output.seek(0, os.SEEK_END) - SHOWN_BYTES))
        return self.output.read().decode(errors="replace").strip()

    def stop(self) -> None:
        """Its children go too: those in its group, and those that have left it."""
        with self._lock:
            if self.is_stopped:
                return
            self.is_stopped, descendants = True, []
            if self.process.returncode is None:
                with suppress(psutil.Error):
                    descendants = psutil.Process(self.process.pid).children(recursive=True)
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()
            self.process.wait()
            self.output.close()
            with self._writing, suppress(BrokenPipeError):
                cast(IO[bytes], self.process.stdin).close()


class WorkerPool:
    """Safe to use from any thread. It holds as many processes as threads have used it at once."""

    def __init__(
        self, functions: Sequence[str] = (), config: GradingConfig = GradingConfig(), gym: bool = False
    ) -> None:
        """With `gym`, each process imports reasoning-gym before its clock runs."""
        self._start = functools.partial(_Worker, functions, config, gym)
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._all: weakref.WeakSet[_Worker] = weakref.WeakSet()
        self._shared: _Worker | None = None
        self._lock, self._sharing, self._is_closed = threading.Lock(), threading.Lock(), False

    def start_one(self) -> dict[str, dict[str, bool]]:
        """Returns how each function is to be called."""
        worker = self._take()
        self._idle.put(worker)
        return worker.forms

    def _take(self) -> _Worker:
        with suppress(queue.Empty):
            return self._idle.get_nowait()
        worker = self._start()
        with self._lock:
            self._all.add(worker)
            if self._is_closed:
                worker.stop()
        return worker

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any] | None:
        """In a process that does nothing else meanwhile. None if the time ran out."""
        worker = self._take()
        try:
            return worker.ask(request, seconds)
        except _DiedError as error:  # our algebra, on an answer that is too large for it
            log.warning("An answer counts as wrong, because %s", error)
            return {"right": False}
        finally:
            if not worker.is_stopped:
                self._idle.put(worker)

    def ask_shared(self, request: dict[str, Any], seconds: float) -> dict[str, Any] | None:
        """In the process where async functions wait side by side. It keeps their time; None means that it is stuck."""
        with self._sharing:
            if self._shared is None or (self._shared.is_stopped and not self._is_closed):
                self._shared = self._take()
            worker = self._shared
        return worker.ask(request, seconds, GRACE_SECONDS)

    def close(self) -> None:
        """Busy processes are ended too, so that no one waits for their time limits."""
        with self._lock:
            self._is_closed = True
            for worker in list(self._all):
                worker.stop()
