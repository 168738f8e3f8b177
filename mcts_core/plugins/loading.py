"""Importing a plug-in, giving it its options, and telling its errors from ours."""

import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, create_model

from mcts_core.config.loading import validate
from mcts_core.errors import MctsDpoError, PluginError, UserError, is_out_of_memory
from mcts_core.plugins import importing
from mcts_core.plugins.finding import OUR_PACKAGES, is_address, is_ours, source_file

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def load(name: str, key: str, built_in: Mapping[str, str] | None = None) -> Any:
    """What the setting `key` names: one of `built_in`, or an address."""
    address = (built_in or {}).get(name, name)
    if not is_address(address):
        raise UserError(f"{key}: `{name}` names no code; write file.py:name or package.module:name")
    place, _, attribute = address.rpartition(":")
    try:
        with blaming():
            if not place.startswith("mcts_core.") and (file := source_file(address)):
                module = importing.import_file(file, None if place.endswith(".py") else place)
            elif place.endswith(".py") or place in (package.name for package in OUR_PACKAGES):
                raise UserError(f"{key} {address}: there is no file {Path(place.removesuffix('.py')).absolute()}.py")
            else:
                module = importlib.import_module(place)
        found = getattr(module, attribute)
    except (ImportError, AttributeError) as error:
        raise UserError(f"{key} {address}: {error}") from None
    except SyntaxError as error:
        raise PluginError(f"{key} {address}:\n{''.join(traceback.format_exception_only(error))}".strip()) from None
    # A package may offer what another of its files defines.
    defined_in = getattr(sys.modules.get(getattr(found, "__module__", "")), "__file__", None)
    if defined_in and not is_ours(Path(defined_in)):
        importing.plugin_files.add(defined_in)
    return found


def checked_options(
    function: Callable[..., Any], options: Mapping[str, Any], key: str, given: int, complete: bool = True
) -> dict[str, Any]:
    """The parameters after the first `given` are options, and are validated against their annotations.

    `key` is the setting that holds them. Without `complete`, the caller has other values for those that are left out.
    """
    parameters = list(_signature(function).parameters.values())
    fields: dict[str, Any] = {
        f"option_{place}": (
            p.annotation
            if p.name in options and not (p.annotation is p.empty or isinstance(p.annotation, str))
            else Any,
            Field(... if complete and p.default is p.empty else None, alias=p.name),
        )
        for place, p in enumerate(parameters)
        if p.kind not in _VARIADIC and (place >= given or p.kind is p.KEYWORD_ONLY)
    }
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
    settings = ConfigDict(extra="allow" if open_ended else "forbid", arbitrary_types_allowed=True)
    found = validate(create_model("Options", __config__=settings, **fields), options, f"{key}.")
    values = {field.alias: getattr(found, name) for name, field in type(found).model_fields.items()}
    return {name: values.get(name, value) for name, value in options.items()}


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except NameError:  # annotations for a type checker alone
        return inspect.signature(function)


def with_options(function: Any, options: Mapping[str, Any], key: str, arguments: str) -> Callable[..., Any]:
    """`function` with its options bound. It must take `arguments`, such as "tree, expander", before them."""
    count, name = len(arguments.split(",")), getattr(function, "__name__", function)
    try:
        inspect.signature(function).bind_partial(*range(count))
    except TypeError:
        raise UserError(f"the plug-in `{name}` must be callable as {name}({arguments})") from None
    return functools.partial(function, **checked_options(function, options, key, count))


@contextmanager
def blaming() -> Iterator[None]:
    """Turn an error that arose in a user's code into a `PluginError`, with the traceback from that code on."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = list(dropwhile(lambda frame: frame.filename not in importing.plugin_files, frames))
        # A strategy waits for our engine, whose outages pass through it.
        outage = isinstance(error, OSError) and is_ours(Path(frames[-1].filename))
        if not theirs or outage or isinstance(error, MctsDpoError) or is_out_of_memory(error):
            raise
        lines = [*traceback.format_list(theirs), *traceback.format_exception_only(error)]
        raise PluginError(f"your {theirs[0].name} failed:\n{''.join(lines)}".strip()) from error
