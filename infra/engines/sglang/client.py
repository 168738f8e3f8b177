"""The SGLang engine, over its native HTTP API."""

import asyncio
import functools
import secrets
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any

from infra import models
from infra.engines.sglang.connection import Connection
from infra.engines.sglang.copies import Copies
from infra.engines.sglang.fleet import Fleet
from infra.engines.sglang.replica import Replica
from infra.processes.children import answers
from mcts_core.config import EngineConfig
from mcts_core.engine import (
    Alternative,
    Finish,
    Probe,
    Prover,
    Sample,
    Sampling,
    Tokens,
    Usage,
    check_tokens,
    shared_length,
    together,
)
from mcts_core.errors import EngineError, MctsDpoError, UserError
from mcts_core.seeds import derive_seed

ADAPTER_PREFIX = "mcts-dpo-"
SETTLING_SECONDS = 60
WORTH_WAITING = 16  # tokens that a request must stand to save before it waits for another's prefix


def _alternatives(meta: dict[str, Any]) -> list[list[Alternative]]:
    if "output_top_logprobs_idx_flat" not in meta:  # as when its rows differ in length
        return [[(entry[1], entry[0]) for entry in row] for row in meta["output_top_logprobs"]]
    flat = list(zip(meta["output_top_logprobs_idx_flat"], meta["output_top_logprobs_val_flat"], strict=True))
    width = meta["output_top_logprobs_shape"][1]
    return [flat[start : start + width] for start in range(0, len(flat), width)]


