"""An agent of the OpenAI Agents SDK, whose tools come from an MCP server."""

import sys
from pathlib import Path

from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, OpenAIChatCompletionsModel, RunConfig, Runner
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI

SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("calculator_server.py"))]}


async def solve(row, base_url):
    model = OpenAIChatCompletionsModel("policy", AsyncOpenAI(base_url=base_url, api_key="none"))
    async with MCPServerStdio(SERVER, client_session_timeout_seconds=120) as calculator:
        agent = Agent("solver", instructions="Use the calculator.", model=model, mcp_servers=[calculator])
        try:
            result = await Runner.run(agent, row["question"], run_config=RunConfig(tracing_disabled=True))
        except (MaxTurnsExceeded, ModelBehaviorError):  # the model's own faults earn a low reward; a crash earns none
            return False
    return result.final_output
