"""A user's agent as an environment: each run has a process of its own, and an address of its own."""

import asyncio
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from infra.agents.endpoint import Endpoint
from infra.agents.running import RunningAgent
from infra.agents.trial import try_agent
from infra.environments.trial import ROWS, Row
from infra.environments.workers import Workers
from infra.sandbox import Bubblewrap
from mcts_core.agents import AGENT, Outcome
from mcts_core.config import Config
from mcts_core.environment import Toolset
from mcts_core.search.episodes.agent import LOSSES

log = logging.getLogger("mcts_dpo")
# Unless the user has set them. These frameworks would else send every episode to their makers.
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


class AgentProcesses(Workers):
    """An `Agent`."""

    def __init__(self, config: Config, sandbox: Bubblewrap) -> None:
        variables = {name: os.environ.get(name, value) for name, value in NO_TELEMETRY.items()}
        # A proxy could not reach this machine's loopback, and would learn the addresses.
        direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
        variables |= {"no_proxy": direct, "NO_PROXY": direct} if direct != "*,127.0.0.1" else {}
        super().__init__(config, sandbox, {"agent": config.environment.agent}, variables)
        self._toolset = Toolset([], self.config.branching, reward_name=AGENT)
        self._endpoint: Endpoint | None = None
        self._starting = asyncio.Lock()
        self._trying = asyncio.Lock()
        self._is_tried = False
        self._reported: set[str] = set()

    async def toolsets(self) -> dict[str, Toolset]:
        """An agent offers the search no tools. This raises if its file cannot be loaded."""
        await self.ask_once("secrets")
        return {"": self._toolset}

    async def toolset(self, row: Mapping[str, Any], tried: bool = True) -> Toolset:
        if tried:
            await self.try_out([row])
        return self._toolset

    async def try_out(self, rows: Iterable[Row]) -> None:
        """Try the agent on the first of these rows, unless it has been tried, and act on what is found."""
        first = list(rows)[:ROWS]
        async with self._trying:
            if self._is_tried or not first:
                return
            found = await try_agent(lambda row: self.start(row, 0), first, self.config.branching != "never")
            self._is_tried = True
            self.places.fit(found.episode_bytes)
            if found.unrepeatable:
                self._toolset = replace(self._toolset, branching="never", repeats=False)
                log.warning("The agent is not branched, and gets whole episodes, because %s", found.unrepeatable)
            log.info(
                "The agent was tried without a model, and runs up to %d episodes at once, of about %.0f MB each%s. "
                "The run's settings choose temperature, top_p and seed, whatever it asks for",
                self.places.most,
                found.episode_bytes / 1e6,
                self.note_on_imports,
            )

    async def start(self, row: Mapping[str, Any], seed: int) -> RunningAgent:
        async with self._starting:
            if not self._endpoint:
                endpoint = Endpoint()
                await endpoint.start()
                self._endpoint = endpoint
        process = await self.open()
        try:
            process.secrets |= await process.ask("secrets")
        except BaseException:
            await process.erase()
            raise
        run = RunningAgent(process, self._endpoint)
        run.begin(row, seed)
        return run

    def report(self, outcome: Outcome) -> None:
        """Log the first failure of each kind. The round's figures count them all."""
        if outcome.failure and outcome.failure not in self._reported:
            self._reported.add(outcome.failure)
            log.warning("An episode gets no score, because %s. %s", LOSSES[outcome.failure], outcome.detail)

    async def stop_listening(self) -> None:
        if self._endpoint:
            await self._endpoint.close()
