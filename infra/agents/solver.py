"""A user's agent, inside the process of one episode."""

import asyncio
import importlib
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from infra.environments.chance import Chance
from infra.processes.children import redact, secret_in, secret_variables
from mcts_core.errors import PluginError
from mcts_core.grading.verdict import MOST_REWARD, as_reward
from mcts_core.plugins import finding, loading

TOTAL_NAMES = ("reward", "score")
# What a library imports only at its first request. Imported before the forks, it costs no episode any time.
LATE_IMPORTS = {"openai": ("openai.resources.chat", "httpcore", "httpcore2")}


class Solver:
    """Each public method is a request."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        for address, file in settings["files"].items():
            finding.look_also_at(address, [Path(file)])
        self._solve = loading.load(settings["agent"], "environment.agent")
        try:
            inspect.signature(self._solve).bind("row", "base_url")
        except (TypeError, ValueError):
            raise PluginError("environment.agent must name a function solve(row, base_url)") from None
        for library in LATE_IMPORTS.keys() & sys.modules.keys():
            for module in LATE_IMPORTS[library]:
                with suppress(ImportError):  # it depends on the library's version
                    importlib.import_module(module)
        self._chance = Chance()

    def secrets(self) -> dict[str, str]:
        """Those of this process, which has any that the agent's file has loaded."""
        return secret_variables()

    def solve(self, row: dict[str, Any], base_url: str, seed: int) -> dict[str, Any]:
        """Run the agent with its chance seeded, and return the fields of its `Outcome`."""
        self._chance.seed(seed)
        try:
            result = self._solve(row, base_url)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except BaseException:  # `sys.exit` too
            return {"failure": "crash", "detail": redact(traceback.format_exc()).replace(base_url, "BASE_URL")}
        numbers = result.values() if isinstance(result, Mapping) else [result]
        if any(isinstance(number, Real) and not math.isfinite(number) for number in numbers):
            return {"failure": "crash", "detail": f"It returned {result!r:.200}, and a reward must be finite."}
        if not isinstance(result, str):
            return _reward_in(result)
        if name := secret_in(result):
            return {"failure": "withheld", "detail": f"Its text holds the value of ${name}."}
        return {"text": result.encode(errors="replace").decode()}


def tell_of_new_secrets(tell: Callable[[dict[str, str]], None]) -> None:
    """From now on, call `tell` with each secret variable that this process sets, as `load_dotenv` does."""

    def note(event: str, details: tuple[Any, ...]) -> None:
        if event == "os.putenv" and (new := secret_variables({os.fsdecode(details[0]): os.fsdecode(details[1])})):
            tell(new)

    sys.addaudithook(note)


def _reward_in(result: object) -> dict[str, Any]:
    """The reward and its parts. In a dict, the reward is under one of `TOTAL_NAMES`, or else the sum of the rest."""
    if not isinstance(result, Mapping):
        return {"reward": _checked(result)}
    values = {str(name): _checked(value) for name, value in result.items()}
    total = next((name for name in TOTAL_NAMES if name in values), None)
    parts = {name: float(value) for name, value in values.items() if name != total and value is not None}
    if total:
        return {"reward": values[total], "parts": parts}
    return {"reward": _checked(sum(parts.values())) if parts else None, "parts": parts}


def _checked(given: object) -> bool | float | None:
    reward = as_reward(given)
    if reward is None and given is not None:
        raise PluginError(
            f"your agent must return a text, a reward, or a dict of rewards. A reward is a finite number up to "
            f"{MOST_REWARD:g} in size, a bool or None, and it gave {given!r:.60}"
        )
    return reward
