"""Structured replies from an OpenAI-compatible endpoint, within its rate limits."""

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
import tenacity

from infra.processes.children import redact
from mcts_core.config.practice import PracticeConfig
from mcts_core.errors import MctsDpoError, UserError

MAX_WAIT_SECONDS = 120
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


class _BusyError(Exception):
    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.seconds = float(retry_after) if re.fullmatch(r"[0-9]+\.?[0-9]*", retry_after) else 0.0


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
        return Reply(
            str(choice["message"]["content"]), str(body.get("id", "")), usage, str(choice.get("finish_reason"))
        )
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        # A proxy's page for maintenance, say. The model has not answered, so no attempt is used up.
        raise _BusyError(f"status 200 with no chat completion, {redact(text)[:100]}") from None


def _proxy_for(url: str) -> str | None:
    place = urlsplit(url)
    direct = place.hostname in ("127.0.0.1", "localhost", "::1") or proxy_bypass(place.hostname or "")
    return None if direct else getproxies().get(place.scheme)


class ChatEndpoint:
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
        backoff = tenacity.wait_exponential(config.retry_seconds) + tenacity.wait_random(0, config.retry_seconds / 4)

        def wait(state: Any) -> float:
            return float(min(max(backoff(state), state.outcome.exception().seconds), MAX_WAIT_SECONDS))

        retry, stop = tenacity.retry_if_exception_type(_BusyError), tenacity.stop_after_attempt(config.retries + 1)
        try:
            retrying = tenacity.AsyncRetrying(retry=retry, stop=stop, wait=wait, reraise=True)
            return await retrying(self._post, body, len(prompt) // CHARS_PER_TOKEN + config.reply_tokens)
        except _BusyError as cause:
            raise MctsDpoError(
                f"{config.endpoint} did not answer after {config.retries + 1} tries ({cause}); "
                "replies so far are stored"
            ) from None

    async def _post(self, body: dict[str, Any], tokens: int) -> Reply:
        url, key = f"{self.config.endpoint.rstrip('/')}/chat/completions", os.environ.get("OPENAI_API_KEY")
        headers, timeout = (
            {"Authorization": f"Bearer {key}"} if key else {},
            aiohttp.ClientTimeout(self.config.request_seconds),
        )
        entry = await self.limiter.admit(tokens)
        try:
            async with aiohttp.request(
                "POST", url, json=body, headers=headers, timeout=timeout, proxy=_proxy_for(url)
            ) as response:
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _BusyError(type(error).__name__) from None
        if (status := _status_of(text, response.status)) == 200:
            reply = _read(text)
            used = reply.usage.get("total_tokens")
            entry[1] = used if isinstance(used, int) else entry[1]
            return reply
        cause = f"status {status}, {redact(text)[:300]}"
        if status >= 500 or status in (408, 409, 429):
            raise _BusyError(cause, response.headers.get("Retry-After", ""))
        if status in (400, 403) and _FILTERED.search(text):
            return Reply(finish="content_filter")
        raise UserError(f"{url} refused the request ({cause}); check the address, the model and OPENAI_API_KEY")
