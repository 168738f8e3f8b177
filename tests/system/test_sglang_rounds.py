import asyncio
import json
import shutil
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
from prefect.settings import temporary_settings

from flows.publishing.reporting import BackgroundReports
from flows.recipes.configuring import load_config
from flows.scheduling.rounds import advance
from infra import models
from infra.engines.sglang.client import SGLangEngine
from infra.engines.sglang.connection import Connection
from infra.processes.children import Child
from infra.runs.resolving import resolve_model
from infra.store.journal import Journal
from infra.workbench import Workbench
from mcts_core.config import EngineConfig, GradingConfig, JudgeConfig, TinyModelConfig
from mcts_core.engine import Sampling, for_each, shared_length
from mcts_core.errors import EngineError
from mcts_core.grading.grader import Grader
from mcts_core.problems.generators import generate
from mcts_core.problems.types import Question
from mcts_core.search.judges.judge import Attempt
from tests.support.families import as_published, with_image_processor, with_vision_tower
from tests.support.learning import assert_learned
from tests.support.models import plain_logprobs, saved, weight_gap
from tests.support.needs import ROOT
from tests.support.runs import MARK, command, do, marked_processes, opened, outcome
from tests.support.scripted import searcher_for
from tests.support.services import kill_tree, sglang_command, wait_for

pytestmark = pytest.mark.slow


def logprob_error(record, number, model):
    steps = [(tree.prompt, tree.nodes[1]) for tree in record.trees(number)]
    folder = resolve_model(f"{record.address}@{model}")  # a round that was not saved is trained again
    return max(abs(sum(node.logprobs) - sum(plain_logprobs(folder, prompt, node.tokens))) for prompt, node in steps)


@pytest.fixture
def routes(monkeypatch, prefect_url):
    """Each request but /generate, with the real place of the weights that it names. Stages run as Prefect tasks."""
    seen, request = [], Connection.request

    async def watched(self, url, route, body=None, admin=False):
        folder = (body or {}).get("model_path") or (body or {}).get("lora_path")
        if route != "/generate":
            seen.append((url, route, folder and next(Path(folder).glob("*.safetensors")).resolve().name))
        return await request(self, url, route, body, admin)

    monkeypatch.setattr(Connection, "request", watched)
    monkeypatch.setattr(BackgroundReports, "add", lambda *_: None)
    with temporary_settings({"api.url": prefect_url}):
        yield seen


def listening_addresses(processes):
    """With those of their children: SGLang's scheduler renames itself, which overwrites its environment."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for each in (process, *process.children(recursive=True)):
                found |= {tuple(socket.laddr) for socket in each.net_connections() if socket.status == "LISTEN"}
    return found


def own_servers(*settings):
    sizes = ["engine.problems_in_flight=4", "search.problems=12", "train.learning_rate=1e-3", "eval.every=2"]
    return [f"engine.command={json.dumps(sglang_command())}", "flow.retry_seconds=0", *sizes, *settings]


def test_two_rounds_on_two_servers_with_weights_in_memory_kept_and_killed(warmed, routes, tmp_path, monkeypatch):
    """The second run takes the servers over, as a worker's next stage does, and loses one in mid-search."""
    disturbed, settings = shutil.copytree(warmed, tmp_path / "disturbed"), own_servers("engine.servers=2")
    monkeypatch.setenv(MARK, str(warmed))
    with Child(["sleep", "3600"], tmp_path / "worker.log") as worker:
        with opened(warmed, *settings) as run:
            run.bench.worker = worker.process.pid
            advance(run)
            urls = run.engine(2).urls
            listening = listening_addresses(marked_processes(warmed))
            assert len(listening) >= 2 and {ip for ip, _ in listening} <= {"127.0.0.1", "::1"}
        record = run.record
        in_memory = [url for url, route, file in routes if file and "memfd" in file]
        assert sorted(in_memory) == sorted(2 * urls) and len(set(urls)) == 2
        assert logprob_error(record, 2, 1) < 1e-3 < 0.02 < logprob_error(record, 2, 0)
        assert_learned(record, 2)

        add, killed = Journal.add, []

        def kill_a_server(journal, *arguments):
            if run.record.get(1, "pairs") and not killed:
                engine = run.bench._engine
                killed.extend(engine.urls)
                kill_tree(engine.fleet.servers[1].pid)
            add(journal, *arguments)

        monkeypatch.setattr(Journal, "add", kill_a_server)
        with opened(disturbed, *settings) as run:
            run.bench.worker = worker.process.pid
            advance(run)
            assert killed == urls and run.engine(2).urls[0] == urls[0] and run.engine(2).urls[1] != urls[1]
        assert outcome(run.record) == outcome(record) and weight_gap(run.record.model(2), record.model(2)) < 1e-6
    wait_for(
        lambda: not [p for p in marked_processes(warmed) if "sglang" in str(p.cmdline())], 30, "the servers to end"
    )


def test_an_adapter_is_sent_as_an_adapter(warmed, routes):
    with opened(warmed, *own_servers("train.lora.rank=8", "engine.arguments=[--lora-backend, torch_native]")) as run:
        advance(run)
    sent = [file for _, route, file in routes if route == "/load_lora_adapter"]
    assert len([file for file in sent if "memfd:adapter_model" in file]) == 2
    assert logprob_error(run.record, 2, 1) < 1e-3 < 0.02 < logprob_error(run.record, 2, 0)


def test_a_server_lives_through_a_release_just_after_requests_were_dropped(tiny, other_tiny):
    async def work():
        engine = SGLangEngine(EngineConfig(command=sglang_command()))
        try:
            await engine.load_weights(tiny)
            [server] = engine.fleet.servers.values()
            assert engine.capacity == 96  # from the server's own 65,536 tokens
            for folder, leave in ((other_tiny, engine.release), (tiny, lambda: asyncio.sleep(0))):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(engine.sample([0, 5], [Sampling(n, 1500) for n in range(100)]), 0.5)
                await leave()
                await engine.load_weights(folder)
                assert await engine.score([0], [5]) == pytest.approx(plain_logprobs(folder, [0], [5]), abs=1e-4)
            assert engine.fleet.servers[0] is server
        finally:
            await engine.close()

    asyncio.run(work())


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


def test_an_engine_removes_only_the_copies_that_were_made_for_its_servers(sglang_url, tiny, other_tiny, tmp_path):
    others = [tmp_path / name for name in ("mcts-dpo-runs", ".partial", "mcts-dpo-0123456789abcdef")]
    for folder in others:
        folder.mkdir()
        (folder / "work.txt").write_text("months of it")

    async def work():
        # To each engine, the other's address is that of another run's server.
        for url in (sglang_url.replace("127.0.0.1", "localhost"), sglang_url):
            engine = SGLangEngine(EngineConfig(urls=[url], weights_dir=str(tmp_path)))
            for folder in (other_tiny, tiny):
                await engine.load_weights(folder)
            await engine.close()

    asyncio.run(work())
    assert [[file.name for file in folder.iterdir()] for folder in others] == [["work.txt"]] * 3
    assert len(list(tmp_path.glob("*/model.safetensors"))) == 2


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
