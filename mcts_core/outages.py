"""Waiting out a service that is busy or down."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import tenacity

from mcts_core.errors import MctsDpoError

MAX_WAIT_SECONDS = 120
Result = TypeVar("Result")


class BusyError(Exception):
    """The same call may succeed later."""

    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.seconds = float(retry_after) if re.fullmatch(r"[0-9]+\.?[0-9]*", retry_after) else 0.0


def is_busy(status: object) -> bool:
    return isinstance(status, int) and (500 <= status < 600 or status in (408, 409, 429))


async def wait_out(call: Callable[[], Awaitable[Result]], name: str, retries: int, first_wait: float) -> Result:
    """Each wait is twice the last, or as long as the service has asked for."""
    backoff = tenacity.wait_exponential(first_wait) + tenacity.wait_random(0, first_wait / 4)

    def wait(state: Any) -> float:
        return float(min(max(backoff(state), state.outcome.exception().seconds), MAX_WAIT_SECONDS))

    async def attempt() -> Result:
        return await call()

    retry, stop = tenacity.retry_if_exception_type(BusyError), tenacity.stop_after_attempt(retries + 1)
    try:
        return await tenacity.AsyncRetrying(retry=retry, stop=stop, wait=wait, reraise=True)(attempt)
    except BusyError as cause:
        raise MctsDpoError(
            f"{name} did not answer after {retries + 1} tries ({cause}); replies so far are stored"
        ) from None
