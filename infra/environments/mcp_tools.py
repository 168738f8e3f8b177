"""The tools of MCP servers, inside the process of one episode. A server that is a command is started for each."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from mcts_core.environment import Message
from mcts_core.errors import MctsDpoError, PluginError

Server = str | list[str]  # a URL, or a command


class ToolError(Exception):
    """A tool has reported an error, which is for the model to read."""


class McpTools:
    def __init__(self, servers: Sequence[Server]) -> None:
        self._servers = servers
        self._connections = ExitStack()
        self.functions: dict[str, Callable[..., Any]] = {}
        """Each tool by its name, once `connect` has been called."""
        self.schemas: list[Message] = []
        self.has_effects_outside = False
        """Whether a call may change something that outlasts the episode, so that none may be made twice."""
        if servers:
            try:
                import mcp  # noqa: F401  (once, before the episodes' processes are forked)
            except ImportError:
                raise PluginError("environment.mcp needs the MCP SDK; in the project: pip install '.[mcp]'") from None

    def connect(self) -> None:
        """Connect to every server anew, and list its tools."""
        self.close()
        for server in self._servers:
            try:
                self._add(server)
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                if isinstance(server, str):  # it may be back for the stage's next attempt
                    raise MctsDpoError(f"cannot reach the MCP server {server}: {error}") from error
                raise PluginError(f"the MCP server `{' '.join(server)}` did not start: {error}") from None

    def _add(self, server: Server) -> None:
        from anyio.from_thread import start_blocking_portal
        from mcp import Client, StdioServerParameters

        portal = self._connections.enter_context(start_blocking_portal())
        if isinstance(server, str):
            unopened = Client(server)
        else:
            unopened = Client(StdioServerParameters(command=server[0], args=server[1:], env=dict(os.environ)))
        client = self._connections.enter_context(portal.wrap_async_context_manager(unopened))

        def call(name: str, /, **arguments: Any) -> list[Message]:
            return _content_of(portal.call(client.call_tool, name, arguments))

        pages = [portal.call(client.list_tools)]
        while pages[-1].next_cursor:
            pages.append(portal.call(functools.partial(client.list_tools, cursor=pages[-1].next_cursor)))
        for tool in (tool for page in pages for tool in page.tools):
            about = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            self.schemas.append({"type": "function", "function": about})
            self.functions[tool.name] = functools.partial(call, tool.name)
            self.has_effects_outside |= _has_effects_outside(tool.annotations, is_shared=isinstance(server, str))

    def close(self) -> None:
        self._connections.close()
        self.functions, self.schemas = {}, []


def _has_effects_outside(hints: Any, is_shared: bool) -> bool:
    """A server at a URL keeps what any episode does to it. One that an episode starts is gone with it."""
    if hints and hints.read_only_hint:
        return False
    return is_shared or bool(hints and (hints.destructive_hint or hints.open_world_hint))


def _content_of(result: Any) -> list[Message]:
    """A result's blocks as the parts of a message, with a line for each text."""
    if any(block.type in ("image", "audio") for block in result.content):
        return [{"type": "image"}]
    blocks = [getattr(block, "resource", block) for block in result.content]
    text = "\n".join(block.text if hasattr(block, "text") else str(block.uri) for block in blocks)
    if not blocks and result.structured_content is not None:
        text = json.dumps(result.structured_content, ensure_ascii=False)
    if result.is_error:
        raise ToolError(text)
    return [{"type": "text", "text": text}]
