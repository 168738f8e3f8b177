"""A user's agent as episodes: its requests become observed nodes, and a branch replays the replies before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

from mcts_core.agents import AGENT, Agent, AgentRun, Ask, Outcome
from mcts_core.engine import Tokens
from mcts_core.environment import Ended, Message
from mcts_core.errors import RefusedRequestError, UnwritableError
from mcts_core.grading.verdict import Written
from mcts_core.search.episodes.base import Rollout, Steps, exchanges_in, open_turn
from mcts_core.search.episodes.programs import ProgramEpisodes
from mcts_core.search.tree import Ending, Node, tokens_of
from mcts_core.stretches import NEW_STRETCH, in_sight
from mcts_core.text.chat import Chat, Reply
from mcts_core.text.requests import Request, for_template
from mcts_core.text.turns import Turns

# Why an episode gets no score. None of these need be the model's doing.
LOSSES = {
    "crash": "the agent crashed",
    "timeout": "the agent took too long",
    "withheld": "the agent's request held a secret",
    "silent": "the agent never called the model",
    "diverged": "the agent did not repeat itself",
}


@dataclass(frozen=True, slots=True)
class _Asked:
    """The `state` of an observed node: the request that the next turn replies to."""

    request: Request
    length: int
    """How many ids the model has in sight when that turn begins."""
    earlier: Reply | None = None
    """The reply that the turn before it made."""


@dataclass(frozen=True, slots=True)
class _Finished:
    """The `state` of an episode's last node. With no outcome, a limit has cut the agent off."""

    outcome: Outcome | None
    earlier: Reply | None = None


def _met_our_limit(request: Request, reply: Reply) -> bool:
    """Whether a reply was cut by the run's limits. One that the agent's own `max_tokens` cut is as it wanted."""
    return reply.finish == "length" and reply.completion_tokens != request.max_tokens


@dataclass
class _Playing:
    """A run of the agent, and its request that the turn in progress replies to."""

    run: AgentRun
    ask: Ask

    def close(self) -> None:
        self.run.close()


