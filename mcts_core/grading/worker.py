"""A grader process: reads one JSON request a line, and answers each with one JSON line.

Algebra and users' functions run here because only a process can be stopped at a time limit from any thread.
"""

import faulthandler
import json
import logging
import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcts_core import records
from mcts_core.errors import MctsDpoError
from mcts_core.grading.answers.algebra import equivalent
from mcts_core.grading.users import UsersGrader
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


def _handler(setup: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    if not (address := setup["function"]):
        logging.disable(logging.WARNING)
        equivalent("\\frac{x}{2}", "x/2")  # warm the parser before the clock runs
        if setup["gym"]:
            gym.package()
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        return _compare
    finding.look_also_at(address, [Path(file) for file in setup["files"]])
    grader = UsersGrader(address, setup["options"])
    return lambda request: {
        "right": grader(
            request["response"], records.load(Problem, json.dumps(request["problem"]).encode()), request["tokens"]
        )
    }


def main() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # what a grader starts must not take our requests,
    os.dup2(2, 1)  # and a stray print must not become a reply
    faulthandler.enable()
    try:
        with loading.blaming():
            handle = _handler(json.loads(requests.readline()))
            print("{}", file=replies)
            for request in map(json.loads, requests):
                signal.alarm(int(request["seconds"]) + 5)  # ends this process if its parent no longer can
                print(json.dumps(handle(request)), file=replies)
                signal.alarm(0)
    except MctsDpoError as error:
        print(json.dumps({"error": str(error)}), file=replies)
    if os.getpgrp() == os.getpid():  # with the parent gone, no one else would end what the grader has started
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
