"""Sending our log to the console and to the current flow run's page."""

import contextvars
import logging

from prefect import runtime
from prefect.logging.handlers import APILogHandler

from infra.machine.home import set_default_environment
from infra.machine.progress import log_to_console
from infra.processes.children import redact

log = logging.getLogger("mcts_dpo")


class _FlowHandler(APILogHandler):
    """On another thread than the flow's, Prefect would not know the server's address, and would start a second one."""

    def __init__(self) -> None:
        super().__init__()
        self._context = contextvars.copy_context()

    def emit(self, record: logging.LogRecord) -> None:
        self._context.copy().run(super().emit, record)


def attach_logging() -> None:
    set_default_environment()
    log_to_console()
    flow_run = runtime.flow_run.id

    def stamp(record: logging.LogRecord) -> bool:
        """Prefect knows the flow run only on the flow's own thread, and only until the flow ends."""
        record.flow_run_id, record.msg, record.args = runtime.flow_run.id or flow_run, redact(record.getMessage()), None
        return runtime.flow_run.id is not None or record.threadName != "MainThread"

    handler = _FlowHandler()
    handler.addFilter(stamp)
    log.handlers = [*(other for other in log.handlers if not isinstance(other, APILogHandler)), handler]
