"""The SGLang engine, over its native HTTP API."""

import asyncio
import json
import logging
import os
import resource
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from filelock import FileLock

from infra import models
from infra.engines.sglang.server import Server
from infra.processes.children import answers, redact
from mcts_core.config import EngineConfig
from mcts_core.engine import (
    Finish,
    Probe,
    Sample,
    Sampling,
    Tokens,
    Usage,
    check_probe,
    check_tokens,
    shared_length,
    together,
)
from mcts_core.errors import EngineError, UserError
from mcts_core.seeds import derive_seed

log = logging.getLogger("mcts_dpo")
ATTEMPTS = 5
COPY_PREFIX = "mcts-dpo-"
KEEP_ALIVE_SECONDS = 3  # the server closes idle connections after five
WORTH_WAITING = 16  # tokens that a request must stand to save before it waits for another's prefix


@dataclass(frozen=True, slots=True)
class _Replica:
    """A cache of its own: one server, or one data-parallel rank of a server."""

    url: str
    rank: int | None
    slots: asyncio.Semaphore


def _allow_many_sockets() -> None:
    """Each request in flight is an open file, and eight replicas' worth pass the usual soft limit of 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class SGLangEngine:
    def __init__(self, config: EngineConfig) -> None:
        self.config, self.usage = config, Usage()
        self.server: Server | None = None
        self.urls = [url.rstrip("/") for url in config.urls]
        self._replicas: list[_Replica] = []
        self._session: aiohttp.ClientSession | None = None
        self._scoring: dict[str, list[tuple[Tokens, asyncio.Event]]] = {}
        self._version: str | None = None
        self._vocabulary = 0
        self._end_tokens: set[int] = set()
        self._released = self._exact = False
        self.longest: int | None = None
        """The most tokens that a request may hold, which is a few less than the server's context."""

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        check_tokens(prefix, [], self._vocabulary)
        replica = self._replica(affinity)
        if len(draws) > 1:  # copies of a cold prompt in one batch would each compute it
            await self._generate(replica, prefix, {"max_new_tokens": 0})
        return await together(self._draw(replica, prefix, draw) for draw in draws)

    async def _draw(self, replica: _Replica, prefix: Tokens, draw: Sampling) -> Sample:
        parameters = {
            "max_new_tokens": draw.max_tokens,
            "temperature": draw.temperature,
            "top_p": draw.top_p,
            "top_k": draw.top_k or -1,
            "stop": list(draw.stop),
            "stop_token_ids": sorted(self._end_tokens),
            "sampling_seed": draw.seed,
        }
        meta = await self._generate(
            replica, prefix, parameters, return_logprob=True, top_logprobs_num=draw.alternatives
        )
        logprobs, tokens = ([entry[column] for entry in meta["output_token_logprobs"]] for column in (0, 1))
        self.usage.sampled += len(tokens)
        finish: Finish = "eos" if tokens[-1] in self._end_tokens else meta["finish_reason"]["type"]
        likeliest = meta["output_top_logprobs"] if draw.alternatives else []
        return Sample(tokens, logprobs, finish, [[(entry[1], entry[0]) for entry in row] for row in likeliest])

    async def score(self, prefix: Tokens, tokens: Tokens, *, affinity: str = "") -> list[float]:
        return await self._score(self._replica(affinity), prefix, tokens)

    async def _score(self, replica: _Replica, prefix: Tokens, tokens: Tokens) -> list[float]:
        check_tokens(prefix, tokens, self._vocabulary)
        # The cache is used only up to `logprob_start_len`, and the first entry from there is empty.
        options = {"return_logprob": True, "logprob_start_len": len(prefix) - 1}
        meta = await self._generate(replica, prefix + tokens, {"max_new_tokens": 0}, **options)
        return [entry[0] for entry in meta["input_token_logprobs"][1:]]

    async def score_next(self, prefix: Tokens, candidates: Tokens, *, affinity: str = "") -> list[float]:
        check_tokens(prefix, candidates, self._vocabulary)
        # Siblings are judged together, and their prompts differ only at the end: let the first fill the cache.
        running, mine = self._scoring.setdefault(affinity, []), (prefix, asyncio.Event())
        ahead = running[0] if running and shared_length(running[0][0], prefix) >= WORTH_WAITING else None
        running.append(mine)
        try:
            if ahead:
                await ahead[1].wait()
            options = {"return_logprob": True, "token_ids_logprob": candidates}
            meta = await self._generate(self._replica(affinity), prefix, {"max_new_tokens": 0}, **options)
        finally:
            mine[1].set()
            running.remove(mine)
            if not running:
                del self._scoring[affinity]
        return [entry[0] for entry in meta["output_token_ids_logprobs"][0]]

    async def load_weights(self, folder: Path, probe: Probe | None = None) -> None:
        self._vocabulary = models.read_config(folder)["vocab_size"]
        self._end_tokens = models.end_tokens(folder) | {models.load_tokenizer(folder).eos_token_id} - {None}
        self._version = None
        if not self.config.urls and (self.server is None or self.server.child.exit_code is not None):
            await self._start(folder)
        else:
            try:
                await self._update(folder)
            except EngineError:
                if self.server:  # it may be hung, and the next attempt can start another
                    self.server.child.stop()
                raise
        await self._find_replicas()
        if probe:
            for replica in self._replicas:
                served = await self._score(replica, probe.tokens[:1], probe.tokens[1:])
                check_probe(probe, served, folder, exact=self._exact, tolerance=self.config.probe_tolerance)
        if self.config.urls:
            await self._check_logprobs_are_untempered()

    async def _start(self, folder: Path) -> None:
        if self.server:
            self.server.child.stop()
        self.server, self._released = Server(self.config, folder), False
        self.urls, child = [self.server.url], self.server.child
        log.info("Starting SGLang; its log is %s", child.log)
        await asyncio.to_thread(
            child.wait_until_answers, f"{self.server.url}/ready", "SGLang", self.config.start_seconds
        )

    async def _update(self, folder: Path) -> None:
        """The version follows from the weights, so that the shards of a search agree on it and load them once."""
        version = await asyncio.to_thread(models.weights_fingerprint, folder)
        if self.server and not await asyncio.to_thread(answers, f"{self.server.url}/ready", 60):
            raise EngineError("SGLang has stopped answering")
        resumed, self._released = self._released, False
        if resumed:
            await self._request(self.urls[0], "/resume_memory_occupation", {}, admin=True)
        stale = [
            url
            for url in self.urls
            if resumed or (await self._request(url, "/model_info"))["weight_version"] != version
        ]
        if stale:
            path = await asyncio.to_thread(self._share, folder, version)
            body = {"model_path": str(path), "weight_version": version, "flush_cache": True}
            await together(self._request(url, "/update_weights_from_disk", body, admin=True) for url in stale)
            # A failed update rolls back from the previous copy, so that is kept until now.
            for old in {*path.parent.glob(f"{COPY_PREFIX}*")} - {path} if path != folder else ():
                shutil.rmtree(old, ignore_errors=True)
        self._version = version

    def _share(self, folder: Path, version: str) -> Path:
        if not self.config.weights_dir or not self.config.urls:
            return folder
        copy = Path(self.config.weights_dir).absolute() / f"{COPY_PREFIX}{version}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_name(".lock")):
            if not copy.exists():
                shutil.copytree(folder, copy.with_name(".partial"), dirs_exist_ok=True).rename(copy)
        return copy

    async def _find_replicas(self) -> None:
        self._replicas, self.longest = [], None
        for url in self.urls:
            info = await self._request(url, "/server_info")
            ranks = range(info["dp_size"]) if info["dp_size"] > 1 else [None]
            self._replicas += [_Replica(url, rank, asyncio.Semaphore(self.config.max_requests)) for rank in ranks]
            self.longest = min(filter(None, (self.longest, info.get("max_req_input_len"))), default=None)
            self._exact = info.get("dtype") == "float32"

    async def _check_logprobs_are_untempered(self) -> None:
        prefix = [3, 4, 5]
        for replica in self._replicas:
            sample = await self._draw(replica, prefix, Sampling(seed=0, max_tokens=1, temperature=0.1))
            if abs(sample.logprobs[0] - (await self._score(replica, prefix, sample.tokens))[0]) > 0.1:
                raise UserError(
                    f"the SGLang server at {replica.url} scales log-probabilities by the temperature; "
                    "start it with SGLANG_RETURN_ORIGINAL_LOGPROB=1"
                )

    async def release(self) -> None:
        if self.server and self.config.share_gpu and not self._released and self.server.child.exit_code is None:
            await self._request(self.server.url, "/release_memory_occupation", {}, admin=True)
            self._released = True

    async def close(self) -> None:
        if self._session:
            await self._session.close()
        if self.server:
            self.server.child.stop()

    def _replica(self, affinity: str) -> _Replica:
        if not self._replicas:
            raise EngineError("the engine has no weights loaded")
        return self._replicas[derive_seed(affinity) % len(self._replicas)]

    async def _generate(self, replica: _Replica, tokens: Tokens, parameters: dict[str, Any], **options: Any) -> Any:
        body = {"input_ids": tokens, "sampling_params": parameters, **options}
        if replica.rank is not None:
            body["routed_dp_rank"] = replica.rank
        async with replica.slots:
            meta = (await self._request(replica.url, "/generate", body))["meta_info"]
        if meta["finish_reason"]["type"] == "abort":  # which comes with status 200
            raise EngineError(f"SGLang at {replica.url} aborted a request: {meta['finish_reason'].get('message')}")
        if self._version and meta["weight_version"] != self._version:
            raise EngineError(f"SGLang at {replica.url} now serves other weights; a server can serve one run at a time")
        self.usage.prompt += meta["prompt_tokens"]
        self.usage.cached += meta["cached_tokens"]
        return meta

    async def _request(self, url: str, route: str, body: dict[str, Any] | None = None, admin: bool = False) -> Any:
        if self._session is None:
            _allow_many_sockets()
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS)
            timeout = aiohttp.ClientTimeout(total=self.config.request_seconds, sock_connect=30)
            self._session = aiohttp.ClientSession(connector=connector, timeout=timeout)
        variable = "SGLANG_ADMIN_API_KEY" if admin else "SGLANG_API_KEY"
        key = self.server.admin_key if self.server and admin else os.environ.get(variable)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        method, cause = "GET" if body is None else "POST", ""
        for attempt in range(ATTEMPTS):
            try:
                async with self._session.request(method, url + route, json=body, headers=headers) as reply:
                    text = await reply.text()
            except aiohttp.ClientError as error:
                cause = type(error).__name__
            except TimeoutError:
                if self.server:  # it is hung, and the next attempt can start another
                    self.server.child.stop()
                raise EngineError(f"SGLang at {url} did not answer within engine.request_seconds") from None
            else:
                if reply.status == 200:
                    return json.loads(text)
                cause = f"status {reply.status}, {redact(text[:500])}"
                if reply.status in (401, 403):
                    raise UserError(f"SGLang at {url} refused {route}; set {variable} to the key it was started with")
                if "maximum context length" in text:
                    raise UserError(f"SGLang's context is shorter than prompt.max_tokens: {text[:300]}")
                if reply.status < 500:
                    break
            if self.server and self.server.child.exit_code is not None:
                raise EngineError(f"SGLang died. The end of {self.server.child.log}:\n{self.server.child.tail()}")
            await asyncio.sleep(0.1 * 3**attempt)
        raise EngineError(f"SGLang at {url} failed on {route}: {cause}")
