"""Structured replies from an OpenAI-compatible endpoint, within its rate limits."""

import asyncio
import json
import os
import random
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from infra.processes import redact
from mcts_core.config.practice import PracticeConfig
from mcts_core.errors import MctsDpoError, UserError

MAX_WAIT_SECONDS = 120
CHARS_PER_TOKEN = 3  # a cautious guess, corrected by the usage that each reply reports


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


def _read(text: str) -> Reply:
    try:
        body = json.loads(text)
        usage = body.get("usage") if isinstance(body.get("usage"), dict) else {}
        return Reply(str(body["choices"][0]["message"]["content"]), str(body.get("id", "")), usage)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return Reply()


class ChatEndpoint:
    def __init__(self, config: PracticeConfig) -> None:
        self.config = config
        self.limiter = RateLimiter(config.requests_per_minute, config.tokens_per_minute)

    async def ask(self, prompt: str, schema: dict[str, Any], seed: int) -> Reply:
        config, key = self.config, os.environ.get("OPENAI_API_KEY")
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
        url, headers = (
            f"{config.endpoint.rstrip('/')}/chat/completions",
            {"Authorization": f"Bearer {key}"} if key else {},
        )
        timeout = aiohttp.ClientTimeout(total=config.request_seconds)
        for attempt in range(config.retries + 1):
            entry = await self.limiter.admit(len(prompt) // CHARS_PER_TOKEN + config.reply_tokens)
            wait = config.retry_seconds * 2**attempt * random.uniform(1, 1.25)
            try:
                async with aiohttp.request("POST", url, json=body, headers=headers, timeout=timeout) as response:
                    text = await response.text(errors="replace")
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = type(error).__name__
            else:
                if response.status == 200:
                    reply = _read(text)
                    entry[1] = used if isinstance(used := reply.usage.get("total_tokens"), int) else entry[1]
                    return reply
                cause, asked = (
                    f"status {response.status}, {redact(text)[:300]}",
                    response.headers.get("Retry-After", ""),
                )
                if response.status < 500 and response.status not in (408, 409, 429):
                    raise UserError(
                        f"{url} refused the request ({cause}); check the address, the model and OPENAI_API_KEY"
                    )
                wait = max(wait, float(asked)) if asked.replace(".", "", 1).isdigit() else wait
            if attempt < config.retries:
                await asyncio.sleep(min(wait, MAX_WAIT_SECONDS))
        raise MctsDpoError(
            f"{url} did not answer after {config.retries + 1} tries ({cause}); replies so far are stored"
        )
