"""A user's tools and environment, inside the process of one episode."""

import asyncio
import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from infra.environments.chance import Chance
from infra.environments.mcp_tools import McpTools
from infra.environments.watch import Watch
from infra.processes.children import redact, secret_in
from mcts_core.config.environment import Branching
from mcts_core.environment import Failure, result_text
from mcts_core.errors import PluginError
from mcts_core.grading.verdict import MOST_REWARD, as_reward
from mcts_core.outages import is_failure_of_a_service
from mcts_core.plugins import finding, loading, views
from mcts_core.seeds import derive_seed

NO_TOOLS = ("reset", "get_reward")


def _teardown(environment: object) -> Callable[[], Any] | None:
    """Its `close`, unless that needs arguments, and so is a tool."""
    if not callable(close := getattr(environment, "close", None)):
        return None
    parameters = inspect.signature(close).parameters.values()
    needs_any = any(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    return None if needs_any else close


def _methods(environment: object) -> dict[str, Callable[..., Any]]:
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    others = (*NO_TOOLS, "close") if _teardown(environment) else NO_TOOLS
    return {name: getattr(environment, name) for name in names if not name.startswith("_") and name not in others}


def _for_the_model(result: object, giver: str) -> str:
    """The text of what `giver` has returned."""
    try:
        text = result_text(result)
    except ValueError:
        raise PluginError(f"your {giver} returned an image, and only text can be shown to the model") from None
    return text.encode(errors="replace").decode()


@contextmanager
def _kept(folder: Path) -> Iterator[None]:
    """Whatever the block removes from the folder is there again afterwards."""
    links = shutil.copytree(folder, folder.with_suffix(".kept"), symlinks=True, copy_function=os.link)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        shutil.move(links, folder)


class Session:
    """Each public method is a request."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        for address, file in settings["files"].items():
            finding.look_also_at(address, [Path(file)])
        functions = [loading.load(address, "environment.tools") for address in settings["tools"]]
        if not all(callable(function) and hasattr(function, "__name__") for function in functions):
            raise PluginError("environment.tools must name functions; give a class as environment.factory")
        self._functions, self._settings = {function.__name__: function for function in functions}, settings
        if len(self._functions) < len(functions):
            raise PluginError(f"two tools have one name, among {', '.join(settings['tools'])}")
        found = loading.load(settings["factory"], "environment.factory") if settings["factory"] else {}
        self._factories = found if isinstance(found, dict) else {"": found}
        self._environment: Any = None
        self._mcp = McpTools(settings["mcp"])
        self._chance = Chance()
        self._runner, self._seed = asyncio.Runner(), 0
        self.watch: Watch | None = None
        """In a trial, what notes the episode's doings."""

    def _run(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        async def awaited(result: Any) -> Any:
            return await result

        result = function(**arguments)
        return self._runner.run(awaited(result)) if inspect.isawaitable(result) else result

    def names(self) -> list[str]:
        """Those by which rows choose their environment. There is one, and it is empty, where all rows have the same."""
        return list(self._factories) or [""]

    def describe(self, name: str) -> dict[str, Any]:
        """What that environment offers, beside the functions."""
        from transformers.utils import chat_template_utils as hints

        # It would import torch, which takes seconds, only to know a hint that names a tensor.
        hints.is_torch_available = lambda: "torch" in sys.modules
        self._environment = environment = self._factories[name]() if self._factories else None
        if environment is not None and not callable(getattr(environment, "reset", None)):
            raise PluginError("what environment.factory makes needs a method reset(**row)")
        if (branching := getattr(environment, "branching", None)) not in (None, *get_args(Branching)):
            raise PluginError(f"an environment's `branching` is one of {', '.join(get_args(Branching))}")
        try:
            schemas = [
                hints.get_json_schema(tool) for tool in (*self._functions.values(), *_methods(environment).values())
            ]
        except (hints.DocstringParsingException, hints.TypeHintParsingException) as error:
            raise PluginError(f"a tool needs type hints, and a docstring with an `Args:` section. {error}") from None
        self._mcp.connect()
        if self._mcp.has_effects_outside and not self._settings["branching"]:
            branching = "never"
        if self._mcp.schemas and branching == "copy":  # a server's state cannot be copied
            branching = None
        scores = callable(getattr(environment, "get_reward", None))
        return {
            "schemas": schemas + self._mcp.schemas,
            "branching": branching,
            "reward_name": type(environment).__name__ if scores else None,
        }

    def reset(self, row: dict[str, Any], seed: int) -> str:
        """With chance seeded, so that the same calls give the same results."""
        self._seed = seed
        self.close()
        self._mcp.connect()
        if not self._factories:
            return ""
        self._chance.seed(seed)
        self._environment = self._factories["" if "" in self._factories else row.pop("environment")]()
        self._chance.seed(derive_seed(seed, "reset"), self._environment)
        parameters = inspect.signature(self._environment.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        wanted = {name: value for name, value in row.items() if takes_all or name in parameters}
        try:
            inspect.signature(self._environment.reset).bind(**wanted)
        except TypeError as error:
            raise PluginError(f"your reset cannot be called: {error}. The row has {', '.join(row)}") from None
        opening = self._run(self._environment.reset, **wanted)
        if not isinstance(opening, str | list | None):
            raise PluginError(f"your reset must return text or None, and returned {opening!r:.60}")
        if name := secret_in(text := _for_the_model(opening or "", "reset")):
            raise PluginError(f"your reset returned the value of ${name}, which would be stored with every tree")
        return text

    def call(
        self, name: str, arguments: dict[str, Any], place: int, most: int
    ) -> tuple[str, int, Failure | None, str | None]:
        """The beginning of the result or the error, its whole length, the failure, and `Call.returned`."""
        self._chance.seed(derive_seed(self._seed, place))  # anew, since a copy does not hold the shared generators
        tool = self._functions.get(name) or self._mcp.functions.get(name) or getattr(self._environment, name)
        try:
            result = self._run(tool, **arguments)
        except Exception as error:
            # Here, where the keys are that the tools have loaded for themselves. An error often quotes one.
            said = redact(str(error)).encode(errors="replace").decode()
            return said[:most], len(said), "outage" if is_failure_of_a_service(error) else "exception", None
        text, is_list = _for_the_model(result, name), isinstance(result, list)
        if secret := secret_in(text):  # trees are stored and published, and a result is never shown altered
            return f"The result holds the value of ${secret}, and is withheld.", 0, "withheld", None
        # TRL hands a reward a list as it is, and anything else as text.
        kept, differs = result if is_list else text, is_list or len(text) > most
        return text[:most], len(text), None, views.packed(kept) if differs and self._settings["views"] else None

    def copy(self) -> str:
        try:
            return views.packed((self._environment, self._seed))
        except Exception as error:
            raise PluginError(f"the environment cannot be pickled, so set its branching to `replay`: {error}") from None

    def restore(self, copy: str) -> None:
        self._environment, self._seed = views.unpacked(copy)

    def end(self) -> tuple[bool | float | None, str | None]:
        self._chance.seed(derive_seed(self._seed, "end"))
        given = self._run(self._environment.get_reward) if hasattr(self._environment, "get_reward") else None
        if (reward := as_reward(given)) is None and given is not None:
            raise PluginError(
                f"your get_reward must return a finite number up to {MOST_REWARD:g} in size, a bool or None, and "
                f"returned {given!r:.60}"
            )
        if not self._settings["views"]:
            return reward, None
        view = views.view_of(self._environment, self._settings["factory"])
        if not self.watch:  # a trial still inspects it
            with _kept(Path(tempfile.gettempdir())):  # for the reward function, which runs later
                self.close()
        return reward, view

    def inspect(self) -> dict[str, Any]:
        """What a trial cannot tell from the results."""
        assert self.watch is not None
        return self.watch.report(self._environment)

    def close(self) -> None:
        """Call the environment's `close`, let its finalizers run, and leave any MCP servers."""
        environment, self._environment = self._environment, None
        if teardown := _teardown(environment):
            self._run(teardown)
        self._mcp.close()
