"""Waiting out a service that is busy or down."""

import errno
import re
import socket
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import tenacity

from mcts_core.errors import MctsDpoError

MAX_WAIT_SECONDS = 120
OUT_OF_CREDIT = "insufficient_quota"  # which comes with the status of a rate limit, and does not pass
_DOWN = (429, 502, 503, 504)
_LOST = re.compile(
    "Connect(?:ion|or)?(?:Error|Closed|Timeout)|Disconnect|RateLimit|NetworkError|RemoteProtocol|ClientPayload"
)
_GAVE_UP = re.compile("(?:Read|Write|Pool|Server|API)Timeout")
_NO_ROUTE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN, errno.ETIMEDOUT)
Result = TypeVar("Result")


class BusyError(Exception):
    """The same call may succeed later."""

    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.seconds = float(retry_after) if re.fullmatch(r"[0-9]+\.?[0-9]*", retry_after) else 0.0


def is_busy(status: object) -> bool:
    return isinstance(status, int) and (500 <= status < 600 or status in (408, 409, 429))


def is_outage(error: BaseException) -> bool:
    """Whether a client, of whichever library, has lost its connection, or found its server busy or down."""
    if OUT_OF_CREDIT in str(error):
        return False
    if any(status in _DOWN for status in _statuses(error)):
        return True
    if isinstance(error, ConnectionError | socket.gaierror) or any(map(_LOST.search, _kinds(error))):
        return True
    if isinstance(error, OSError) and error.errno in _NO_ROUTE:
        return True
    cause = error.__cause__ or getattr(error, "reason", None)  # urllib keeps it there
    return isinstance(cause, BaseException) and is_outage(cause)


def may_be_outage(error: BaseException) -> bool:
    """`is_outage`, or a timeout or any error of a server, which a request can also bring on itself."""
    doubtful = any(map(is_busy, _statuses(error))) or any("Timeout" in kind for kind in _kinds(error))
    return is_outage(error) or (doubtful and OUT_OF_CREDIT not in str(error))


def is_failure_of_a_service(error: BaseException) -> bool:
    """`is_outage`, a client that has given up waiting, or an account with no credit. A tool's caller causes none."""
    gave_up = any(map(_GAVE_UP.search, _kinds(error))) or isinstance(getattr(error, "reason", None), TimeoutError)
    return is_outage(error) or gave_up or OUT_OF_CREDIT in str(error)


def _statuses(error: BaseException) -> list[object]:
    holders = (error, getattr(error, "response", None))
    return [getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code")]


def _kinds(error: BaseException) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]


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
