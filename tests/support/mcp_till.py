"""An MCP server with a state. With a port as its argument, it serves HTTP."""

import os
import sys

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel

server, amounts = MCPServer("till", log_level="ERROR"), []


class Coin(BaseModel):
    worth: int


@server.tool(annotations=ToolAnnotations(destructive_hint=True) if os.environ.get("TILL_IS_REAL") else None)
def add(amount: int) -> int:
    """Adds an amount, and returns the total."""
    amounts.append(amount)
    return sum(amounts)


@server.tool()
def weigh(coin: Coin) -> str:
    """Refuses."""
    raise ToolError(f"no coin is worth {coin.worth}")


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
