"""Trying an agent with no model: whether it works at all, and whether it repeats itself."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from infra.agents.running import RunningAgent
from infra.environments.trial import Findings, Row
from mcts_core.agents import Outcome
from mcts_core.errors import PluginError
from mcts_core.text.chat import Reply
from mcts_core.text.requests import Request

TURNS = 3
MADE_UP = Reply({"role": "assistant", "content": "1"}, "stop", prompt_tokens=1, completion_tokens=1, is_whole=True)
Start = Callable[[Row], Awaitable[RunningAgent]]


@dataclass
class _Record:
    """What one run showed."""

    requests: list[Request]
    outcome: Outcome | None = None
    memory: int = 0


async def try_agent(start: Start, rows: Sequence[Row]) -> Findings:
    """Run it twice on a row, with made-up replies. Raises `PluginError` if it asks the model on none of the rows."""
    for row in rows:
        first = await _record(start, row)
        if first.requests:
            return Findings(await _difference(start, row, first), episode_bytes=first.memory)
    assert first.outcome
    detail = first.outcome.detail or "It returned at once. Does its client use `base_url`?"
    raise PluginError(f"your agent never called the model, on {len(rows)} rows that were tried. {detail}")


async def _record(start: Start, row: Row) -> _Record:
    run, record = await start(row), _Record([])
    try:
        while len(record.requests) < TURNS:
            ask = await run.next()
            if isinstance(ask, Outcome):
                record.outcome = ask
                break
            record.requests.append(ask.request)
            record.memory = max(record.memory, _memory_of(run.pid))
            ask.reply(MADE_UP)
        return record
    finally:
        await run.erase()


async def _difference(start: Start, row: Row, first: _Record) -> str:
    """How a replay of that run goes otherwise, if it does."""
    run = await start(row)
    try:
        for number, request in enumerate(first.requests, 1):
            ask = await run.next(request)
            if isinstance(ask, Outcome):
                return f"its request {number} differs between two runs that got the same row and replies"
            ask.reply(MADE_UP)
        return ""
    finally:
        await run.erase()


def _memory_of(pid: int) -> int:
    """The bytes that a process and its descendants do not share."""
    total = 0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in (process, *process.children(recursive=True)):
            total += each.memory_full_info().uss
    return total
