"""HTTP requests to SGLang servers: keys, retries, and errors that name their cause."""

import asyncio
import os
from typing import Any

import aiohttp
import pydantic_core

from infra.engines.sglang.fleet import Fleet
from infra.machine.allocator import collect_rarely
from infra.processes.children import allow_many_files, redact
from mcts_core.errors import EngineError, UserError

ATTEMPTS = 5
KEEP_ALIVE_SECONDS = 3  # the server closes idle connections after five


class Connection:
    def __init__(self, seconds: float, fleet: Fleet | None) -> None:
        self._seconds, self._fleet = seconds, fleet
        self._session: aiohttp.ClientSession | None = None

    async def request(self, url: str, route: str, body: dict[str, Any] | None = None, admin: bool = False) -> Any:
        if self._session is None:
            allow_many_files()
            collect_rarely()
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS)
            timeout = aiohttp.ClientTimeout(total=self._seconds, sock_connect=30)
            self._session = aiohttp.ClientSession(connector=connector, timeout=timeout)
        variable, ours = "SGLANG_ADMIN_API_KEY" if admin else "SGLANG_API_KEY", self._fleet and self._fleet.at(url)
        key = os.environ.get(variable)
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        method, data = ("GET", None) if body is None else ("POST", pydantic_core.to_json(body))
        cause = ""
        for attempt in range(ATTEMPTS):
            try:
                async with self._session.request(method, url + route, data=data, headers=headers) as reply:
                    content = await reply.read()
            except aiohttp.ClientError as error:
                cause = type(error).__name__
            except TimeoutError:
                if ours:  # it is hung, and the next attempt can start another
                    ours.stop()
                raise EngineError(f"SGLang at {url} did not answer within engine.request_seconds") from None
            else:
                if reply.status == 200:
                    return pydantic_core.from_json(content) if reply.content_type == "application/json" else None
                text = content.decode(errors="replace")
                cause = f"status {reply.status}, {redact(text[:500])}"
                if reply.status in (401, 403):
                    raise UserError(f"SGLang at {url} refused {route}; set {variable} to the key it was started with")
                if "maximum context length" in text:
                    raise UserError(f"SGLang's context is shorter than prompt.max_tokens: {text[:300]}")
                if reply.status < 500 and "Duplicate request" not in text:  # an attempt that broke off may still run
                    break
            if ours and not ours.is_alive:
                raise EngineError(f"SGLang died. The end of {ours.log}:\n{ours.tail()}")
            await asyncio.sleep(0.1 * 3**attempt)
        raise EngineError(f"SGLang at {url} failed on {route}: {cause}")

    async def close(self) -> None:
        if self._session:
            await self._session.close()
