"""One problem's episodes: running the model's calls, and bringing an environment to the state of any turn."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from mcts_core.config.environment import PYTHON
from mcts_core.engine import Tokens
from mcts_core.environment import Call, Ended, Environment, Episode, Kit, Message
from mcts_core.errors import UserError
from mcts_core.grading.verdict import Written
from mcts_core.problems.types import Problem
from mcts_core.search.tree import Node
from mcts_core.text import tools
from mcts_core.text.prompts import Prompter
from mcts_core.text.turns import Turns

MOST_CALLS = 16  # in one turn
Write = Callable[[Tokens], Awaitable[Node]]  # samples the turn that follows a response


class _DivergedError(Exception):
    """The environment did not come back to a state that it once had."""


@dataclass
class _Exchange:
    """A turn that called tools, with their results. Exchanges form a tree of their own, by their tokens."""

    written: int = 0
    """How many of its tokens are the model's."""
    tokens: Tokens = field(default_factory=list)
    said: str = ""
    calls: list[Call] = field(default_factory=list)
    copy: str | None = None
    """The environment after it."""
    following: list["_Exchange"] = field(default_factory=list)


@dataclass
class _Seat:
    """A rollout's episode, from when it first needs one. `at` is the exchange whose state it has."""

    episode: Episode | None = None
    at: _Exchange | None = None

    def leave(self) -> None:
        if self.episode:
            self.episode.close()
        self.episode = self.at = None


def _calls_on(path: Sequence[_Exchange]) -> list[Call]:
    return [call for exchange in path for call in exchange.calls]


