"""Calling a user's grader in the way that its signature asks for, and reading what it returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NoReturn

from mcts_core.errors import PluginError
from mcts_core.plugins import loading
from mcts_core.problems.types import Problem
from mcts_core.text.thinking import after_thinking

_PLAIN = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class _NoIds:
    """Stands for the ids of a response that came as text. Many functions name them, and few use them."""

    def _refuse(self, *_: object) -> NoReturn:
        raise PluginError("grading.function reads completion_ids, and this response has none; add such a column")

    __len__ = __iter__ = __getitem__ = _refuse


class UsersGrader:
    """Functions for TRL and verl see the whole response, as they do there. Others see what follows the thinking."""

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        self.address, found = address, loading.load(address, "grading.function")
        if not callable(found):
            raise PluginError(f"grading.function {address} is no function")
        self.function: Callable[..., Any] = found
        self.parameters = inspect.signature(found).parameters
        self.options = loading.checked_options(found, options, "grading.options", 0, complete=False)
        self._runner = asyncio.Runner()  # one loop, so that an async client can be kept between calls

    def __call__(self, response: str, problem: Problem, tokens: list[int] | None = None) -> bool | float | None:
        """A verdict, a reward, or None where a TRL function declines to give one."""
        names = [name for name, parameter in self.parameters.items() if parameter.kind in _PLAIN]
        if "completions" in self.parameters:
            return self._as_trl(
                response, problem, problem.columns.get("completion_ids", _NoIds()) if tokens is None else tokens
            )
        if "solution_str" in self.parameters or (names[1:2] == ["ground_truth"] and names[0] != "response"):
            first = () if "solution_str" in self.parameters else (response,)
            return self._read(self._call(first, _for_verl(response, problem)))
        given = (after_thinking(response), problem)
        takes_all = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in self.parameters.values())
        return self._read(self._call(given if takes_all else given[: len(names)], problem.columns))

    def _as_trl(self, response: str, problem: Problem, tokens: Any) -> bool | float | None:
        """TRL passes messages or plain text, as the row has it. A function that fails on the one gets the other."""
        prompt = problem.columns.get("prompt")
        turns = [{"role": role, "content": text} for role, text in (*problem.earlier, ("user", problem.question))]
        asked, is_chat = (prompt, True) if isinstance(prompt, list) else (turns, bool(problem.earlier))

        def call(chat: bool) -> Any:
            row: dict[str, Any] = {"answer": problem.answer, "solution": problem.answer, "ground_truth": problem.answer}
            row |= problem.columns | {"prompts": asked if chat else problem.question, "completion_ids": tokens}
            row |= {"completions": [{"role": "assistant", "content": response}] if chat else response}
            return self._call((), {name: [value] for name, value in row.items() if name != "prompt"})

        try:
            rewards = call(is_chat)
        except (TypeError, AttributeError) as error:
            try:
                rewards = call(not is_chat)
            except (TypeError, AttributeError):
                raise error from None
        rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
        if not isinstance(rewards, list | tuple) or len(rewards) != 1:
            raise PluginError(f"grading.function {self.address} must return a list, with one reward a completion")
        return None if rewards[0] is None else self._read(rewards[0])

    def _call(self, first: tuple[Any, ...], offered: Mapping[str, Any]) -> Any:
        """Of what is offered, the function gets what it names, or everything if it takes `**kwargs`."""
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        filled = list(self.parameters)[: len(first)]
        named = {k: v for k, v in offered.items() if k not in filled and (takes_all or k in self.parameters)}
        try:
            bound = inspect.signature(self.function).bind(*first, **named | self.options)
        except TypeError as error:
            raise PluginError(
                f"grading.function {self.address} cannot be called: {error}. "
                f"It can have {', '.join(offered) or 'no columns'}"
            ) from None
        result = self.function(*bound.args, **bound.kwargs)
        return self._runner.run(_awaited(result)) if inspect.isawaitable(result) else result

    def _read(self, result: Any) -> bool | float:
        score: Any = result.get("score") if isinstance(result, Mapping) else result
        score = score.item() if getattr(score, "ndim", None) == 0 else score  # from NumPy or PyTorch
        if isinstance(score, bool):
            return score
        if isinstance(score, Real) and math.isfinite(score):
            return float(score)
        raise PluginError(
            f"grading.function {self.address} returned {result!r:.80}; it must return a bool, a finite number, "
            "or a dict with one of those as its `score`"
        )


async def _awaited(result: Any) -> Any:
    return await result


def _for_verl(response: str, problem: Problem) -> dict[str, Any]:
    columns = problem.columns
    stated = columns["reward_model"] if isinstance(columns.get("reward_model"), dict) else columns
    return {
        "data_source": columns.get("data_source", problem.origin),
        "solution_str": response,
        "ground_truth": stated.get("ground_truth", problem.answer),
        "extra_info": columns.get("extra_info") or columns,
    }
