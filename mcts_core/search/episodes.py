"""One problem's episodes: running the model's calls, and bringing an environment to the state of any turn."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from mcts_core.config.environment import PYTHON
from mcts_core.engine import Tokens, together
from mcts_core.environment import Call, Ended, Environment, Episode, Message, Toolset
from mcts_core.errors import UserError
from mcts_core.grading.verdict import Written
from mcts_core.problems.types import Problem
from mcts_core.search.exchanges import Exchange
from mcts_core.search.tree import Node
from mcts_core.seeds import derive_seed
from mcts_core.text import tools
from mcts_core.text.arguments import fault_in
from mcts_core.text.prompts import Prompter
from mcts_core.text.turns import Turns

MOST_CALLS = 16  # in one turn
Write = Callable[[Tokens], Awaitable[Node]]  # samples the turn that follows a response
# The failures of a user's tool that need be no doing of the model's. They end the episode, which gets no score.
LOSSES = {
    "timeout": "a tool took too long",
    "crash": "a tool's process died",
    "outage": "a tool's service was down",
    "withheld": "a tool's result held a secret",
}
DIVERGED = "the environment did not repeat itself"


class _DivergedError(Exception):
    """The environment did not come back to a state that it once had."""


@dataclass
class _Rollout:
    """A rollout's episode, from when it first needs one. `at` is the exchange whose state it has."""

    episode: Episode | None = None
    at: Exchange | None = None

    def leave(self) -> None:
        if self.episode:
            self.episode.close()
        self.episode = self.at = None


