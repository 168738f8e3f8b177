"""Replies from an OpenAI-compatible endpoint, within its rate limits."""

import asyncio
import json
import os
import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from infra.processes.children import redact
from mcts_core.config.practice import PracticeConfig
from mcts_core.errors import RefusedRequestError, UserError
from mcts_core.outages import OUT_OF_CREDIT, BusyError, is_busy, wait_out

CHARS_PER_TOKEN = 3  # a cautious guess, corrected by the usage that each reply reports
_FILTERED = re.compile("content.?(?:filter|policy|management)|moderation|invalid_prompt", re.IGNORECASE)


class RateLimiter:
    """Keeps both limits over every window of `period` seconds."""

    def __init__(self, requests: int, tokens: int, period: float = 60) -> None:
        self.requests, self.tokens, self.period = requests, tokens, period
        self._sent: deque[list[float]] = deque()
        self._turn = asyncio.Lock()

    async def admit(self, tokens: int) -> list[float]:
        """Wait for room. Returns [time, tokens], whose second item the caller may correct."""
        async with self._turn:
            while True:
                while self._sent and self._sent[0][0] <= time.monotonic() - self.period:
                    self._sent.popleft()
                spent = sum(entry[1] for entry in self._sent)
                if not self._sent or (len(self._sent) < self.requests and spent + tokens <= self.tokens):
                    self._sent.append([time.monotonic(), tokens])
                    return self._sent[-1]
                await asyncio.sleep(min(1, self._sent[0][0] + self.period - time.monotonic()))


@dataclass(frozen=True)
class Reply:
    content: str = ""
    id: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    finish: str = ""
    """`length` if it was cut at the token limit, and `content_filter` if the server would not answer this prompt."""


def _status_of(text: str, status: int) -> int:
    """Some gateways answer 200, with the error in the body."""
    with suppress(ValueError, AttributeError, RecursionError):
        if status == 200 and (error := json.loads(text).get("error")):
            code = error.get("code") if isinstance(error, dict) else None
            guessed = 400 if _FILTERED.search(text) else 500
            return code if isinstance(code, int) and code >= 400 else guessed
    return status


def _read(text: str) -> Reply:
    try:
        body = json.loads(text)
        usage, choice = body.get("usage") if isinstance(body.get("usage"), dict) else {}, body["choices"][0]
        content = choice["message"].get("content") or ""
        said = content if isinstance(content, str) else "".join(p["text"] for p in content if p["type"] == "text")
        return Reply(said, str(body.get("id", "")), usage, str(choice.get("finish_reason")))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        # A proxy's page for maintenance, say. The model has not answered, so no attempt is used up.
        raise BusyError(f"status 200 with no chat completion, {redact(text)[:100]}") from None


def _proxy_for(url: str) -> str | None:
    place = urlsplit(url)
    direct = place.hostname in ("127.0.0.1", "localhost", "::1") or proxy_bypass(place.hostname or "")
    return None if direct else getproxies().get(place.scheme)


async def complete(endpoint: str, body: dict[str, Any], seconds: float) -> Reply:
    """One request. It raises `BusyError` where another try may do better."""
    url, key = f"{endpoint.rstrip('/')}/chat/completions", os.environ.get("OPENAI_API_KEY")
    headers, timeout = {"Authorization": f"Bearer {key}"} if key else {}, aiohttp.ClientTimeout(seconds)
    try:
        async with aiohttp.request(
            "POST", url, json=body, headers=headers, timeout=timeout, proxy=_proxy_for(url)
        ) as response:
            text = await response.text(errors="replace")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BusyError(type(error).__name__) from None
    if (status := _status_of(text, response.status)) == 200:
        return _read(text)
    cause = f"status {status}, {redact(text)[:300]}"
    if OUT_OF_CREDIT in text:
        raise UserError(f"{url} says that the account of OPENAI_API_KEY is out of credit ({cause})")
    if is_busy(status):
        raise BusyError(cause, response.headers.get("Retry-After", ""))
    if status in (400, 403) and _FILTERED.search(text):
        return Reply(finish="content_filter")
    if status in (400, 413, 422):
        raise RefusedRequestError(f"{url} refused the request ({cause}); check the model, and the request's options")
    raise UserError(f"{url} refused the request ({cause}); check the address, the model and OPENAI_API_KEY")


class ChatEndpoint:
    """For replies of a given form, paced to stay within the limits."""

    def __init__(self, config: PracticeConfig) -> None:
        self.config = config
        self.limiter = RateLimiter(config.requests_per_minute, config.tokens_per_minute)

    async def ask(self, prompt: str, schema: dict[str, Any], seed: int) -> Reply:
        config = self.config
        body = {
            "model": config.model,
            "messages": [{"role": "user", "content": prompt}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "tests", "strict": True, "schema": schema},
            },
            "max_completion_tokens": config.reply_tokens,
            "temperature": config.temperature,
            "seed": seed % 2**31,
        }

        async def attempt() -> Reply:
            entry = await self.limiter.admit(len(prompt) // CHARS_PER_TOKEN + config.reply_tokens)
            reply = await complete(config.endpoint, body, config.request_seconds)
            used = reply.usage.get("total_tokens")
            entry[1] = used if isinstance(used, int) else entry[1]
            return reply

        return await wait_out(attempt, config.endpoint, config.retries, config.retry_seconds)
