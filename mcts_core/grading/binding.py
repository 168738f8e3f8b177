"""The rule by which a user's reward function gets its arguments. They are bound by name, and nothing is tried twice."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Self

from mcts_core.errors import PluginError
from mcts_core.problems.types import Problem

OF_A_GROUP = {"completions", "prompts", "completion_ids", "environments"}  # TRL's names
OF_VERL = {"solution_str", "ground_truth", "data_source", "extra_info"}
OF_THE_RESPONSE = ("response", "completion", "solution_str")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Signature:
    """What a function's parameters say about how it is to be called."""

    address: str
    named: dict[str, Parameter]
    """All but `*args` and `**kwargs`."""
    takes_any_keyword: bool

    @classmethod
    def of(cls, function: Callable[..., Any], address: str) -> Self:
        parameters = inspect.signature(function).parameters
        named = {name: each for name, each in parameters.items() if each.kind not in _VARIADIC}
        kinds = {each.kind for each in parameters.values()}
        if not named and Parameter.VAR_POSITIONAL in kinds:
            raise PluginError(
                f"grading.function {address} names no parameter, so we cannot tell what it wants; name them, or give "
                "its decorator functools.wraps"
            )
        return cls(address, named, Parameter.VAR_KEYWORD in kinds)

    @property
    def is_for_trl(self) -> bool:
        """Whether it scores a group of responses in one call."""
        return bool(OF_A_GROUP & self.named.keys()) or (self.takes_any_keyword and not self.named)

    @property
    def is_for_verl(self) -> bool:
        return bool(OF_VERL & self.named.keys()) and self.named.keys().isdisjoint({"response", "completion"})

    @property
    def response(self) -> str | None:
        """The parameter that gets the response: one that is named so, or else the first, if it is a required text."""
        if name := next((name for name in OF_THE_RESPONSE if name in self.named), None):
            return name
        first = next(iter(self.named.values()), None)
        is_text = first and first.annotation in (Parameter.empty, str, "str") and first.default is Parameter.empty
        return first.name if first and is_text and first.kind is not Parameter.KEYWORD_ONLY else None

    def is_factory(self, options: Mapping[str, Any]) -> bool:
        """Whether it takes no response, but makes the function that does."""
        return not self.is_for_trl and (self.response is None or self.response in options)

    def takes(self, name: str) -> bool:
        return name in self.named or self.takes_any_keyword

    def for_one(self, text: str, problem: Problem, offered: Mapping[str, Any]) -> dict[str, Any]:
        """`offered`, with the response and the problem under the names that the function has for them."""
        name = self.response
        if name is None or (name not in OF_THE_RESPONSE and name in (*offered, "problem")):
            raise PluginError(
                f"grading.function {self.address} has no parameter for the response; call that one `response`"
            )
        typed = [each.name for each in self.named.values() if each.annotation in (Problem, "Problem")]
        return {**offered, **dict.fromkeys(typed or {"problem"} & self.named.keys(), problem), name: text}

    def bound(self, offered: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of the call: what the function names, or all that is offered if it takes `**kwargs`."""
        required = (name for name, each in self.named.items() if each.default is Parameter.empty)
        if missing := [name for name in required if name not in offered]:
            others = [] if self.is_for_trl else ["problem"]
            raise PluginError(
                f"grading.function {self.address} has the parameter `{missing[0]}`, which is no column of the row and "
                f"none of grading.options. It can have {', '.join(dict.fromkeys([*offered, *others]))}"
            )
        given = {name: value for name, value in offered.items() if self.takes(name)}
        positional = [each for each in self.named.values() if each.kind is Parameter.POSITIONAL_ONLY]
        return [given.pop(each.name, each.default) for each in positional], given