class Episodes:
    """Runs the tool calls of one problem's rollouts. Each rollout has an episode to itself, and makes its own calls.

    The problem's row goes to the environment alone.
    """

    def __init__(
        self, environment: Environment, prompter: Prompter, problem: Problem, toolset: Toolset, seed: int
    ) -> None:
        self.environment, self.prompter, self.toolset, self.config = environment, prompter, toolset, environment.config
        self.counts = Counter[str]()
        self._problem = problem
        self._row: Mapping[str, Any] = problem.columns
        self._seed, self._turns, self._root, self._spare = seed, Turns(prompter), Exchange(), _Rollout()
        self._ends: dict[tuple[int, ...], Ended | None] = {}
        self._opened: list[Episode] = []
        self._opening = ""
        self._offered = offered(problem, toolset)
        self.question = replace(problem.without_labels(), tools=json.dumps(self._offered, ensure_ascii=False))
        if toolset.graded_by_us and not problem.instruction:  # a row that is read for an environment gets none
            self.question = replace(self.question, instruction=None)

    @classmethod
    @asynccontextmanager
    async def of(
        cls, environment: Environment | None, prompter: Prompter, problem: Problem, seed: int, tried: bool = True
    ) -> AsyncIterator["Episodes | None"]:
        """A context with a problem's episodes, or with None if there is no environment. Leaving it erases them.

        The `question` of the episodes has the tools, and whatever `reset` adds. Whoever needs only that can pass
        `tried=False`, and so skip the environment's trial.
        """
        if environment is None:
            yield None
            return
        episodes = cls(environment, prompter, problem, await environment.toolset(problem.columns, tried), seed)
        try:
            yield await episodes._begin()
        finally:
            await together(episode.erase() for episode in episodes._opened)

    async def apart(self, number: int) -> "Episodes":
        """Episodes with a start and a question of their own, for one rollout in an environment that does not repeat."""
        if not number:
            return self
        other = Episodes(self.environment, self.prompter, self._problem, self.toolset, derive_seed(self._seed, number))
        other.counts, other._opened = self.counts, self._opened
        return await other._begin()

    def give_way(self) -> None:
        """Close the episode that waits for the first rollout, where none will come."""
        self._spare.leave()

    async def _open(self) -> Episode:
        self._opened.append(episode := await self.environment.open())
        return episode

    async def _begin(self) -> "Episodes":
        if not self.config.factory:
            return self
        self._spare.episode = episode = await self._open()  # the first rollout takes it over
        self._opening, self._spare.at = await episode.reset(self._row, self._seed), self._root
        if self.toolset.branching == "copy":
            self._root.copy = await episode.copy()
        self.question = replace(self.question, text=self.question.text + self._turns.as_text(self._opening))
        return self

    def observed(self, response: Tokens) -> list[int]:
        """The places in a response of what tools answered."""
        places, start = list[int](), 0
        for exchange in self._root.last_in(response)[0].path():
            places += range(start + exchange.written, start + len(exchange.tokens))
            start += len(exchange.tokens)
        return places

    def can_branch_after(self, response: Tokens) -> bool:
        return self.toolset.branching != "never" or not self._root.next_in(response)

    def is_waiting(self, response: Tokens) -> bool:
        """Whether the response ends with a turn whose calls have no results yet."""
        return self._calls_tools(self._root.last_in(response)[1])

    def _calls_tools(self, turn: Tokens) -> bool:
        return self.prompter.is_finished(turn) and bool(self._turns.read(turn, self._offered)[1])

    def settle_ending(self, before: Tokens, node: Node, room: int) -> Node:
        """The node with its ending corrected: a turn that calls tools ends an episode only at a limit."""
        return self._settled(node, *self._root.last_in(before + node.tokens), room - len(before) - len(node.tokens))

    def _settled(self, node: Node, last: Exchange, turn: Tokens, room_left: int) -> Node:
        if node.ending == "eos" and self._calls_tools(turn):
            node.ending = "length" if room_left <= 0 else None
            if last.turns + 1 >= self.config.max_turns:
                node.ending = "turns"
        return node

    async def answer(self, response: Tokens, room: int) -> Node:
        """The results of the calls that a response ends with."""
        async with self._rollout_at(response) as rollout:
            return (await self._answer(rollout, *self._root.last_in(response), room - len(response)))[0]

    async def carry_on(self, response: Tokens, write: Write, room: int, scored: bool) -> list[Node]:
        """The turns and results from `response` to the episode's end. `write` samples each turn.

        The environment is asked for its reward at once if the episode is to be `scored`, or if its state could not
        be reached again later. Only `written` shows that reward.
        """
        nodes, (last, turn), response = list[Node](), self._root.last_in(response), list(response)
        async with self._rollout_at(response) as rollout:
            while not (nodes and nodes[-1].ending):
                if self._calls_tools(turn):
                    (node, last), turn = await self._answer(rollout, last, turn, room - len(response)), []
                else:
                    node = await write(response)
                    turn = turn + node.tokens
                    self._settled(node, last, turn, room - len(response) - len(node.tokens))
                nodes.append(node)
                response += node.tokens
            if (scored or self.toolset.branching == "never") and self._is_scored(nodes[-1]):
                await self._end(rollout, response)
        return nodes

    def _is_scored(self, node: Node) -> bool:
        return node.ending in ("eos", "stop") or (node.is_cut_off and self.toolset.scores_cut_off)

    async def written(self, response: Tokens, node: Node) -> Written:
        """A finished episode for the grader. Its text is its last turn, so that no result passes for an answer."""
        last, turn = self._root.last_in(response)
        text = self.prompter.text(turn)
        if node.ending in ("lost", "diverged"):
            return Written(text, lost_to=DIVERGED if node.ending == "diverged" else LOSSES[str(node.calls[-1].failure)])
        if not self._is_scored(node):
            return Written(text, True, response, node.count)
        if tuple(response) not in self._ends:
            async with self._rollout_at(response) as rollout:
                await self._end(rollout, response)
        ended, ids = self._ends[tuple(response)], self._without_cut_results(response, last)
        return Written(text, node.is_cut_off, ids, node.count, ended, "" if ended else DIVERGED)

    @asynccontextmanager
    async def _rollout_at(self, response: Tokens) -> AsyncIterator[_Rollout]:
        if not self.can_branch_after(response):
            raise UserError("the environment forbids branching, and this search needs it; use `repair` or `sample`")
        rollout = _Rollout()
        try:
            yield rollout
        finally:
            rollout.leave()

    async def _reach(self, rollout: _Rollout, goal: Exchange) -> Episode:
        """An episode in the state that follows the exchange `goal`.

        It starts from the last copy on the way there, or from `reset`, and makes the calls after that again.
        """
        if not rollout.episode and self._spare.episode:
            rollout.episode, rollout.at, self._spare = self._spare.episode, self._spare.at, _Rollout()
        rollout.episode = episode = rollout.episode or await self._open()
        if rollout.at is goal:
            return episode
        path = goal.path()
        start = max((place for place, exchange in enumerate(path) if exchange.copy), default=0)
        if rollout.at is not path[start]:
            if copy := path[start].copy:
                await episode.restore(copy)
            elif await episode.reset(self._row, self._seed) != self._opening:
                raise _DivergedError
        for exchange in path[start + 1 :]:
            for place, call in enumerate(exchange.calls, exchange.earlier_calls):
                if not self._changed_the_state(call):
                    continue
                if self.toolset.branching == "never":
                    raise _DivergedError
                self.counts["replayed"] += 1
                if await episode.call(call.name, call.arguments, place) != call:
                    raise _DivergedError
        rollout.at = goal
        return episode

    def _is_built_in(self, call: Call) -> bool:
        """Whether the call is to our `python` tool, which runs in a process of its own and leaves nothing behind."""
        return call.name == PYTHON and PYTHON in self.config.tools

    def _changed_the_state(self, call: Call) -> bool:
        """Whether a call may have changed the environment, and so must be replayed.

        Even a plain function can keep state, unless `branching=copy` says that all of it is in the class.
        """
        has_state = self.config.factory or self.toolset.branching != "copy"
        return bool(has_state) and call.failure in (None, "exception", "oversized") and not self._is_built_in(call)

    async def _answer(self, rollout: _Rollout, last: Exchange, turn: Tokens, room: int) -> tuple[Node, Exchange]:
        """The results of a turn's calls, in at most `room` tokens, and the exchange that the two make."""
        message, asked = self._turns.message(turn, self._offered)
        exchange = Exchange(last, len(turn), message)
        rollout.at = exchange if rollout.at is last else rollout.at
        try:
            for call in asked[: MOST_CALLS + 1]:
                exchange.calls.append(made := await self._call(rollout, exchange, call))
                self.counts.update(filter(None, ["calls", made.failure]))
                if made.failure in LOSSES and not self._is_built_in(made):
                    return replace(self._node(exchange.calls, room)[0], ending="lost"), last
        except _DivergedError:
            self.counts["diverged"] += 1
            lost = Call(asked[0].name, asked[0].arguments, tools.error("The environment has changed."))
            return replace(self._node([lost], room)[0], ending="diverged"), last
        node, exchange.is_cut = self._node(exchange.calls, room)
        exchange.tokens = turn + node.tokens
        if rollout.episode and rollout.at is exchange and self.toolset.branching == "copy" and self.config.factory:
            exchange.copy = await rollout.episode.copy()
        known = next((each for each in last.following if each.tokens == exchange.tokens), exchange)
        if known is exchange:
            last.following.append(exchange)
        rollout.at = known if rollout.at is exchange else rollout.at
        return node, known

    async def _call(self, rollout: _Rollout, so_far: Exchange, call: Call) -> Call:
        """The call with its result: an error for the model if it is faulty, and else what the tool returns."""
        if len(so_far.calls) == MOST_CALLS:
            return replace(call, result=tools.error(f"A turn may make {MOST_CALLS} calls."), failure="malformed")
        if call.failure:
            return call
        if not any(call.name == schema["function"]["name"] for schema in self._offered):
            return replace(call, result=tools.error(f"Tool {call.name:.80} not found."), failure="unknown_tool")
        if fault := fault_in(call, self.toolset.schemas):
            return replace(call, result=tools.error(fault), failure="bad_arguments")
        place = so_far.earlier_calls + len(so_far.calls)
        made = await (await self._reach(rollout, so_far)).call(call.name, call.arguments, place)
        if made.failure == "crash" and self.toolset.branching != "never":  # the kernel may have taken its memory
            rollout.leave()
            self.counts["retried"] += 1
            made = await (await self._reach(rollout, so_far)).call(call.name, call.arguments, place)
        return made

    def _node(self, calls: list[Call], room: int) -> tuple[Node, bool]:
        """The node that holds the calls' results, in at most `room` tokens, and whether they had to be cut for that."""
        whole = self._turns.results(calls)
        tokens = whole[:room]
        node = Node(tokens, [0.0] * len(tokens), self.prompter.decode(tokens), observed=True, calls=calls)
        node.ending = "length" if len(tokens) == room else None
        return node, len(whole) > room

    @staticmethod
    def _without_cut_results(response: Tokens, last: Exchange) -> Tokens:
        """The response without last results that did not fit. As in TRL, a reward is not shown those."""
        return response[: len(response) - len(last.tokens) + last.written] if last.is_cut else response

    async def _end(self, rollout: _Rollout, response: Tokens) -> None:
        """Ask the environment for the reward of a finished response, and keep that with its messages for `written`."""
        last, turn = self._root.last_in(response)
        messages, results = list[Message](), list[str | None]()
        for exchange in last.path()[1:]:
            shown = [] if exchange.is_cut else exchange.calls
            messages += [exchange.message, *tools.answering(shown)]
            results += [call.returned for call in shown]
        if turn:
            message, calls = self._turns.message(turn, self._offered)
            is_whole = not any(call.failure for call in calls)
            messages.append(message if is_whole else tools.calling([], self.prompter.decode(turn)))
        transcript = self.prompter.text(self._without_cut_results(response, last))
        ended = Ended(messages, self.toolset.reward_name, opening=self._opening, transcript=transcript, results=results)
        try:
            if self.config.factory:
                reward, view = await (await self._reach(rollout, last)).end()
                ended = replace(ended, reward=reward, view=view)
            self._ends[tuple(response)] = ended
        except _DivergedError:
            self.counts["diverged"] += 1
            self._ends.setdefault(tuple(response), None)


def offered(problem: Problem, toolset: Toolset) -> list[Message]:
    """The schemas of the tools that this problem is offered. Raises `UserError` if its row lists an unknown one."""
    schemas = tools.offered_of(problem.tools, toolset.schemas)
    if missing := {s["function"]["name"] for s in schemas} - {s["function"]["name"] for s in toolset.schemas}:
        raise UserError(f"the row `{problem.question:.60}` lists the tool {min(missing)}; add it to environment.tools")
    return schemas