class AgentEpisodes(ProgramEpisodes):
    """Serves the requests of one problem's runs of the agent.

    Requests that are made at the same time are served one after another, so that an episode is one path of a tree.
    """

    takes_solutions = False

    async def begin(self) -> Self:
        """Run the agent up to its first request, which is the prompt."""
        self._chat = Chat(self.prompter)
        self._prompt = super().prompt()  # stands in, if the agent asks nothing
        self._first: _Asked | Outcome
        run = await self._start()
        found = await self._next(run, [], [], None)
        if isinstance(found, Outcome):
            run.close()
            self._first = found if found.failure else Outcome(failure="silent")
            return self
        ask, self._prompt = found
        self._first = _Asked(ask.request, len(self._prompt))
        self.spare.process = _Playing(run, ask)
        self.question = replace(self.question, text=for_template(ask.request.messages)[-1]["content"], choices=())
        return self

    def prompt(self, hint: str = "") -> Tokens:
        return self._prompt

    def _asked(self, steps: Steps) -> _Asked:
        """The request that the turn in progress replies to."""
        return cast(_Asked, next((step.state for step in reversed(steps) if step.observed), self._first))

    def room(self, steps: Steps, limit: int) -> int:
        if isinstance(self._first, Outcome):
            return 0
        asked = self._asked(steps)
        return self._chat.room(asked.request, asked.length) - len(open_turn(steps))

    def stop(self, steps: Steps) -> tuple[str, ...]:
        return () if isinstance(self._first, Outcome) else self._asked(steps).request.stop

    def ending(self, steps: Steps, limit: int) -> Ending | None:
        return None  # only the agent knows whether it has more to ask

    def goes_on(self, steps: Steps) -> bool:
        return True

    def is_waiting(self, steps: Steps) -> bool:
        turn = open_turn(steps)
        if self.prompter.is_finished(turn) or self.room(steps, 0) <= 0:
            return True
        return self._chat.meets_stop(self._asked(steps).request, turn)

    async def answer(self, rollout: Rollout, steps: Steps, limit: int) -> Node:
        """Hand the agent the turn, and return a node for its next request, or for its end."""
        if isinstance(self._first, Outcome):
            return self._last_node(self._first, None)
        asked, turn = self._asked(steps), open_turn(steps)
        reply = self._chat.reply(asked.request, turn, asked.length)
        if not rollout.process and (failed := await self._reach(rollout, steps)):
            return self._last_node(failed, reply)
        playing: _Playing = rollout.process
        playing.ask.reply(reply)
        self.counts["calls"] += 1
        found = await self._next(playing.run, steps, turn, reply)
        if isinstance(found, Outcome):
            states = [node.state for _, node in exchanges_in(steps)]
            replies = [*(state.earlier for state in states), reply]
            states.insert(0, self._first)
            is_broken_off = any(
                _met_our_limit(state.request, each) for state, each in zip(states, replies, strict=True)
            )
            return self._last_node(found, reply, "length" if is_broken_off else "eos")
        playing.ask, tokens = found
        length = len(tokens) - 1 if tokens[0] == NEW_STRETCH else asked.length + len(turn) + len(tokens)
        if sum(step.state is not None for step in steps) + 1 >= self.config.max_turns:
            return self._last_node(None, reply, "turns")
        if self._chat.room(playing.ask.request, length) <= 0:
            return self._last_node(None, reply, "length")
        state = _Asked(playing.ask.request, length, reply)
        return Node(tokens, [0.0] * len(tokens), self.prompter.decode(tokens), observed=True, state=state)

    async def _start(self) -> AgentRun:
        run = await cast(Agent, self.environment).start(self.problem.row, self.seed)
        self.opened.append(run)
        return run

    async def _reach(self, rollout: Rollout, steps: Steps) -> Outcome | None:
        """Give the rollout a run that waits for the turn in progress, by replaying the turns before it.

        Returns how that has failed, if it has.
        """
        assert isinstance(self._first, _Asked)
        if not self.take_spare(rollout):
            run = await self._start()
            ask = await run.next(self._first.request)
            if isinstance(ask, Outcome):
                run.close()
                return ask
            rollout.process = _Playing(run, ask)
        for _, node in exchanges_in(steps):
            rollout.process.ask.reply(node.state.earlier)
            self.counts["replayed"] += 1
            ask = await rollout.process.run.next(node.state.request)
            if isinstance(ask, Outcome):
                return ask
            rollout.process.ask = ask
        return None

    async def _next(
        self, run: AgentRun, steps: Steps, turn: Tokens, reply: Reply | None
    ) -> tuple[Ask, Tokens] | Outcome:
        """The run's next request that can be written, with the ids that it adds to the response; or its outcome."""
        while not isinstance(ask := await run.next(), Outcome):
            try:
                tokens = self._added(ask.request, steps, turn, reply) if reply else self._chat.context(ask.request)
            except RefusedRequestError as refusal:
                ask.refuse(str(refusal))
                continue
            if name := run.secret_in(self.prompter.decode(tokens)):  # trees are stored and published
                return Outcome(failure="withheld", detail=f"It holds the value of ${name}.")
            return ask, tokens
        return ask

    def _added(self, request: Request, steps: Steps, turn: Tokens, reply: Reply) -> Tokens:
        """The ids that make the response stand for a new request. Ids that were sampled are never encoded again."""
        tokens = self._chat.extension(self._asked(steps).request, turn, reply, request)
        if tokens:
            return tokens
        # It may go on with an earlier turn, as after a sub-agent has finished.
        for place in reversed(range(len(steps))):
            if steps[place].state is None:
                continue
            before = steps[:place]
            while before[-1].observed:  # the first part of a node that was split
                before = before[:-1]
            earlier = self._asked(before).request, open_turn(before), steps[place].state.earlier
            if tokens := self._chat.extension(*earlier, request):
                return [NEW_STRETCH, *in_sight(self._prompt + tokens_of(before)), *tokens]
        return [NEW_STRETCH, *self._chat.context(request)]

    def _last_node(self, outcome: Outcome | None, reply: Reply | None, ending: Ending = "eos") -> Node:
        """The node that ends an episode. It holds a mark and nothing else, since the model reads no more."""
        text = ""
        if outcome and outcome.failure:
            cast(Agent, self.environment).report(outcome)
            self.counts[outcome.failure] += 1
            self.counts["lost_episodes"] += outcome.failure != "diverged"
            ending = "diverged" if outcome.failure == "diverged" else "lost"
            text = f"\n[{LOSSES[outcome.failure]}] {outcome.detail.rstrip().rpartition(chr(10))[2]}".rstrip()
        return Node([NEW_STRETCH], [0.0], text, ending, observed=True, state=_Finished(outcome, reply))

    async def written(self, steps: Steps) -> Written:
        """A finished episode for the grader. Its text is what the agent returned, or else the last reply."""
        outcome, count = steps[-1].state.outcome, steps[-1].count
        if outcome is None:
            return Written("", cut_off=True, copies=count)  # the agent has returned nothing that could be graded
        if outcome.failure:
            return Written("", lost_to=LOSSES[outcome.failure])
        messages = for_template([node.state.earlier.message for _, node in exchanges_in(steps)])
        text = messages[-1]["content"] if outcome.text is None else outcome.text
        if outcome.text is not None:
            messages = [{"role": "assistant", "content": text}]
        name = AGENT if outcome.text is None else None
        ended = Ended(messages, name, outcome.reward, transcript=text, parts=outcome.parts)
        cut_off = steps[-1].is_cut_off and steps[-1].state.earlier.finish == "length"
        return Written(text, cut_off, tokens_of([step for step in steps if not step.observed]), count, ended)

    async def demonstration(self, replies: Sequence[Message]) -> list[Node]:
        """The episode in which the agent gets these replies. Raises `UnwritableError` if it does not take them all.

        It ends with the last reply, since what follows that teaches nothing.
        """
        steps = list[Node]()
        with self.rollout(steps) as rollout:
            for message in replies:
                if isinstance(self._first, Outcome) or (steps and steps[-1].ending):
                    raise UnwritableError("the agent ended before the last of the row's replies")
                turn = Turns(self.prompter).written(message)
                if len(turn) > self.room(steps, 0):
                    raise UnwritableError("a reply is longer than the agent allows")
                steps.append(Node(turn))
                steps.append(await self.answer(rollout, steps, 0))
        return steps[:-1]
