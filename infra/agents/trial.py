"""Trying an agent with no model: whether it works at all, and whether it repeats itself."""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from infra.agents.running import RunningAgent
from infra.environments.trial import Findings, Row, made_up
from mcts_core.agents import Outcome
from mcts_core.errors import PluginError
from mcts_core.text.chat import Reply
from mcts_core.text.requests import Request

TURNS = 3
Start = Callable[[Row], Awaitable[RunningAgent]]


@dataclass
class _Record:
    """What one run showed."""

    requests: list[Request] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    outcome: Outcome | None = None
    memory: int = 0


def _made_up_reply(request: Request, turn: int, calls_tools: bool) -> Reply:
    """A call to each of the request's tools, or else a text."""
    tools = [tool["function"] for tool in request.tools] if calls_tools and turn < TURNS - 1 else []
    if not tools:
        return Reply({"role": "assistant", "content": "1"}, "stop", 1, 1, is_whole=True)
    calls = []
    for place, tool in enumerate([tools[turn % len(tools)]] if request.one_call else tools):
        arguments = json.dumps(made_up((tool.get("parameters") or {}) | {"type": "object"}, turn))
        function = {"name": tool["name"], "arguments": arguments}
        calls.append({"id": f"call_{turn}_{place}", "type": "function", "function": function})
    return Reply({"role": "assistant", "content": None, "tool_calls": calls}, "tool_calls", 1, 1, is_whole=True)


async def try_agent(start: Start, rows: Sequence[Row], calls_tools: bool) -> Findings:
    """Run it twice on a row, with made-up replies. Raises `PluginError` if it asks the model on none of the rows."""
    for row in rows:
        first = await _record(start, row, calls_tools)
        if first.requests:
            return Findings(await _difference(start, row, first), episode_bytes=first.memory)
    assert first.outcome
    detail = first.outcome.detail or "It returned at once. Does its client use `base_url`?"
    raise PluginError(f"your agent never called the model, on {len(rows)} rows that were tried. {detail}")


async def _record(start: Start, row: Row, calls_tools: bool) -> _Record:
    run, record = await start(row), _Record()
    try:
        while len(record.requests) < TURNS:
            ask = await run.next()
            if isinstance(ask, Outcome):
                record.outcome = ask
                break
            record.requests.append(ask.request)
            record.memory = max(record.memory, _memory_of(run.pid))
            record.replies.append(_made_up_reply(ask.request, len(record.replies), calls_tools))
            ask.reply(record.replies[-1])
        return record
    finally:
        await run.erase()


async def _difference(start: Start, row: Row, first: _Record) -> str:
    """How a replay of that run goes otherwise, if it does."""
    run = await start(row)
    try:
        for number, (request, reply) in enumerate(zip(first.requests, first.replies, strict=True), 1):
            ask = await run.next(request)
            if isinstance(ask, Outcome):
                return f"its request {number} differs between two runs that got the same row and replies"
            ask.reply(reply)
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
