"""One run of an agent: its process, and its requests that wait for the search."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from infra.agents.endpoint import Endpoint
from infra.environments.process import Process
from mcts_core.agents import Outcome
from mcts_core.errors import RefusedRequestError
from mcts_core.text.chat import Reply
from mcts_core.text.requests import Request

MOST_WAITING = 256  # requests of one run
# How long a replay waits for its request once another has come. The two may have been made at the same time.
PATIENCE_SECONDS = 3
UNWINDING_SECONDS = 5  # for the `finally` blocks of an agent whose episode was cut off


@dataclass(eq=False)
class _Ask:
    """A request that waits for its reply."""

    request: Request
    on_reply: Callable[[], None]
    answer: asyncio.Future[Reply | str] = field(default_factory=asyncio.Future)
    """The reply, or why it is refused."""

    def reply(self, reply: Reply) -> None:
        self.answer.set_result(reply)
        self.on_reply()

    def refuse(self, cause: str) -> None:
        if not self.answer.done():
            self.answer.set_result(cause)


class RunningAgent:
    """An `AgentRun`. Its clock runs only while the agent works, and not while it waits for the model."""

    def __init__(self, process: Process, endpoint: Endpoint) -> None:
        self.pid = process.pid
        self._process, self._endpoint = process, endpoint
        self._queue: list[_Ask] = []  # which the search has not taken yet
        self._unanswered: set[_Ask] = set()
        self._abandoned: list[_Ask] = []  # whose client has stopped waiting, and may ask again
        self._news = asyncio.Event()
        self._closing: asyncio.Task[None] | None = None
        self._base_url = endpoint.add(self._respond)

    def begin(self, row: Mapping[str, Any], seed: int) -> None:
        self._restart_clock()
        self._solving = asyncio.ensure_future(self._solve(row, seed))
        self._solving.add_done_callback(lambda _: self._news.set())

    def _restart_clock(self) -> None:
        self._deadline = asyncio.get_running_loop().time() + self._process.config.seconds

    async def _solve(self, row: Mapping[str, Any], seed: int) -> Outcome:
        try:
            return Outcome(**await self._process.request("solve", (row, self._base_url, seed), None))
        except ConnectionError:
            return Outcome(failure="crash", detail=f"Its process ended. Its output is in {self._process.log}")

    async def _respond(self, request: Request) -> Reply:
        """Queue a request for the search. One that is sent again after a client's timeout keeps its place."""
        ask = next((each for each in self._abandoned if each.request == request), None)
        if ask:
            self._abandoned.remove(ask)
        elif len(self._queue) >= MOST_WAITING:
            raise RefusedRequestError(f"an episode may have {MOST_WAITING} requests waiting")
        else:
            self._queue.append(ask := _Ask(request, self._restart_clock))
            self._unanswered.add(ask)
            self._news.set()
        try:
            answer = await asyncio.shield(ask.answer)
        except asyncio.CancelledError:
            self._abandoned.append(ask)
            raise
        self._unanswered.discard(ask)
        if isinstance(answer, str):
            raise RefusedRequestError(answer)
        return answer

    async def next(self, wanted: Request | None = None) -> _Ask | Outcome:
        found = await self._wait_for(wanted)
        if isinstance(found, _Ask):
            self._queue.remove(found)
        return found

    async def _wait_for(self, wanted: Request | None) -> _Ask | Outcome:
        loop, deadline = asyncio.get_running_loop(), self._deadline
        while not self._solving.done():
            for ask in self._queue:
                if wanted is None or ask.request == wanted:
                    return ask
            if self._queue:
                deadline = min(deadline, loop.time() + PATIENCE_SECONDS)
            if loop.time() >= deadline and self._queue:
                return Outcome(failure="diverged", detail="A replay made another request.")
            if loop.time() >= deadline:
                seconds = self._process.config.seconds
                return Outcome(failure="timeout", detail=f"It was stopped after environment.seconds={seconds:g}.")
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._news.wait()
        outcome = self._solving.result()
        return (
            Outcome(failure="diverged", detail="A replay ended early.") if wanted and not outcome.failure else outcome
        )

    def secret_in(self, text: str) -> str | None:
        return next((name for name, value in self._process.secrets.items() if value in text), None)

    def close(self) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.ensure_future(self._tear_down())
        return self._closing

    async def _tear_down(self) -> None:
        """An agent that waits for the model gets an error, and a moment to clear up. Then it is killed."""
        self._endpoint.remove(self._base_url)
        for ask in self._unanswered:
            ask.refuse("this episode is over")
        if self._unanswered:
            await asyncio.wait([self._solving], timeout=UNWINDING_SECONDS)
        self._solving.cancel()
        await asyncio.gather(self._solving, return_exceptions=True)
        await self._process.close()

    async def erase(self) -> None:
        await asyncio.shield(self.close())
        await self._process.erase()
