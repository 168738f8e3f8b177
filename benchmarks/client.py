"""How many tokens a search takes in from SGLang for a second of its own CPU, against a stub that answers at once."""

import argparse
import asyncio
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from aiohttp import web

from benchmarks.table import publish
from flows.recipes.configuring import load_config
from infra import models
from infra.engines.sglang.client import SGLangEngine
from infra.processes.children import answers, free_port
from infra.workbench import Workbench
from mcts_core import records
from mcts_core.config import TinyModelConfig
from mcts_core.engine import Sampling, for_each
from mcts_core.problems.generators import generate
from mcts_core.problems.types import Problem

TOKENS, ALTERNATIVES, REQUESTS = 256, 4, 3000


def _reply(version: str, count: int) -> bytes:
    """As SGLang writes it, with every digit of a float32."""
    rng = random.Random(count)
    rows = [
        sorted(((-4 * rng.random(), t) for t in rng.sample(range(40, 90), ALTERNATIVES)), reverse=True)
        for _ in range(count)
    ]
    meta = {"finish_reason": {"type": "length"}, "weight_version": version, "prompt_tokens": 100, "cached_tokens": 0}
    meta |= {
        "output_token_logprobs": [[*row[0], None] for row in rows],
        "input_token_logprobs": [[None, 0, None], [*rows[0][0], None]],
        "output_top_logprobs_val_flat": [logprob for row in rows for logprob, _ in row],
        "output_top_logprobs_idx_flat": [token for row in rows for _, token in row],
        "output_top_logprobs_shape": [count, ALTERNATIVES],
    }
    return json.dumps({"text": "x" * 4 * count, "output_ids": [row[0][1] for row in rows], "meta_info": meta}).encode()


def serve(port: int, version: str) -> None:
    replies = {count: _reply(version, count) for count in range(1, TOKENS + 1)}

    async def answer(request: web.Request) -> web.Response:
        if request.path != "/generate":
            return web.json_response({"weight_version": version, "dp_size": 1})
        return web.Response(body=replies[(await request.json())["sampling_params"]["max_new_tokens"] or 1])

    application = web.Application()
    application.router.add_route("*", "/{route}", answer)
    web.run_app(application, host="127.0.0.1", port=port, print=None, access_log=None, backlog=1024)


def client(url: str, model: Path) -> tuple[int, float]:
    """Tokens, and this process's CPU seconds."""

    async def work() -> tuple[int, float]:
        engine = SGLangEngine(load_config("smoke", [f"engine.urls={url}"]).engine)
        await engine.load_weights(model)
        draw, started = Sampling(0, TOKENS, 0, alternatives=ALTERNATIVES), time.process_time()
        await for_each(range(REQUESTS), lambda _: engine.sample([5] * 100, [draw]), 128)
        await engine.close()
        return engine.usage.sampled, time.process_time() - started

    return asyncio.run(work())


def whole_search(url: str, model: Path) -> tuple[int, float]:
    """The same, with `repair` growing trees of the replies, and each tree turned into its stored form."""
    settings = [f"engine.urls={url}", "search={strategy: repair, judge: {kind: outcome}}"]
    config = load_config("smoke", [*settings, f"prompt.response_tokens={TOKENS}"])
    with Workbench(config) as bench:
        searcher = bench.searcher(bench.serve(model), models.load_prompter(model, config.prompt), config.search.judge)

        async def grow(problem: Problem) -> None:
            records.dump(await searcher.for_training(problem, bench.grader, 0))

        problems, started = list(generate("arithmetic", REQUESTS // 6, 0, "train")), time.process_time()
        bench.wait(for_each(problems, grow, 128))
        return searcher.engine.usage.sampled, time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2, help="clients side by side, as the shards of a search are")
    count, port, spawning = parser.parse_args().processes, free_port(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(count, spawning) as pool:
        model, url = Path(scratch), f"http://127.0.0.1:{port}"
        models.build_tiny_model(model, TinyModelConfig(), 0)
        stub = spawning.Process(target=serve, args=(port, models.weights_fingerprint(model)), daemon=True)
        stub.start()
        while not answers(f"{url}/ready"):
            time.sleep(0.2)
        alone, searching = (pool.submit(work, url, model).result() for work in (client, whole_search))
        together = list(pool.map(client, [url] * count, [model] * count))
        stub.kill()
    figures = {"tokens_per_cpu_second": alone[0] / alone[1], "in_a_whole_search": searching[0] / searching[1]}
    publish(figures | {f"sum_over_{count}_processes": sum(tokens / seconds for tokens, seconds in together)})


if __name__ == "__main__":
    main()
