"""An environment whose every episode is a process, so that a tool which hangs or crashes costs no other episode."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from infra.environments import python_tool
from infra.environments.trial import ROWS, Findings, Row, Trial
from infra.environments.workers import Workers
from infra.sandbox import Bubblewrap
from mcts_core.config import Config
from mcts_core.config.environment import PYTHON
from mcts_core.environment import Toolset
from mcts_core.errors import UserError

log = logging.getLogger("mcts_dpo")


class Processes(Workers):
    """The user's tools, their class and their MCP servers, for our own tool loop."""

    def __init__(self, config: Config, sandbox: Bubblewrap) -> None:
        given = config.environment
        self._own_tools = [tool for tool in given.tools if tool != PYTHON]
        settings = {"tools": self._own_tools, "factory": given.factory, "mcp": given.mcp, "branching": given.branching}
        super().__init__(config, sandbox, settings | {"views": bool(config.grading.function)})
        self._grading = config.grading
        self._toolsets: dict[str, Toolset] = {}
        self._tried: set[str] = set()
        self._describing, self._trying = asyncio.Lock(), asyncio.Lock()

    async def toolsets(self) -> dict[str, Toolset]:
        """By the name that a row's `environment` gives, which is empty where there is one for all."""
        async with self._describing:
            if not self._toolsets:
                described = {name: await self.ask_once("describe", name) for name in await self.ask_once("names")}
                if PYTHON in self.config.tools:
                    await asyncio.to_thread(self._sandbox.check)
                self._toolsets = {name: self._completed(Toolset(**toolset)) for name, toolset in described.items()}
        return self._toolsets

    def _completed(self, toolset: Toolset) -> Toolset:
        schemas = [*([python_tool.SCHEMA] if PYTHON in self.config.tools else []), *toolset.schemas]
        names = [schema["function"]["name"] for schema in schemas]
        if len(set(names)) < len(names):
            raise UserError(f"two tools have one name, among {', '.join(names)}")
        # A class that forbids branching knows of effects which whoever writes the config may not.
        branching = "never" if toolset.branching == "never" else self.config.branching or toolset.branching
        by_users_code = bool(toolset.reward_name or self._grading.function)
        toolset = replace(toolset, schemas=schemas, branching=branching, graded_by_us=not by_users_code)
        return replace(toolset, scores_cut_off=by_users_code and self._grading.cut_off == "graded")

    async def _name_for(self, row: Row) -> str:
        toolsets = await self.toolsets()
        if (name := "" if "" in toolsets else str(row.get("environment"))) not in toolsets:
            raise UserError(
                f"a row's `environment` must be one of {', '.join(toolsets)}, and is {row.get('environment')}"
            )
        return name

    async def toolset(self, row: Mapping[str, Any], tried: bool = True) -> Toolset:
        if tried:
            await self.try_out([row])
        return (await self.toolsets())[await self._name_for(row)]

    async def try_out(self, rows: Iterable[Row]) -> None:
        """Try each environment that these rows name and that has not been tried, and act on what is found."""
        by_name = defaultdict[str, list[Row]](list)
        for row in rows:
            by_name[await self._name_for(row)].append(row)
        async with self._trying:
            for name in sorted(by_name.keys() - self._tried):
                if self._own_tools or self.config.factory or self.config.mcp:
                    self._heed(name, await self._findings(self._toolsets[name], by_name[name]))
                self._tried.add(name)

    async def _findings(self, toolset: Toolset, rows: list[Row]) -> Findings:
        # Rows whose prompts differ are the likeliest to differ in their kind of task.
        varied = list({str(row.get("prompt")): row for row in rows}.values())
        own = [schema for schema in toolset.schemas if schema is not python_tool.SCHEMA]
        trial = Trial(lambda: self._fork(lambda: None, is_watched=True), toolset, own)
        await self.places.lock()  # against the trials of other shards
        try:
            return await trial.findings((varied if len(varied) > 1 else rows)[:ROWS], bool(self.config.factory))
        finally:
            self.places.unlock()

    def _heed(self, name: str, found: Findings) -> None:
        self.places.fit(found.episode_bytes)
        what = f"The environment {name or self.config.factory}" if self.config.factory else "The set of tools"
        if found.unrepeatable:
            self._toolsets[name] = replace(self._toolsets[name], branching="never", repeats=False)
            log.warning(
                "%s is not branched, and gets whole episodes, because %s. If its chance is seeded and that does no "
                "harm, set environment.branching=replay; if all its state is in attributes, environment.branching=copy",
                what,
                found.unrepeatable,
            )
        if found.disturbance:
            self.places.make_exclusive()
            log.warning(
                "%s runs one episode at a time, which is slow, because %s. Keep an episode's files under "
                "tempfile.mkdtemp(), which is its own",
                what,
                found.disturbance,
            )
        log.info(
            "%s was tried without a model: it %s, and runs up to %d episodes at once, of about %.0f MB each%s",
            what,
            "does not repeat itself" if found.unrepeatable else "can be repeated",
            self.places.most,
            found.episode_bytes / 1e6,
            self.note_on_imports,
        )