class SGLangEngine:
    def __init__(self, config: EngineConfig, fleet: Fleet | None = None) -> None:
        self.config, self.usage = config, Usage()
        self.fleet = None if config.urls else fleet or Fleet(config)
        self._connection = Connection(config.request_seconds, self.fleet)
        self._replicas: list[Replica] = []
        self._scoring: dict[str, list[tuple[Tokens, asyncio.Event]]] = {}
        self._provers: dict[tuple[str, int | None], Prover] = {}
        self._aborts: set[asyncio.Task[Any]] = set()
        self._unsettled: set[str] = set()  # the servers that may still work on a request which we have dropped
        self._version: str | None = None
        self._adapter: str | None = None
        self._vocabulary = 0
        self._end_tokens: set[int] = set()
        self._exact = False
        self.longest: int | None = None
        """The most tokens that a request may hold, which is a few less than the server's context."""

    @property
    def urls(self) -> list[str]:
        return self.fleet.urls if self.fleet else [url.rstrip("/") for url in self.config.urls]

    @property
    def capacity(self) -> int:
        """How many problems keep all replicas full. At any time, some of them wait for a grader."""
        return sum(replica.capacity for replica in self._replicas) * 3 // 2

    @property
    def looks_ahead(self) -> bool:
        """On a CPU, a sequence costs as much in a small batch as in a large one."""
        return not any(replica.is_on_cpu for replica in self._replicas)

    def spare_slot(self, affinity: str) -> AbstractAsyncContextManager[None]:
        return self._replica(affinity).spare_slot()

    async def sample(self, prefix: Tokens, draws: Sequence[Sampling], *, affinity: str = "") -> list[Sample]:
        check_tokens(prefix, [], self._vocabulary)
        replica = self._replica(affinity)
        if len(draws) > 1:  # copies of a cold prompt in one batch would each compute it
            await self._generate(replica, prefix, {"max_new_tokens": 0})
        return await together(self._draw(replica, prefix, draw) for draw in draws)

    async def _draw(self, replica: Replica, prefix: Tokens, draw: Sampling) -> Sample:
        parameters = {
            "max_new_tokens": draw.max_tokens,
            "temperature": draw.temperature,
            "top_p": draw.top_p,
            "top_k": draw.top_k or -1,
            "stop": list(draw.stop),
            "stop_token_ids": sorted(self._end_tokens),
        } | ({"sampling_seed": draw.seed} if replica.repeats else {})
        likeliest = {"top_logprobs_num": draw.alternatives, "return_flat_raw_output_top_logprobs": True}
        meta = await self._generate(
            replica, prefix, parameters, return_logprob=True, **(likeliest if draw.alternatives else {})
        )
        logprobs, tokens = ([entry[column] for entry in meta["output_token_logprobs"]] for column in (0, 1))
        self.usage.sampled += len(tokens)
        finish: Finish = "eos" if tokens[-1] in self._end_tokens else meta["finish_reason"]["type"]
        return Sample(tokens, logprobs, finish, _alternatives(meta) if draw.alternatives else [])

    async def score(self, prefix: Tokens, tokens: Tokens, *, affinity: str = "") -> list[float]:
        return await self._score(self._replica(affinity), prefix, tokens)

    async def _score(self, replica: Replica, prefix: Tokens, tokens: Tokens) -> list[float]:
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

    async def load_weights(self, folder: Path, probe: Probe | None = None, adapter: Path | None = None) -> None:
        self._vocabulary = models.read_config(folder)["vocab_size"]
        self._end_tokens = models.end_tokens(folder) | {models.load_tokenizer(folder).eos_token_id} - {None}
        # It follows from the weights, so that the shards of a search agree on it and load them once.
        version = await asyncio.to_thread(models.weights_fingerprint, folder)
        self._adapter = ADAPTER_PREFIX + models.weights_fingerprint(adapter) if adapter else None
        for url in await self.fleet.start_missing(folder) if self.fleet else ():
            await self._request(url, "/update_weight_version", {"new_version": version}, admin=True)
        if self.config.weights_dir and self.config.urls:
            await self._update_from_copy(Copies(self.config.weights_dir, self.config.urls), folder, version, adapter)
        else:
            await together(self._update(url, folder, version, adapter) for url in self.urls)
        self._version = version
        await self._find_replicas()
        await together(self._prove(replica, probe, adapter or folder) for replica in self._replicas)
        if self.config.urls:
            await self._check_logprobs_are_untempered()

    async def _prove(self, replica: Replica, probe: Probe | None, folder: Path) -> None:
        prover = self._provers.setdefault((replica.url, replica.rank), Prover(self.config.probe_tolerance))
        await prover.check(functools.partial(self._score, replica), probe, folder, self._exact)

    async def _update(self, url: str, folder: Path, version: str, adapter: Path | None) -> None:
        ours = self.fleet and self.fleet.at(url)
        try:
            if ours and not await asyncio.to_thread(answers, f"{url}/ready", 60):
                raise EngineError("SGLang has stopped answering")
            rested = self.fleet and url in self.fleet.resting
            if self.fleet and rested:
                await self._request(url, "/resume_memory_occupation", {}, admin=True)
                self.fleet.resting.remove(url)
            if rested or (await self._request(url, "/model_info"))["weight_version"] != version:
                await self._settle(url)
                body = {"model_path": str(folder), "weight_version": version, "flush_cache": True}
                await self._request(url, "/update_weights_from_disk", body, admin=True)
            await self._unload_adapters(url)
            if adapter:
                body = {"lora_name": self._adapter, "lora_path": str(adapter)}
                await self._request(url, "/load_lora_adapter", body, admin=True)
        except EngineError:
            if ours:  # it may be hung, and the next attempt can start another
                ours.stop()
            raise

    async def _unload_adapters(self, url: str) -> None:
        for card in (await self._request(url, "/v1/models"))["data"] if self.fleet and self.fleet.adapts else ():
            if card.get("parent"):
                await self._request(url, "/unload_lora_adapter", {"lora_name": card["id"]}, admin=True)

    async def _update_from_copy(self, copies: Copies, folder: Path, version: str, adapter: Path | None) -> None:
        served = await together(self._request(url, "/model_info") for url in self.urls)
        if all(info["weight_version"] == version for info in served):
            return
        copy = await asyncio.to_thread(copies.add, folder, version)
        await together(self._update(url, copy, version, adapter) for url in self.urls)
        # A failed update rolls back from the previous copy, so that is kept until now.
        for previous in {Path(info["model_path"]) for info in served} - {copy}:
            await asyncio.to_thread(copies.remove, previous)

    async def _find_replicas(self) -> None:
        self._replicas, self.longest = [], None
        for url in self.urls:
            info = await self._request(url, "/server_info")
            ranks = range(info["dp_size"]) if info["dp_size"] > 1 else [None]
            self._replicas += [Replica(url, rank, info, self.config.max_requests) for rank in ranks]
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
        if self.fleet and self.config.share_gpu:
            awake = [s.url for s in self.fleet.servers.values() if s.is_alive and s.url not in self.fleet.resting]
            await together(map(self._rest, awake))

    async def _rest(self, url: str) -> None:
        assert self.fleet is not None
        await self._settle(url)
        await self._unload_adapters(url)
        await self._request(url, "/release_memory_occupation", {}, admin=True)
        self.fleet.resting.add(url)

    async def _settle(self, url: str) -> None:
        """Wait until a server has dropped what we have. It dies if it must flush its cache while anything runs."""
        await asyncio.gather(*self._aborts, return_exceptions=True)
        if url in self._unsettled:
            await self._request(url, f"/flush_cache?timeout={SETTLING_SECONDS}", {}, admin=True)
            self._unsettled.discard(url)

    def _abort(self, url: str, name: str) -> None:
        """Tell a server to drop a request. By itself it takes seconds to notice that nobody waits for it."""

        async def abort() -> None:
            with suppress(MctsDpoError):  # whatever is wrong with the server, the next request will say
                await self._request(url, "/abort_request", {"rid": name}, admin=True)

        self._unsettled.add(url)
        self._aborts.add(task := asyncio.ensure_future(abort()))
        task.add_done_callback(self._aborts.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._aborts)
        if self.fleet and self.fleet.can_be_kept:
            with suppress(EngineError):
                await self.release()
                self.fleet.keep()
        if self.fleet:
            self.fleet.stop()
        await self._connection.close()

    def _replica(self, affinity: str) -> Replica:
        if not self._replicas:
            raise EngineError("the engine has no weights loaded")
        return self._replicas[derive_seed(affinity) % len(self._replicas)]

    async def _generate(self, replica: Replica, tokens: Tokens, parameters: dict[str, Any], **options: Any) -> Any:
        body = {"input_ids": tokens, "sampling_params": parameters, "rid": secrets.token_hex(16), **options}
        if replica.rank is not None:
            body["routed_dp_rank"] = replica.rank
        if self._adapter:
            body["lora_path"] = self._adapter
        async with replica.slot():
            try:
                with self.usage.busy:
                    meta = (await self._request(replica.url, "/generate", body))["meta_info"]
            except asyncio.CancelledError:
                self._abort(replica.url, body["rid"])
                raise
        if meta["finish_reason"]["type"] == "abort":  # which comes with status 200
            raise EngineError(f"SGLang at {replica.url} aborted a request: {meta['finish_reason'].get('message')}")
        if self._version and meta["weight_version"] != self._version:
            raise EngineError(f"SGLang at {replica.url} now serves other weights; a server can serve one run at a time")
        self.usage.prompt += meta["prompt_tokens"]
        self.usage.cached += meta["cached_tokens"]
        return meta

    async def _request(self, url: str, route: str, body: dict[str, Any] | None = None, admin: bool = False) -> Any:
        return await self._connection.request(url, route, body, admin)
