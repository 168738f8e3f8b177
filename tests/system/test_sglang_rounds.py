import asyncio
import json
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from flows.recipes.configuring import load_config
from infra import models
from infra.engines.sglang.client import SGLangEngine
from infra.runs.record import RunRecord
from infra.workbench import Workbench
from mcts_core.config import EngineConfig, GradingConfig, JudgeConfig, TinyModelConfig
from mcts_core.engine import for_each, shared_length
from mcts_core.errors import EngineError
from mcts_core.grading.grader import Grader
from mcts_core.problems.generators import generate
from mcts_core.problems.types import Question
from mcts_core.search.judges.judge import Attempt
from tests.support.families import as_published, with_image_processor, with_vision_tower
from tests.support.learning import assert_learned
from tests.support.models import plain_logprobs, saved
from tests.support.needs import ROOT
from tests.support.runs import BIN, MARK, command, do, marked_processes, opened
from tests.support.scripted import searcher_for
from tests.support.services import sglang_command, wait_for

pytestmark = pytest.mark.slow
TREES = "partial/0001/search/*/trees/[0-9]*"


def test_two_rounds_through_a_server_of_our_own_that_dies_once_mid_search(warmed, prefect_url, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    monkeypatch.setenv(MARK, str(warmed))
    settings = [f"engine.command={json.dumps(sglang_command())}", "engine.problems_in_flight=2", "search.problems=16"]
    settings += ["flow.retry_seconds=0", "tracking.enabled=false", "train.learning_rate=1e-3"]
    with psutil.Popen(
        [BIN / "mcts-dpo", "run", "smoke", "--out", warmed, *settings], stderr=subprocess.PIPE, text=True
    ) as run:
        wait_for(lambda: run.poll() is not None or any(warmed.glob(TREES)), 600)
        assert run.poll() is None, run.stderr.read()
        first = next(warmed.glob(TREES))
        finished = json.loads(first.read_text())["content"]
        for process in run.children(recursive=True):
            with suppress(psutil.NoSuchProcess):  # the server's children may already have died with it
                if any("serve_cpu.py" in word for word in process.cmdline()):
                    process.kill()
        log = run.communicate()[1]
    assert run.returncode == 0, log
    assert "will be tried again" in log and log.count("Starting SGLang") == 2  # so it stayed warm across rounds
    record = RunRecord(str(warmed))
    assert finished in map(
        json.loads, record.fetch(record.require(1, "search"), "trees.jsonl").read_text().splitlines()
    )
    assert all(record.summary(number, "train")["updates"] for number in (1, 2))
    steps = [(tree.prompt, tree.nodes[1]) for tree in record.trees(2)]
    errors = [
        max(
            abs(sum(node.logprobs) - sum(plain_logprobs(record.model(n), prompt, node.tokens)))
            for prompt, node in steps
        )
        for n in (0, 1)
    ]
    assert errors[1] < 1e-3 < 0.02 < errors[0]
    wait_for(lambda: not marked_processes(warmed), 20, "every child process to end")


def test_our_server_dies_with_us(warmed, prefect_url, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    monkeypatch.setenv(MARK, str(warmed))
    words = ["write:/trees/:1", "run", "smoke", "--out", warmed, f"engine.command={json.dumps(sglang_command())}"]
    killed = command(ROOT / "tests/support/crash.py", *words, program="python", code=-signal.SIGKILL)
    assert "Starting SGLang" in killed.stderr
    wait_for(lambda: not marked_processes(warmed), 20, "SGLang's processes to end")


def test_at_least_90_percent_of_seen_prefix_tokens_are_cache_hits(sglang_url, tiny, prompter):
    class Watched(SGLangEngine):
        """A prefix counts as seen once any request that holds it has been sent, even if that one is still running."""

        known, seen, hits = [], 0, 0

        async def _request(self, url, route, body=None, admin=False):
            if route != "/generate":
                return await super()._request(url, route, body, admin)
            tokens = body["input_ids"]
            self.seen += max((shared_length(tokens[:-1], other) for other in self.known), default=0)
            self.known.append(tokens)
            reply = await super()._request(url, route, body, admin)
            self.known.append(tokens + reply["output_ids"])
            self.hits += reply["meta_info"]["cached_tokens"]
            return reply

    async def work():
        engine = Watched(EngineConfig(urls=[sglang_url]))
        await engine.load_weights(tiny)
        engine.prompter = prompter
        searcher = searcher_for(engine, step="chunk", step_tokens=8, step_slack=0, depth=3, judge={"kind": "self"})
        with Grader(GradingConfig()) as grader:
            await for_each(generate("word-problems", 16, 0, "train"), lambda p: searcher.for_training(p, grader, 0), 8)
        await engine.close()
        return engine.hits / engine.seen

    print(f"cache hits: {(share := asyncio.run(work())):.1%} of seen prefix tokens")
    assert 0.9 <= share <= 1


def test_engines_that_share_a_server_load_a_model_once_and_leave_one_copy(sglang_url, tiny, other_tiny, tmp_path):
    async def work():
        first, second = (SGLangEngine(EngineConfig(urls=[sglang_url], weights_dir=str(tmp_path))) for _ in range(2))
        for folder in (other_tiny, tiny):
            await first.load_weights(folder)
        await second.load_weights(tiny)
        assert await first.score([0], [5]) == pytest.approx(plain_logprobs(tiny, [0], [5]), abs=1e-4)
        await second.load_weights(other_tiny)
        with pytest.raises(EngineError, match="one run at a time"):
            await first.score([0], [5])
        await asyncio.gather(first.close(), second.close())

    asyncio.run(work())
    assert len(list(tmp_path.glob("*/model.safetensors"))) == 1


def test_a_server_given_by_url_is_sent_no_path_outside_the_run(sglang_url, tmp_path):
    models.build_tiny_model(model := tmp_path / "model", TinyModelConfig(), 99)  # one that it does not serve yet
    given = [f"model={model}", f"engine.urls={sglang_url}", "warm_start.problems=0", "data.validation_size=2"]
    with opened(tmp_path / "run", *given) as run:
        do(run, 0, "prepare", "train", "evaluate")
    with urlopen(f"{sglang_url}/model_info") as reply:
        assert Path(json.load(reply)["model_path"]).is_relative_to(tmp_path / "run")


def test_a_judges_prompt_that_only_just_fits_the_context_is_unjudged_and_no_error(sglang_url, tiny):
    config = load_config("smoke", [f"engine.urls={sglang_url}", "prompt.max_tokens=2048"])  # the server's context
    with Workbench(config) as bench:
        judge = bench.searcher(
            bench.serve(tiny), models.load_prompter(tiny, config.prompt), JudgeConfig(kind="self")
        ).judge
        empty = Attempt(Question("", "math", "1+1"), [0], [], False)
        room = 2048 - len(judge.judge.prompt(empty))
        found = [bench.wait(judge.assess(replace(empty, response=[9] * (room - spare)))) for spare in range(1, 10)]
    assert found[0] is None and found[-1] is not None


def test_a_checkpoint_with_a_vision_tower_trains_on_text_and_reloads(tiny, tmp_path):
    start = with_image_processor(as_published(saved(with_vision_tower("gemma3"), tiny, tmp_path / "model")))
    given = [f"model={start}", f"engine.command={json.dumps(sglang_command())}", "warm_start.problems=0"]
    given += ["train.objective=sft", "train.sft_source=solutions", "train.learning_rate=1e-3", "data.validation_size=2"]
    with opened(tmp_path / "run", *given) as run:
        do(run, 0, "prepare", "train", "evaluate")
        do(run, 1, "pairs", "train", "evaluate")
        served = run.bench.wait(run.engine(1).score([0, 20], [21, 22, 23]))
        assert served == pytest.approx(plain_logprobs(run.record.model(1), [0, 20], [21, 22, 23]), abs=1e-3)
        assert served != pytest.approx(plain_logprobs(start, [0, 20], [21, 22, 23]), abs=1e-2)
        assert_learned(run.record)
