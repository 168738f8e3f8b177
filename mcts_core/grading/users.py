"""Calling a user's grader in the way that its signature asks for, and reading what it returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from numbers import Real
from typing import Any, NoReturn

from mcts_core.errors import PluginError
from mcts_core.grading.verdict import Written
from mcts_core.outages import is_busy
from mcts_core.plugins import loading
from mcts_core.plugins.views import viewed
from mcts_core.problems.types import Problem
from mcts_core.text.thinking import after_thinking

_PLAIN = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_OUTAGES = ("Connect", "Timeout", "RateLimit", "NetworkError", "RemoteProtocol", "ClientPayload")  # in classes' names
# A verdict, a reward, or None where a function for TRL does not apply; and the figures that it reports beside.
Score = tuple[bool | float | None, dict[str, float]]


class _Absent:
    """Stands for an argument that we do not have. Many functions name it, and few use it."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: object) -> NoReturn:
        raise PluginError(f"grading.function reads {self._reason}")

    __len__ = __iter__ = __getitem__ = __getattr__ = _refuse


_NO_IDS = _Absent("completion_ids, and this response has none; add such a column")
_NO_STATE = _Absent("trainer_state. Rewards here cannot depend on the step, since rounds are compared by them")


class UsersGrader:
    """Functions for TRL and verl see the whole response, as they do there. Others see what follows the thinking."""

    def __init__(self, address: str) -> None:
        self.address, found = address, loading.load(address, "grading.function")
        if not callable(found):
            raise PluginError(f"grading.function {address} is no function")
        self.function: Callable[..., Any] = found
        self.parameters, self.options = inspect.signature(found).parameters, dict[str, Any]()
        self.is_for_trl = "completions" in self.parameters
        self.is_async = any(map(inspect.iscoroutinefunction, (found, type(found).__call__)))
        self._runner = asyncio.Runner()

    def takes(self, name: str) -> bool:
        return name in self.parameters or any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())

    def scores(self, problem: Problem, group: Sequence[Written]) -> list[Score]:
        """Only a function for TRL gets more than one response at once."""

        def call(other_form: bool) -> list[Score]:
            logged: dict[str, float] = {}
            result = self._call(problem, group, logged, other_form)
            return self._read(
                self._runner.run(_awaited(result)) if inspect.isawaitable(result) else result, group, logged
            )

        try:
            return call(False)
        except (TypeError, AttributeError):
            if self.is_for_trl:
                with suppress(TypeError, AttributeError):
                    return call(True)
            raise

    async def awaited_scores(self, problem: Problem, group: Sequence[Written]) -> list[Score]:
        async def call(other_form: bool) -> list[Score]:
            logged: dict[str, float] = {}
            return self._read(await _awaited(self._call(problem, group, logged, other_form)), group, logged)

        try:
            return await call(False)
        except (TypeError, AttributeError):
            if self.is_for_trl:
                with suppress(TypeError, AttributeError):
                    return await call(True)
            raise

    def _call(self, problem: Problem, group: Sequence[Written], logged: dict[str, float], other_form: bool) -> Any:
        if self.is_for_trl:
            hooks = {"trainer_state": _NO_STATE, "log_metric": logged.__setitem__, "log_extra": lambda *_, **__: None}
            return self._apply((), self._for_trl(problem, group, other_form) | hooks)
        response, names = group[0].text, [name for name, p in self.parameters.items() if p.kind in _PLAIN]
        if "solution_str" in self.parameters or (names[1:2] == ["ground_truth"] and names[0] != "response"):
            return self._apply(() if "solution_str" in self.parameters else (response,), _for_verl(response, problem))
        given = (after_thinking(response), problem)
        takes_all = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in self.parameters.values())
        return self._apply(given if takes_all else given[: len(names)], problem.columns)

    def _for_trl(self, problem: Problem, group: Sequence[Written], other_form: bool) -> dict[str, list[Any]]:
        """TRL passes messages or plain text, as the row has it. A function that fails on the one gets the other."""
        prompt, columns = problem.columns.get("prompt"), problem.columns
        turns = [{"role": role, "content": text} for role, text in (*problem.earlier, ("user", problem.question))]
        chat = (isinstance(prompt, list) or bool(problem.earlier or group[0].episode)) != other_form
        made = turns if chat else problem.question
        asked = prompt if isinstance(prompt, type(made)) else made
        # A row in TRL's own form is passed as it is, unless the function asks for the answer by a name that it lacks.
        names = [name for name in ("answer", "solution", "ground_truth") if prompt is None or name in self.parameters]
        row = dict.fromkeys(names, problem.answer) | columns | {"prompts": asked}
        samples = [response for response in group for _ in range(response.copies)]
        given = {name: [value] * len(samples) for name, value in row.items() if name not in ("prompt", "completion")}
        messages = [s.episode.messages if s.episode else [{"role": "assistant", "content": s.text}] for s in samples]
        if views := [s.episode.view for s in samples if s.episode and s.episode.view]:
            given["environments"] = list(map(viewed, views))
        return given | {
            "completions": messages if chat else [s.text for s in samples],
            "completion_ids": [_NO_IDS if s.tokens is None else s.tokens for s in samples],
        }

    def _apply(self, first: tuple[Any, ...], offered: Mapping[str, Any]) -> Any:
        """Of what is offered, the function gets what it names, or everything if it takes `**kwargs`."""
        filled = list(self.parameters)[: len(first)]
        named = {name: value for name, value in offered.items() if name not in filled and self.takes(name)}
        named |= self.options
        try:
            inspect.signature(self.function).bind(*first, **named)
        except TypeError as error:
            raise PluginError(
                f"grading.function {self.address} cannot be called: {error}. "
                f"It can have {', '.join(offered) or 'no columns'}"
            ) from None
        return self.function(*first, **named)

    def _read(self, result: Any, group: Sequence[Written], logged: Mapping[str, Any]) -> list[Score]:
        if not self.is_for_trl:
            return [self._score(result, {})]
        rewards = result.tolist() if hasattr(result, "tolist") else result
        *firsts, total = accumulate((response.copies for response in group), initial=0)
        if not isinstance(rewards, list | tuple) or len(rewards) != total:
            raise PluginError(f"grading.function {self.address} must return a list, with one reward a completion")
        # TRL reads NaN, which differs from itself, as None.
        found = [rewards[first] for first in firsts]
        return [(None, {}) if each is None or each != each else self._score(each, logged) for each in found]

    def _score(self, result: Any, logged: Mapping[str, Any]) -> Score:
        named = result if isinstance(result, Mapping) else {"score": result}
        if (score := _number(named.get("score"))) is None:
            raise PluginError(
                f"grading.function {self.address} returned {result!r:.80}; it must return a bool, a finite number, "
                "or a dict with one of those as its `score`"
            )
        others = {str(name): _number(value) for name, value in {**logged, **named}.items() if name != "score"}
        return score, {name: float(value) for name, value in others.items() if value is not None}


