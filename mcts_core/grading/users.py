"""Calling a user's reward function with what TRL, verl or our own form gives it, and reading what it returns."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NoReturn

from mcts_core.config.data import GradingConfig
from mcts_core.environment import Ended, Message
from mcts_core.errors import PluginError
from mcts_core.grading.binding import Signature
from mcts_core.grading.verdict import MOST_REWARD, Score, Written, as_reward
from mcts_core.plugins import loading
from mcts_core.plugins.views import unpacked, viewed
from mcts_core.problems.types import Problem
from mcts_core.text.thinking import after_thinking

_ANSWERS = ("answer", "solution", "ground_truth")  # the names by which a function may ask for the problem's answer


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
    """One of `grading.function`, ready to be called."""

    def __init__(
        self, address: str, function: Callable[..., Any], options: Mapping[str, Any], form: str | None
    ) -> None:
        """`form` is `grading.completions`."""
        self.address, self._form, signature = address, form, Signature.of(function, address)
        is_factory = signature.is_factory(options)
        self.options = loading.checked_options(function, options, "grading.options", 0, complete=is_factory)
        if is_factory:
            function, self.options = function(**self.options), {}
            if not callable(function):
                raise PluginError(f"grading.function {address} takes no response, and makes no function that does")
        self.function, self.signature = function, Signature.of(function, address)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._runner = asyncio.Runner()

    def check(self, problem: Problem, has_environments: bool) -> None:
        """Raise `PluginError` if the function has a parameter that this problem cannot fill."""
        offered = self._offered(problem, [Written("")], {})
        self.signature.bound(offered | ({"environments": []} if has_environments else {}))

    def scores(self, problem: Problem, group: Sequence[Written]) -> list[Score]:
        """Only a function for TRL gets more than one response at once."""
        logged: dict[str, float] = {}
        result = self._call(problem, group, logged)
        return self._read(self._runner.run(_awaited(result)) if inspect.isawaitable(result) else result, group, logged)

    async def awaited_scores(self, problem: Problem, group: Sequence[Written]) -> list[Score]:
        logged: dict[str, float] = {}
        return self._read(await _awaited(self._call(problem, group, logged)), group, logged)

    def _call(self, problem: Problem, group: Sequence[Written], logged: dict[str, float]) -> Any:
        positional, named = self.signature.bound(self._offered(problem, group, logged))
        try:
            return self.function(*positional, **named)
        except (TypeError, AttributeError) as error:
            if self.signature.is_for_trl and not self._form:
                given, other = ("messages", "text") if self._is_chat(problem, group) else ("text", "messages")
                error.add_note(f"It got completions as {given}. If it takes {other}, set grading.completions={other}")
            raise

    def _offered(self, problem: Problem, group: Sequence[Written], logged: dict[str, float]) -> dict[str, Any]:
        signature = self.signature
        row = {
            name: problem.answer for name in _ANSWERS if name in signature.named and problem.answer
        } | problem.columns
        if signature.is_for_trl:
            hooks = {"trainer_state": _NO_STATE, "log_metric": logged.__setitem__, "log_extra": lambda *_, **__: None}
            return self._for_trl(problem, row, group) | hooks | self.options
        [response] = group
        if signature.is_for_verl:
            text = response.episode.transcript if response.episode else response.text
            return signature.for_one(text, problem, _for_verl(problem, row)) | self.options
        return signature.for_one(after_thinking(response.text) or "", problem, row) | self.options

    def _is_chat(self, problem: Problem, group: Sequence[Written]) -> bool:
        """As in TRL, completions are messages where the prompt is."""
        if self._form:
            return self._form == "messages"
        asked = (problem.columns.get(name) for name in ("prompt", "messages"))
        return any(isinstance(each, list) for each in asked) or bool(problem.earlier or group[0].episode)

    def _for_trl(self, problem: Problem, row: Mapping[str, Any], group: Sequence[Written]) -> dict[str, list[Any]]:
        samples, is_chat = (
            [response for response in group for _ in range(response.copies)],
            self._is_chat(problem, group),
        )
        given = {name: [value] * len(samples) for name, value in row.items() if name not in ("prompt", "completion")}
        if views := [sample.episode.view for sample in samples if sample.episode and sample.episode.view]:
            given["environments"] = list(map(viewed, views))
        return given | {
            "prompts": [_prompt(problem, sample.episode, is_chat) for sample in samples],
            "completions": [_messages(sample) if is_chat else sample.text for sample in samples],
            "completion_ids": [_NO_IDS if sample.tokens is None else sample.tokens for sample in samples],
        }

    def _read(self, result: Any, group: Sequence[Written], logged: Mapping[str, Any]) -> list[Score]:
        if not self.signature.is_for_trl:
            return [self._score(result, {})]
        rewards = result.tolist() if hasattr(result, "tolist") else result
        *firsts, total = accumulate((response.copies for response in group), initial=0)
        if not isinstance(rewards, list | tuple) or len(rewards) != total:
            raise PluginError(f"grading.function {self.address} must return a list, with one reward a completion")
        return [self._in_a_list(rewards[first], logged) for first in firsts]

    def _in_a_list(self, reward: Any, logged: Mapping[str, Any]) -> Score:
        if reward is None:
            return Score()
        # TRL reads NaN as None, but it is more often a slip, and a penalty would vanish with it.
        return Score(failure="a reward of NaN") if reward != reward else self._score(reward, logged)

    def _score(self, result: Any, logged: Mapping[str, Any]) -> Score:
        named = result if isinstance(result, Mapping) else {"score": result}
        if (score := as_reward(named.get("score"))) is None:
            raise PluginError(
                f"grading.function {self.address} returned {result!r:.80}; it must return a bool, a finite number up "
                f"to {MOST_REWARD:g} in size, or a dict with one of those as its `score`"
            )
        others = {str(name): as_reward(value) for name, value in {**logged, **named}.items() if name != "score"}
        return Score(score, {name: float(value) for name, value in others.items() if value is not None})


def load_graders(addresses: Sequence[str], config: GradingConfig) -> dict[str, UsersGrader]:
    """Each gets the options that it takes. One that none takes is an error."""
    functions = {address: loading.load(address, "grading.function") for address in addresses}
    for address in (address for address, found in functions.items() if not callable(found)):
        raise PluginError(f"grading.function {address} is no function")
    signatures = {address: Signature.of(function, address) for address, function in functions.items()}
    unwanted = {name for name in config.options if not any(each.takes(name) for each in signatures.values())}

    def options_of(address: str) -> dict[str, Any]:
        return {
            name: value for name, value in config.options.items() if signatures[address].takes(name) or name in unwanted
        }

    return {
        address: UsersGrader(address, found, options_of(address), config.completions)
        for address, found in functions.items()
    }


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _prompt(problem: Problem, episode: Ended | None, is_chat: bool) -> str | list[Message]:
    """The row's own, where it has that form, with what the environment has added to it."""
    own, opening = problem.columns.get("prompt"), episode.opening if episode else ""
    if not is_chat:
        return (own if isinstance(own, str) else problem.question) + opening
    turns = [{"role": role, "content": text} for role, text in (*problem.earlier, ("user", problem.question))]
    *earlier, last = own if isinstance(own, list) else turns
    added: Any = [{"type": "text", "text": opening}] if isinstance(last.get("content"), list) else opening
    return [*earlier, last | {"content": last["content"] + added} if opening else last]


def _messages(response: Written) -> list[Message]:
    """A tool's result is what the tool returned, even where the model was shown that as text, or only its beginning."""
    if not response.episode:
        return [{"role": "assistant", "content": response.text}]
    results = iter(response.episode.results)
    return [
        message | {"content": unpacked(packed)}
        if message["role"] == "tool" and (packed := next(results, None))
        else message
        for message in response.episode.messages
    ]


def _for_verl(problem: Problem, row: Mapping[str, Any]) -> dict[str, Any]:
    """A row that is not in verl's form has its source's name as `data_source`, and itself as `extra_info`."""
    rules = row.get("reward_model")
    truth = {"ground_truth": rules["ground_truth"]} if isinstance(rules, dict) and "ground_truth" in rules else {}
    return {"data_source": problem.origin, "extra_info": problem.columns, **row, **truth}
