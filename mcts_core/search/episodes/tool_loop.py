"""Our own tool loop: running the model's calls, and bringing an environment to the state of any turn."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from mcts_core.config.environment import PYTHON
from mcts_core.engine import Tokens
from mcts_core.environment import Call, Ended, Episode, Message, Toolset
from mcts_core.errors import UserError
from mcts_core.grading.verdict import Written
from mcts_core.problems.types import Problem
from mcts_core.search.episodes.base import Rollout, Steps, exchanges_in, open_turn
from mcts_core.search.episodes.programs import DIVERGED, ProgramEpisodes
from mcts_core.search.tree import Ending, Node, tokens_of
from mcts_core.text import tools
from mcts_core.text.arguments import fault_in
from mcts_core.text.turns import Turns

MOST_CALLS = 16  # in one turn
# The failures of a user's tool that need be no doing of the model's. They end the episode, which gets no score.
LOSSES = {
    "timeout": "a tool took too long",
    "crash": "a tool's process died",
    "outage": "a tool's service was down",
    "withheld": "a tool's result held a secret",
}


class _DivergedError(Exception):
    """The environment did not come back to a state that it once had."""


@dataclass
class _Exchange:
    """The `state` of a node that holds results."""

    message: Message
    """The turn that made the calls."""
    is_cut: bool = False
    """Whether the results did not fit into the response."""
    copy: str | None = None
    """What restores the environment to its state after these calls, if a copy was made."""


class ToolEpisodes(ProgramEpisodes):
    """Runs the tool calls of one problem's rollouts. An episode ends with the first turn that calls nothing."""

    async def begin(self) -> Self:
        """Complete the question with the tools, and with whatever `reset` adds."""
        self._turns = Turns(self.prompter)
        self._offered = offered(self.problem, self.toolset)
        self._ends: dict[tuple[int, ...], Ended | None] = {}
        self._opening = ""
        self._first_copy: str | None = None
        self.question = replace(self.question, tools=json.dumps(self._offered, ensure_ascii=False))
        if self.toolset.graded_by_us and not self.problem.instruction:  # a row for an environment gets none
            self.question = replace(self.question, instruction=None)
        if self.config.factory:
            self.spare.process = episode = await self._open()
            self._opening = await episode.reset(self.problem.columns, self.seed)
            if self.toolset.branching == "copy":
                self._first_copy = await episode.copy()
            self.question = replace(self.question, text=self.question.text + self._turns.as_text(self._opening))
        return self

    async def _open(self) -> Episode:
        episode = await self.environment.open()
        self.opened.append(episode)
        return episode

    def is_waiting(self, steps: Steps) -> bool:
        turn = open_turn(steps)
        return self.prompter.is_finished(turn) and bool(self._turns.read(turn, self._offered)[1])

    def ending(self, steps: Steps, limit: int) -> Ending | None:
        """A turn that calls tools ends an episode only at a limit."""
        if not self.is_waiting(steps):
            return super().ending(steps, limit)
        if len(exchanges_in(steps)) + 1 >= self.config.max_turns:
            return "turns"
        return "length" if self.room(steps, limit) <= 0 else None

    async def conclude(self, rollout: Rollout, steps: Steps, scored: bool) -> None:
        """Ask for the reward at once if it is wanted, or if this state could not be reached again later."""
        if (scored or self.toolset.branching == "never") and self._is_scored(steps[-1]):
            await self._end(rollout, steps)

    def _is_scored(self, node: Node) -> bool:
        return node.ending in ("eos", "stop") or (node.is_cut_off and self.toolset.scores_cut_off)

    async def written(self, steps: Steps) -> Written:
        """A finished episode for the grader. Its text is its last turn, so that no result passes for an answer."""
        node, response = steps[-1], tokens_of(steps)
        text = self.prompter.text(open_turn(steps))
        if node.ending in ("lost", "diverged"):
            return Written(text, lost_to=DIVERGED if node.ending == "diverged" else LOSSES[str(node.calls[-1].failure)])
        if not self._is_scored(node):
            return Written(text, True, response, node.count)
        if tuple(response) not in self._ends:
            with self.rollout(steps) as rollout:
                await self._end(rollout, steps)
        ended = self._ends[tuple(response)]
        return Written(text, node.is_cut_off, _without_cut_results(steps), node.count, ended, "" if ended else DIVERGED)

    async def _reach(self, rollout: Rollout, steps: Steps, since: Sequence[Call] = ()) -> Episode:
        """The rollout's episode, in the state that follows `steps` and the calls that were made `since`.

        A new one starts from the last copy on the way there, or from `reset`, and makes the calls after that again.
        """
        if not rollout.process:
            is_at_start = self.take_spare(rollout)
            rollout.process = rollout.process or await self._open()
            try:
                await self._replay(rollout.process, is_at_start, [node for _, node in exchanges_in(steps)], since)
            except _DivergedError:
                rollout.leave()
                raise
        episode: Episode = rollout.process
        return episode

    async def _replay(self, episode: Episode, is_at_start: bool, results: list[Node], since: Sequence[Call]) -> None:
        copies = [self._first_copy, *(node.state.copy for node in results)]
        start = max((place for place, copy in enumerate(copies) if copy), default=0)
        if start or not is_at_start:
            if copy := copies[start]:
                await episode.restore(copy)
            elif await episode.reset(self.problem.columns, self.seed) != self._opening:
                raise _DivergedError
        calls = [*(call for node in results[start:] for call in node.calls), *since]
        for place, call in enumerate(calls, sum(len(node.calls) for node in results[:start])):
            if not self._changed_the_state(call):
                continue
            if self.toolset.branching == "never":
                raise _DivergedError
            self.counts["replayed"] += 1
            if await episode.call(call.name, call.arguments, place) != call:
                raise _DivergedError

    def _is_built_in(self, call: Call) -> bool:
        """Whether the call is to our `python` tool, which runs in a process of its own and leaves nothing behind."""
        return call.name == PYTHON and PYTHON in self.config.tools

    def _changed_the_state(self, call: Call) -> bool:
        """Whether a call may have changed the environment, and so must be replayed.

        Even a plain function can keep state, unless `branching=copy` says that all of it is in the class.
        """
        has_state = self.config.factory or self.toolset.branching != "copy"
        return bool(has_state) and call.failure in (None, "exception", "oversized") and not self._is_built_in(call)

    async def answer(self, rollout: Rollout, steps: Steps, limit: int) -> Node:
        """The node with the results of a turn's calls."""
        message, asked = self._turns.message(open_turn(steps), self._offered)
        room, made = self.room(steps, limit), list[Call]()
        try:
            for call in asked[: MOST_CALLS + 1]:
                made.append(result := await self._call(rollout, steps, made, call))
                self.counts.update(filter(None, ["calls", result.failure]))
                if result.failure in LOSSES and not self._is_built_in(result):
                    return replace(self._node(message, made, room), ending="lost")
        except _DivergedError:
            self.counts["diverged"] += 1
            lost = Call(asked[0].name, asked[0].arguments, tools.error("The environment has changed."))
            return replace(self._node(message, [lost], room), ending="diverged")
        node = self._node(message, made, room)
        if rollout.process and self.toolset.branching == "copy" and self.config.factory:
            node.state.copy = await rollout.process.copy()
        return node

    async def _call(self, rollout: Rollout, steps: Steps, so_far: list[Call], call: Call) -> Call:
        """The call with its result: an error for the model if it is faulty, and else what the tool returns."""
        if len(so_far) == MOST_CALLS:
            return replace(call, result=tools.error(f"A turn may make {MOST_CALLS} calls."), failure="malformed")
        if call.failure:
            return call
        if not any(call.name == schema["function"]["name"] for schema in self._offered):
            return replace(call, result=tools.error(f"Tool {call.name:.80} not found."), failure="unknown_tool")
        if fault := fault_in(call, self.toolset.schemas):
            return replace(call, result=tools.error(fault), failure="bad_arguments")
        place = sum(len(step.calls) for step in steps) + len(so_far)
        made = await (await self._reach(rollout, steps, so_far)).call(call.name, call.arguments, place)
        if made.failure == "crash" and self.toolset.branching != "never":  # the kernel may have taken its memory
            rollout.leave()
            self.counts["retried"] += 1
            made = await (await self._reach(rollout, steps, so_far)).call(call.name, call.arguments, place)
        return made

    def _node(self, message: Message, calls: list[Call], room: int) -> Node:
        """The node that holds the calls' results, in at most `room` tokens."""
        whole = self._turns.results(calls)
        tokens = whole[:room]
        node = Node(tokens, [0.0] * len(tokens), self.prompter.decode(tokens), observed=True, calls=calls)
        node.ending = "length" if len(tokens) == room else None
        node.state = _Exchange(message, is_cut=len(whole) > room)
        return node

    async def _end(self, rollout: Rollout, steps: Steps) -> None:
        """Ask the environment for the reward of a finished response, and keep that with its messages for `written`."""
        messages, results = list[Message](), list[str | None]()
        for _, node in exchanges_in(steps):
            shown = [] if node.state.is_cut else node.calls
            messages += [node.state.message, *tools.answering(shown)]
            results += [call.returned for call in shown]
        if turn := open_turn(steps):
            message, calls = self._turns.message(turn, self._offered)
            is_whole = not any(call.failure for call in calls)
            messages.append(message if is_whole else tools.calling([], self.prompter.decode(turn)))
        transcript = self.prompter.text(_without_cut_results(steps))
        ended = Ended(messages, self.toolset.reward_name, opening=self._opening, transcript=transcript, results=results)
        key = tuple(tokens_of(steps))
        try:
            if self.config.factory:
                reward, view = await (await self._reach(rollout, steps)).end()
                ended = replace(ended, reward=reward, view=view)
            self._ends[key] = ended
        except _DivergedError:
            self.counts["diverged"] += 1
            self._ends.setdefault(key, None)


def _without_cut_results(steps: Steps) -> Tokens:
    """The response without last results that did not fit. As in TRL, a reward is not shown those."""
    return tokens_of(steps[:-1] if steps[-1].observed and steps[-1].state.is_cut else steps)


def offered(problem: Problem, toolset: Toolset) -> list[Message]:
    """The schemas of the tools that this problem is offered. Raises `UserError` if its row lists an unknown one."""
    schemas = tools.offered_of(problem.tools, toolset.schemas)
    if missing := {s["function"]["name"] for s in schemas} - {s["function"]["name"] for s in toolset.schemas}:
        raise UserError(f"the row `{problem.question:.60}` lists the tool {min(missing)}; add it to environment.tools")
    return schemas
