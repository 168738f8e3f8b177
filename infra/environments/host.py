"""A process that imports a user's tools once, and forks one process for each episode.

Its arguments are a socket's descriptor and its settings. It is sent one more socket for each episode, on which the fork
reads a request a line, and answers each with a line of JSON.

Forks would share a connection that the import has opened, and lose its threads. Such tools are imported in each fork.
"""

import asyncio
import inspect
import json
import math
import os
import random
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, get_args

import psutil

from infra.processes.children import python_module, redact
from mcts_core.config.environment import Branching
from mcts_core.errors import MctsDpoError, PluginError
from mcts_core.plugins import finding, loading, views
from mcts_core.seeds import derive_seed

NO_TOOLS = ("reset", "get_reward")
APART = "--import-in-each-fork"


def _seed_chance(seed: int, environment: object = None) -> None:
    """The shared generators, and those that the environment has as attributes."""
    numpy = sys.modules.get("numpy")
    random.seed(seed)
    if numpy:
        numpy.random.seed(seed % 2**32)
    for name, value in getattr(environment, "__dict__", {}).items():
        own = derive_seed(seed, name) % 2**32
        if isinstance(value, random.Random) or (numpy and isinstance(value, numpy.random.RandomState)):
            value.seed(own)
        elif numpy and isinstance(value, numpy.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(own).state


def _methods(environment: object) -> dict[str, Callable[..., Any]]:
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {name: getattr(environment, name) for name in names if not name.startswith("_") and name not in NO_TOOLS}


class Session:
    """Each public method is a request."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        for address, file in settings["files"].items():
            finding.look_also_at(address, [Path(file)])
        functions = [loading.load(address, "environment.tools") for address in settings["tools"]]
        if not all(callable(function) and hasattr(function, "__name__") for function in functions):
            raise PluginError("environment.tools must name functions; give a class as environment.factory")
        self._functions, self._settings = functions, settings
        found = loading.load(settings["factory"], "environment.factory") if settings["factory"] else {}
        self._factories = found if isinstance(found, dict) else {"": found}
        self._environment: Any = None
        self._runner, self._seed = asyncio.Runner(), 0

    def _run(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        async def awaited(result: Any) -> Any:
            return await result

        result = function(**arguments)
        return self._runner.run(awaited(result)) if inspect.isawaitable(result) else result

    def describe(self) -> dict[str, Any]:
        """What each factory's environment offers, beside the functions."""
        made = {name: factory() for name, factory in self._factories.items()} or {"": None}
        return {name: self._kit(environment) for name, environment in made.items()}

    def _kit(self, environment: Any) -> dict[str, Any]:
        from transformers.utils import chat_template_utils as hints

        if environment is not None and not callable(getattr(environment, "reset", None)):
            raise PluginError("what environment.factory makes needs a method reset(**row)")
        if (branching := getattr(environment, "branching", "replay")) not in get_args(Branching):
            raise PluginError(f"an environment's `branching` is one of {', '.join(get_args(Branching))}")
        methods, name = _methods(environment), type(environment).__name__
        try:
            schemas = [hints.get_json_schema(tool) for tool in (*self._functions, *methods.values())]
        except (hints.DocstringParsingException, hints.TypeHintParsingException) as error:
            raise PluginError(f"a tool needs type hints, and a docstring with an `Args:` section. {error}") from None
        scores = callable(getattr(environment, "get_reward", None))
        return {"schemas": schemas, "branching": branching, "reward_name": name if scores else None}

    def reset(self, row: dict[str, Any], seed: int) -> str:
        """With chance seeded, so that the same calls give the same results."""
        self._seed = seed
        if not self._factories:
            return ""
        _seed_chance(seed)
        self._environment = self._factories["" if "" in self._factories else row.pop("environment")]()
        _seed_chance(derive_seed(seed, "reset"), self._environment)
        parameters = inspect.signature(self._environment.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        wanted = {name: value for name, value in row.items() if takes_all or name in parameters}
        try:
            inspect.signature(self._environment.reset).bind(**wanted)
        except TypeError as error:
            raise PluginError(f"your reset cannot be called: {error}. The row has {', '.join(row)}") from None
        opening = self._run(self._environment.reset, **wanted)
        if not isinstance(opening, str | None):
            raise PluginError(f"your reset must return text or None, and returned {opening!r:.60}")
        return redact(opening or "")

    def call(self, name: str, arguments: dict[str, Any], place: int, most: int) -> tuple[str, int, bool]:
        """The beginning of the result or the error, its whole length, and whether it is a result."""
        _seed_chance(derive_seed(self._seed, place))  # anew, since a copy does not hold the shared generators
        tools = {function.__name__: function for function in self._functions} | _methods(self._environment)
        try:
            text, succeeded = str(self._run(tools[name], **arguments)), True
        except Exception as error:
            text, succeeded = str(error) or type(error).__name__, False
        # Here, where the keys are that the tools have loaded for themselves. An error often quotes one.
        return redact(text)[:most].encode(errors="replace").decode(), len(text), succeeded

    def copy(self) -> str:
        try:
            return views.packed((self._environment, self._seed))
        except Exception as error:
            raise PluginError(f"the environment cannot be pickled, so set its branching to `replay`: {error}") from None

    def restore(self, copy: str) -> None:
        self._environment, self._seed = views.unpacked(copy)

    def end(self) -> tuple[float | None, str | None]:
        _seed_chance(derive_seed(self._seed, "end"))
        reward = self._run(self._environment.get_reward) if hasattr(self._environment, "get_reward") else None
        reward = reward.item() if getattr(reward, "ndim", None) == 0 else reward  # type: ignore[union-attr]
        if reward is not None and not (isinstance(reward, Real) and math.isfinite(reward)):
            raise PluginError(f"your get_reward must return a finite number or None, and returned {reward!r:.60}")
        view = views.view_of(self._environment, self._settings["factory"]) if self._settings["views"] else None
        return None if reward is None else float(reward), view

    def close(self) -> None:
        """So that its finalizers run, and remove its temporary files."""
        self._environment = None


def _imported() -> Session | MctsDpoError:
    try:
        return Session(json.loads(sys.argv[2]))
    except MctsDpoError as error:
        return error  # the first episode reports it


def _serve(session: Session | MctsDpoError | None, connection: socket.socket) -> None:
    with connection.makefile("rw", encoding="utf-8") as stream:
        print(os.getpid(), file=stream, flush=True)
        session = session or _imported()
        for name, arguments in map(json.loads, stream):
            try:
                if isinstance(session, MctsDpoError):
                    raise session
                with loading.blaming():
                    reply = {"result": getattr(session, name)(*arguments)}
            except Exception as error:
                reply = {"error": redact(str(error) if isinstance(error, MctsDpoError) else traceback.format_exc())}
            print(json.dumps(reply), file=stream, flush=True)
    if isinstance(session, Session):
        session.close()


def main() -> None:
    line = socket.socket(fileno=int(sys.argv[1]))
    files = psutil.Process().num_fds()
    session = None if APART in sys.argv else _imported()
    if psutil.Process().num_fds() > files or threading.active_count() > 1:
        os.execv(sys.executable, [*python_module("infra.environments.host"), *sys.argv[1:], APART])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the forks
    while descriptors := socket.recv_fds(line, 1, 1)[1]:
        sys.stdout.flush()
        if not os.fork():
            try:
                line.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _serve(session, socket.socket(fileno=descriptors[0]))
                sys.stdout.flush()
            finally:
                os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    main()