class Episodes:
    """Every rollout has an episode to itself, and makes its own calls. It is handed the row, and shows it to no one."""

    def __init__(self, environment: Environment, prompter: Prompter, problem: Problem, kit: Kit, seed: int) -> None:
        self.environment, self.prompter, self.kit, self.config = environment, prompter, kit, environment.config
        self.counts = Counter[str]()
        self._row: Mapping[str, Any] = problem.columns
        self._seed, self._turns, self._root, self._spare = seed, Turns(prompter), _Exchange(), _Seat()
        self._ends: dict[tuple[int, ...], Ended | None] = {}
        self._opening = ""
        self._offered = offered(problem, kit)
        self.question = replace(problem.without_labels(), tools=json.dumps(self._offered, ensure_ascii=False))
        if kit.graded_by_us and not problem.instruction:  # a row that is read for an environment gets none
            self.question = replace(self.question, instruction=None)

    @classmethod
    @asynccontextmanager
    async def of(
        cls, environment: Environment | None, prompter: Prompter, problem: Problem, seed: int
    ) -> AsyncIterator["Episodes | None"]:
        """Its `question` then has the tools, and whatever the environment adds."""
        if environment is None:
            yield None
            return
        episodes = cls(environment, prompter, problem, await environment.kit(problem.columns), seed)
        try:
            await episodes._begin()
            yield episodes
        finally:
            episodes._spare.leave()

    async def _begin(self) -> None:
        if not self.config.factory:
            return
        self._spare.episode = episode = await self.environment.open()  # the first rollout takes it over
        self._opening, self._spare.at = await episode.reset(self._row, self._seed), self._root
        if self.kit.branching == "copy":
            self._root.copy = await episode.copy()
        self.question = replace(self.question, text=self.question.text + self._turns.as_text(self._opening))

    def _history(self, response: Tokens) -> tuple[list[_Exchange], Tokens]:
        """The exchanges that a response begins with, after the root, and its tokens since the last of them."""
        path = [self._root]
        while known := next((e for e in path[-1].following if response[: len(e.tokens)] == e.tokens), None):
            path.append(known)
            response = response[len(known.tokens) :]
        return path, response

    def observed(self, response: Tokens) -> list[int]:
        """The places in a response of what tools answered."""
        places, start = list[int](), 0
        for exchange in self._history(response)[0]:
            places += range(start + exchange.written, start + len(exchange.tokens))
            start += len(exchange.tokens)
        return places

    def can_branch_after(self, response: Tokens) -> bool:
        return self.kit.branching != "never" or len(self._history(response)[0]) == 1

    def is_waiting(self, response: Tokens) -> bool:
        """Whether it ends with a turn that calls tools."""
        turn = self._history(response)[1]
        return self.prompter.is_finished(turn) and bool(self._turns.read(turn, self._offered)[1])

    def settle_ending(self, before: Tokens, node: Node, room: int) -> Node:
        """A turn that calls tools ends no episode, unless there is no room or no turn left for what follows."""
        response = before + node.tokens
        if node.ending == "eos" and self.is_waiting(response):
            is_last = len(response) >= room or len(self._history(response)[0]) >= self.config.max_turns
            node.ending = "length" if is_last else None
        return node

    async def answer(self, response: Tokens, room: int) -> Node:
        """The results of the calls that a response ends with."""
        async with self._seated(response) as seat:
            return await self._answer(seat, response, room)

    async def carry_on(self, response: Tokens, write: Write, room: int, scored: bool) -> list[Node]:
        """The turns and results from there to the episode's end. With `scored`, it is asked for its reward at once.

        So is one that could not be reached again. Only `written` shows that reward.
        """
        nodes: list[Node] = []
        async with self._seated(response) as seat:
            while not (nodes and nodes[-1].ending):
                if self.is_waiting(response):
                    nodes.append(await self._answer(seat, response, room))
                else:
                    nodes.append(self.settle_ending(response, await write(response), room))
                response = response + nodes[-1].tokens
            if (scored or self.kit.branching == "never") and nodes[-1].ending in ("eos", "stop"):
                await self._end(seat, response)
        return nodes

    async def written(self, response: Tokens, node: Node) -> Written:
        """A finished episode for the grader. Its text is its last turn, so that no result passes for an answer."""
        turn, cut_off = self._history(response)[1], node.ending == "length"
        if tuple(response) not in self._ends and node.ending in ("eos", "stop"):
            async with self._seated(response) as seat:
                await self._end(seat, response)
        ended = self._ends.get(tuple(response))
        return Written(self.prompter.text(turn), cut_off, response, node.count, ended, not (ended or cut_off))

    @asynccontextmanager
    async def _seated(self, response: Tokens) -> AsyncIterator[_Seat]:
        if not self.can_branch_after(response):
            raise UserError("the environment forbids branching, and this search needs it; use `repair` or `sample`")
        seat = _Seat()
        try:
            yield seat
        finally:
            seat.leave()

    async def _reach(self, seat: _Seat, path: list[_Exchange]) -> Episode:
        """From the last copy on the path, or from the start, with the calls after that made again."""
        if not seat.episode and self._spare.episode:
            seat.episode, seat.at, self._spare = self._spare.episode, self._spare.at, _Seat()
        seat.episode = episode = seat.episode or await self.environment.open()
        if seat.at is path[-1]:
            return episode
        start = max((place for place, exchange in enumerate(path) if exchange.copy), default=0)
        if copy := path[start].copy:
            await episode.restore(copy)
        elif seat.at is not self._root and await episode.reset(self._row, self._seed) != self._opening:
            raise _DivergedError
        for place, call in enumerate(_calls_on(path[start + 1 :]), len(_calls_on(path[: start + 1]))):
            if not self._changed_the_state(call):
                continue
            if self.kit.branching == "never":
                raise _DivergedError
            self.counts["replayed"] += 1
            if await episode.call(call.name, call.arguments, place) != call:
                raise _DivergedError
        seat.at = path[-1]
        return episode

    def _is_built_in(self, call: Call) -> bool:
        """That tool runs in a process of its own, and leaves nothing behind."""
        return call.name == PYTHON and PYTHON in self.config.tools

    def _cost_its_process(self, call: Call) -> bool:
        """What follows such a call has the state from before it."""
        return call.failure in ("timeout", "crash") and not self._is_built_in(call)

    def _changed_the_state(self, call: Call) -> bool:
        """Or may have: even a plain function can keep some, unless `copy` says that all of it is in the class."""
        has_state = self.config.factory or self.kit.branching != "copy"
        return bool(has_state) and call.failure in (None, "exception", "oversized") and not self._is_built_in(call)

    def _is_lost(self, calls: Sequence[Call]) -> bool:
        """Whether the last of an episode's calls has cost a state that may not be made again."""
        never = self.kit.branching == "never"
        return never and self._cost_its_process(calls[-1]) and any(map(self._changed_the_state, calls))

    async def _answer(self, seat: _Seat, response: Tokens, room: int) -> Node:
        path, turn = self._history(response)
        said, asked = self._turns.read(turn, self._offered)
        exchange, is_lost = _Exchange(len(turn), said=said), False
        try:
            for place, call in enumerate(asked[: MOST_CALLS + 1]):
                exchange.calls.append(await self._call(seat, path, exchange, call, place))
                if is_lost := self._is_lost(_calls_on([*path, exchange])):
                    break
        except _DivergedError:
            self.counts["diverged"] += 1
            lost = Call(asked[0].name, asked[0].arguments, tools.error("The environment has changed."))
            return replace(self._node([lost], room - len(response)), ending="diverged")
        self.counts.update(["calls"] * len(exchange.calls) + [call.failure for call in exchange.calls if call.failure])
        node = self._node(exchange.calls, room - len(response))
        node.ending = "length" if is_lost else node.ending
        exchange.tokens, is_here = turn + node.tokens, seat.at is exchange or seat.at is path[-1]
        if seat.episode and is_here and self.kit.branching == "copy" and self.config.factory:
            exchange.copy = await seat.episode.copy()
        known = next((each for each in path[-1].following if each.tokens == exchange.tokens), exchange)
        if known is exchange:
            path[-1].following.append(exchange)
        if is_here:
            seat.at = known
        return node

    async def _call(self, seat: _Seat, path: list[_Exchange], so_far: _Exchange, call: Call, place: int) -> Call:
        if place == MOST_CALLS:
            return replace(call, result=tools.error(f"A turn may make {MOST_CALLS} calls."), failure="malformed")
        if call.failure:
            return call
        if not any(call.name == schema["function"]["name"] for schema in self._offered):
            return replace(call, result=tools.error(f"Tool {call.name:.80} not found."), failure="unknown_tool")
        episode = await self._reach(seat, path if seat.at is path[-1] else [*path, so_far])
        seat.at, made = so_far, await episode.call(call.name, call.arguments, len(_calls_on(path)) + place)
        if self._cost_its_process(made):
            seat.leave()
        return made

    def _node(self, calls: list[Call], room: int) -> Node:
        tokens = self._turns.results(calls)[:room]
        node = Node(tokens, [0.0] * len(tokens), self.prompter.decode(tokens), observed=True, calls=calls)
        node.ending = "length" if len(tokens) == room else None
        return node

    async def _end(self, seat: _Seat, response: Tokens) -> None:
        path, turn = self._history(response)
        messages = [m for e in path[1:] for m in (tools.calling(e.calls, e.said), *tools.answering(e.calls))]
        ended = Ended([*messages, tools.calling([], self.prompter.text(turn))], self.kit.reward_name)
        try:
            if self.config.factory:
                reward, view = await (await self._reach(seat, path)).end()
                ended = replace(ended, reward=reward, view=view)
            self._ends[tuple(response)] = ended
        except _DivergedError:
            self.counts["diverged"] += 1
            self._ends.setdefault(tuple(response), None)


def offered(problem: Problem, kit: Kit) -> list[Message]:
    schemas = tools.offered_of(problem.without_labels().schemas, kit.schemas)
    if missing := {s["function"]["name"] for s in schemas} - {s["function"]["name"] for s in kit.schemas}:
        raise UserError(f"the row `{problem.question:.60}` lists the tool {min(missing)}; add it to environment.tools")
    return schemas
