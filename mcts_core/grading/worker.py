"""A grader process: reads one JSON request a line, and answers each with one JSON line.

Algebra and users' functions run here because only a process can be stopped at a time limit from any thread.
"""

import asyncio
import faulthandler
import json
import logging
import os
import resource
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from mcts_core import records
from mcts_core.config import GradingConfig
from mcts_core.environment import Ended
from mcts_core.errors import MctsDpoError
from mcts_core.grading.answers.algebra import equivalent
from mcts_core.grading.users import UsersGrader, load_graders
from mcts_core.grading.verdict import Written
from mcts_core.outages import is_outage, may_be_outage
from mcts_core.plugins import finding, loading
from mcts_core.problems import gym
from mcts_core.problems.types import Problem

MEMORY_BYTES = 4 << 30


def _compare(request: dict[str, Any]) -> dict[str, Any]:
    try:
        if "gym" in request:
            return {"right": gym.score(request["answer"], request["gym"])}
        return {"right": equivalent(request["answer"], request["gold"])}
    except MctsDpoError:
        raise
    except Exception:  # SymPy and scorers raise all kinds of error on nonsense, and nonsense is a wrong answer
        return {"right": False}


def _prepare_algebra(with_gym: bool) -> None:
    logging.disable(logging.WARNING)
    equivalent("\\frac{x}{2}", "x/2")  # warm the parser before the clock runs
    if with_gym:
        gym.package()
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))


class _Server:
    def __init__(self, replies: TextIO) -> None:
        self._replies, self._lock = replies, threading.Lock()
        self._graders: dict[str, UsersGrader] = {}
        self._loop = asyncio.new_event_loop()  # one loop, so that an async client can be kept between calls

    def handle(self, request: dict[str, Any]) -> None:
        with self._reporting(request):
            if "functions" in request:
                self._reply(request, self._set_up(request))
            elif "check" in request:
                for grader in self._graders.values():
                    grader.check(_problem(request["check"]), request["has_environments"])
                self._reply(request, {})
            elif "function" in request and self._graders[request["function"]].is_async:
                asyncio.run_coroutine_threadsafe(self._await(request), self._loop)
            else:
                signal.alarm(int(request["seconds"]) + 5)  # ends this process if its parent no longer can
                self._reply(request, self._call(request) if "function" in request else _compare(request))
                signal.alarm(0)

    def _set_up(self, request: dict[str, Any]) -> dict[str, Any]:
        if not request["functions"]:
            _prepare_algebra(request["gym"])
        for address, file in request["functions"].items():
            finding.look_also_at(address, [Path(file)] if file else [])
        self._graders = load_graders(list(request["functions"]), GradingConfig(**request["config"]))
        if any(grader.is_async for grader in self._graders.values()):
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        forms = {
            name: {"is_async": g.is_async, "takes_group": g.signature.is_for_trl} for name, g in self._graders.items()
        }
        return {"forms": forms}

    def _call(self, request: dict[str, Any]) -> dict[str, Any]:
        """A plain function runs outside any event loop, so that it may start one of its own."""
        try:
            return {"scores": self._graders[request["function"]].scores(*_arguments(request))}
        except Exception as error:
            if not is_outage(error):
                raise
            return {"busy": type(error).__name__}

    async def _await(self, request: dict[str, Any]) -> None:
        with self._reporting(request):
            try:
                async with asyncio.timeout(request["seconds"]) as clock:
                    scores = await self._graders[request["function"]].awaited_scores(*_arguments(request))
                self._reply(request, {"scores": scores})
            except Exception as error:
                if not (clock.expired() or may_be_outage(error)):
                    raise
                self._reply(request, {"late": True} if clock.expired() else {"busy": type(error).__name__})

    @contextmanager
    def _reporting(self, request: dict[str, Any]) -> Iterator[None]:
        try:
            with loading.blaming():
                yield
        except MctsDpoError as error:
            self._reply(request, {"error": str(error)})
        except BaseException as error:  # on the loop's thread it would go unseen
            traceback.print_exc()
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)

    def _reply(self, request: dict[str, Any], reply: dict[str, Any]) -> None:
        with self._lock:
            print(json.dumps(reply | {"number": request["number"]}), file=self._replies)


def _problem(fields: dict[str, Any]) -> Problem:
    return records.load(Problem, json.dumps(fields).encode())


def _arguments(request: dict[str, Any]) -> tuple[Problem, list[Written]]:
    group = [Written(*each[:-1])._replace(episode=each[-1] and Ended(**each[-1])) for each in request["group"]]
    return _problem(request["problem"]), group


def main() -> None:
    requests, server = os.fdopen(os.dup(0)), _Server(os.fdopen(os.dup(1), "w", buffering=1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # what a grader starts must not take our requests,
    os.dup2(2, 1)  # and a stray print must not become a reply
    faulthandler.enable()
    for request in map(json.loads, requests):
        server.handle(request)
    if os.getpgrp() == os.getpid():  # with the parent gone, no one else would end what the grader has started
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
