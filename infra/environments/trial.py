"""Trying an environment with no model: whether it repeats itself, and whether its episodes disturb each other."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from infra.environments.process import Process
from mcts_core.environment import Call, Message, Toolset
from mcts_core.errors import PluginError

Row = Mapping[str, Any]
ROWS, STARTS, START_SECONDS = 4, 12, 20  # it begins that many episodes on that many rows, while time lasts
CALL_SECONDS = 2  # a slower tool is left out of the trial


@dataclass(frozen=True)
class Findings:
    unrepeatable: str = ""
    """Why two episodes of one row and seed may have different tasks."""
    disturbance: str = ""
    """How episodes get in each other's way."""
    episode_bytes: int = 0


class _ToolLeftOutError(Exception):
    pass


@dataclass
class _Record:
    """What one episode showed."""

    opening: str
    at_start: dict[str, Any]
    """The report of its watch after `reset`."""
    at_end: dict[str, Any]
    calls: list[Call] = field(default_factory=list)
    reward: bool | float | None = None

    def tools_that_always_failed(self) -> list[str]:
        return sorted({call.name for call in self.calls} - {call.name for call in self.calls if not call.failure})

    def visible_difference(self, other: "_Record") -> str:
        if self.opening != other.opening:
            return "`reset` returns another text each time"
        differing = (mine.name for mine, theirs in zip(self.calls, other.calls, strict=True) if mine != theirs)
        return next((f"the same call of `{name}` gives different results" for name in differing), "")

    def hidden_difference(self, other: "_Record") -> str:
        for mine, theirs in ((self.at_start, other.at_start), (self.at_end, other.at_end)):
            for name in mine["state"].keys() & theirs["state"].keys():
                if mine["state"][name] != theirs["state"][name]:
                    return f"`{name}` differs between episodes that should be the same"
        return "the same calls earn different rewards" if self.reward != other.reward else ""


def made_up(schema: Any, variant: int) -> Any:
    """A value that fits the schema."""
    if not isinstance(schema, dict):  # JSON Schema also has `true`
        return made_up({}, variant)
    if options := schema.get("enum"):
        return options[variant % len(options)]
    if "anyOf" in schema:
        return made_up(schema["anyOf"][0], variant)
    kind = schema.get("type", "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "integer" | "number":
            return variant + 1
        case "boolean":
            return not variant % 2
        case "array":
            return [made_up(item, variant) for item in schema.get("prefixItems") or [schema.get("items", {})]]
        case "object":
            return {
                name: made_up(schema.get("properties", {}).get(name), variant) for name in schema.get("required", ())
            }
    return ("apple", "crane", "house", "light")[variant % 4]


class Trial:
    """It calls each tool with made-up arguments, unless the environment says that its calls have effects outside."""

    def __init__(
        self, open_watched: Callable[[], Awaitable[Process]], toolset: Toolset, tools: Sequence[Message]
    ) -> None:
        self._open, self._toolset = open_watched, toolset
        self._tools = {} if toolset.branching == "never" else {t["function"]["name"]: t["function"] for t in tools}

    async def findings(self, rows: Sequence[Row], has_class: bool) -> Findings:
        """If a tool has to be left out on the way, it begins again, so that all episodes make the same calls."""
        while True:
            with suppress(_ToolLeftOutError):
                return await self._findings(rows, has_class)

    async def _findings(self, rows: Sequence[Row], has_class: bool) -> Findings:
        first, second = [await self._play(rows[0]) for _ in range(2)]
        pairs, began = [(first, second)], time.monotonic()
        for number in range(STARTS // 2 - 1 if has_class else 0):
            if time.monotonic() - began < START_SECONDS:
                row = rows[(number + 1) % len(rows)]
                pairs.append((await self._play(row, calls=False), await self._play(row, calls=False)))
        seen = next(filter(None, (a.visible_difference(b) for a, b in pairs)), "")
        unseen = next(filter(None, (a.hidden_difference(b) for a, b in pairs)), "")
        outside = next(filter(None, (a.at_start["outside"] for a, _ in pairs)), "") if has_class else ""
        doubt = unseen or (outside and f"it {outside}, whose state cannot be compared")
        shared = sorted({file for a, b in pairs for file in {*a.at_end["files"]} & {*b.at_end["files"]}})
        disturbance = f"each changes {shared[0]}" if shared else ""
        databases = sorted({*first.at_end["writable"]} & {*second.at_end["writable"]})
        if databases and not disturbance and (untried := first.tools_that_always_failed()):
            disturbance = f"each opens {databases[0]} for writing, and `{untried[0]}` refused all made-up calls"
        if not (disturbance or seen or unseen) and self._tools:
            disturbance = await self._disturbance(first, rows[0], rows[-1])
        # A copy has its original's task. Whoever declares `replay` vouches for what we cannot see.
        unrepeatable = {"copy": "", "replay": seen}.get(str(self._toolset.branching), seen or doubt)
        return Findings(unrepeatable, disturbance, max(a.at_end["memory"] for a, _ in pairs))

    async def _disturbance(self, alone: _Record, row: Row, other: Row) -> str:
        """Whether an episode goes otherwise when another runs in the middle of it."""
        beside = await self._play(row, meanwhile=lambda: self._play(other, variant=2))
        differs = beside.visible_difference(alone) or beside.reward != alone.reward
        return "one goes otherwise when another runs meanwhile" if differs else ""

    async def _play(
        self, row: Row, calls: bool = True, variant: int = 0, meanwhile: Callable[[], Awaitable[Any]] | None = None
    ) -> _Record:
        """Two passes over the tools, so that the second meets what the first has left. `meanwhile` runs between."""
        episode = await self._open()
        try:
            opening = await episode.reset(row, variant)
            record = _Record(opening, report := await episode.ask("inspect"), report)
            if not calls or not self._tools:
                return record
            await self._pass(episode, record, variant)
            if meanwhile:
                await meanwhile()
            await self._pass(episode, record, variant + 1)
            with suppress(PluginError):  # a reward need not make sense of made-up calls
                record.reward = (await episode.end())[0] if self._toolset.reward_name else None
            record.at_end = await episode.ask("inspect")
            return record
        finally:
            await episode.erase()

    async def _pass(self, episode: Process, record: _Record, variant: int) -> None:
        """Call every tool once. One that costs the episode its process is not called again."""
        for name, tool in self._tools.items():
            arguments = made_up(tool.get("parameters", {"type": "object"}), variant)
            record.calls.append(call := await episode.call(name, arguments, len(record.calls), CALL_SECONDS))
            if call.failure in ("timeout", "crash"):
                del self._tools[name]
                raise _ToolLeftOutError