def load_graders(addresses: Sequence[str], options: Mapping[str, Any]) -> dict[str, UsersGrader]:
    """Each gets the options that it takes. One that none takes is an error."""
    graders = {address: UsersGrader(address) for address in addresses}
    for grader in graders.values():
        own = {n: v for n, v in options.items() if grader.takes(n) or not any(g.takes(n) for g in graders.values())}
        grader.options = loading.checked_options(grader.function, own, "grading.options", 0, complete=False)
    return graders


def is_outage(error: Exception) -> bool:
    """Whether an HTTP client, of whichever library, has met a rate limit, a server's error or a lost connection."""
    holders = (error, getattr(error, "response", None))
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code"))
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    return any(map(is_busy, statuses)) or any(word in kinds for word in _OUTAGES)


def _number(value: Any) -> bool | float | None:
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # from NumPy or PyTorch
    if isinstance(value, bool):
        return value
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _for_verl(response: str, problem: Problem) -> dict[str, Any]:
    columns = problem.columns
    stated = columns["reward_model"] if isinstance(columns.get("reward_model"), dict) else columns
    return {
        "data_source": columns.get("data_source", problem.origin),
        "solution_str": response,
        "ground_truth": stated.get("ground_truth", problem.answer),
        "extra_info": columns.get("extra_info") or columns,
    }
