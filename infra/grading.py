"""A grader with what it needs from outside: the sandbox, and a judge's endpoint."""

from typing import Any

from infra.sandbox import Bubblewrap
from mcts_core.config import GradingConfig
from mcts_core.grading.grader import Grader


async def _chat(endpoint: str, body: dict[str, Any], seconds: float) -> str:
    from infra.data.chat_endpoint import complete

    reply = await complete(endpoint, body, seconds)
    return "" if reply.finish == "length" else reply.content  # a cut-off reply may end in a score that it only weighs


def open_grader(config: GradingConfig, workers: int = 2, sandbox: Bubblewrap | None = None) -> Grader:
    return Grader(config, workers, sandbox or Bubblewrap(config.sandbox), _chat)
