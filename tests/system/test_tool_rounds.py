"""Whole rounds with tools. A tiny model has learned the form of a call in its warm start."""

import json
import os
import random
import shutil
import signal
import subprocess

import pytest

from infra.environments.processes import Processes
from infra.runs.record import RunRecord
from infra.tracking.client import Tracker
from mcts_core.environment import Call
from mcts_core.text.tools import answering, calling
from tests.support.acting import SHOP, config_with
from tests.support.browser import browser_page
from tests.support.learning import assert_learned
from tests.support.models import plain_logprobs, weight_gap
from tests.support.runs import BIN, MARK, do, marked_processes, opened, outcome
from tests.support.services import wait_for

pytestmark = pytest.mark.slow
COUNTER = """
import os, time

class Counter:
    def reset(self, target, **_):
        self.total, self.target = 0, target

    def up(self, n: int) -> int:
        '''+

        Args:
            n: n
        '''
        with open(os.environ.get("CALLS", os.devnull), "a+") as calls:
            print(self.target, file=calls)
            if calls.tell() > int(os.environ.get("STALL_AFTER", 10**9)):
                open(calls.name + ".stalled", "w")
                time.sleep(600)
        self.total += n
        return self.total

    def get_reward(self):
        return float(self.total == self.target)
"""


def shown(rng):
    first, second = rng.randint(1, 3), rng.randint(1, 3)
    calls = Call("up", {"n": first}, str(first)), Call("up", {"n": second}, str(first + second))
    return [*(turn for call in calls for turn in (calling([call]), *answering([call]))), calling([], "ok")]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A run after its round 0, and the settings that it goes on with."""
    folder, rng = tmp_path_factory.mktemp("counter"), random.Random(0)
    (folder / "counter.py").write_text(COUNTER)
    rows = ({"prompt": f"{n % 5 + 2}", "target": n % 5 + 2, "day": n, "completion": shown(rng)} for n in range(260))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [f"data.train={folder}/rows.jsonl", f"environment.factory={folder}/counter.py:Counter", "rounds=1"]
    settings += ["data.validation_size=6", "data.test_size=0", "prompt.response_tokens=90", "grading.threshold=1"]
    settings += [
        "warm_start={problems: 200, epochs: 8, batch_size: 8, learning_rate: 5.0e-3}",
        "engine.problems_in_flight=2",
    ]
    settings += ["search={strategy: repair, problems: 12, judge: {kind: outcome}}", "train.objective=tree"]
    settings += ["train.epochs=6"]  # the warm start already fits its examples well
    with opened(folder / "run", *settings) as run:
        do(run, 0, "prepare", "train", "evaluate")
    return folder / "run", settings


def test_a_round_learns_is_shown_and_ends_alike_after_a_kill_in_mid_episode(start, tmp_path, flow, monkeypatch):
    calm, killed = (shutil.copytree(start[0], tmp_path / name) for name in ("calm", "killed"))
    flow("run", "smoke", "--out", calm, *start[1])
    record = RunRecord(str(calm))
    used = record.summary(1, "search")["tools"]
    assert record.summary(1, "search")["solved"] > 6 and used["turns"] > used["calls"] > used["replayed"] > 0
    assert_learned(record)
    figures = Tracker(record.config.tracking).parent_of(record.header, record.address).data.metrics
    assert all(figures[f"search/tools/{name}"] == used[name] for name in ("turns", "calls", "failures"))
    flow("report", calm, "--out", tmp_path / "report.html")
    with browser_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        assert not page.errors and "Where the time went" in page.inner_text("main")
        assert page.locator(".card.result").first.inner_text().startswith('Tool: up {"n": ')
        assert page.locator(".card").first.inner_text().startswith("Model")
        assert page.evaluate(
            "[...document.querySelectorAll('.card')].every(card => card.getBoundingClientRect().right < 1280)"
        )
    assert "up -> " in flow("solve", "4", "--model", calm, "--trust", "--row", '{"target": 4}').out

    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    words = ["run", "smoke", "--out", killed, *start[1], "tracking.enabled=false"]
    stalling = os.environ | {"STALL_AFTER": str(used["calls"] + used["replayed"]), MARK: str(tmp_path)}
    with subprocess.Popen([BIN / "mcts-dpo", *words], env=stalling) as process:
        wait_for(lambda: (tmp_path / "calls.stalled").exists() or process.poll() is not None)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    wait_for(lambda: not marked_processes(tmp_path))  # the stalled tool goes with it
    stored = [json.loads(file.read_text())["content"] for file in killed.glob("partial/0001/search/*/trees/[0-9]*")]
    heed = Processes._heed

    def forget_all_calls_up_to_the_trials(*arguments):
        (tmp_path / "calls").unlink()
        heed(*arguments)

    monkeypatch.setattr(Processes, "_heed", forget_all_calls_up_to_the_trials)
    flow("search", *words[1:])
    fetched = sum(tree["tool_use"]["calls"] + tree["tool_use"].get("replayed", 0) for tree in stored)
    assert 0 < fetched == used["calls"] + used["replayed"] - len((tmp_path / "calls").read_text().split())
    flow(*words)
    again = RunRecord(str(killed))
    assert outcome(again) == outcome(record) and weight_gap(again.model(1), record.model(1)) < 1e-6


def test_two_turns_on_a_real_sglang_server(start, sglang_url, tmp_path):
    with opened(shutil.copytree(start[0], tmp_path / "run"), *start[1], f"engine.urls={sglang_url}") as run:
        do(run, 1, "search")
    trees = list(run.record.trees(1))
    steps = next(tree.path(tree.final) for tree in trees if tree.solved)
    tree = next(tree for tree in trees if tree.solved)
    assert sum(step.observed for step in steps) >= 2 and steps[-1].reward == 1
    true = iter(plain_logprobs(run.record.model(0), tree.prompt, tree.response(tree.final)))
    errors = [abs(next(true) - logprob) * (not step.observed) for step in steps for logprob in step.logprobs]
    assert max(errors) < 1e-3


def test_trl_and_we_call_an_environment_alike(tiny, tmp_path, monkeypatch):
    """Both get the same turns from a scripted model, in Qwen's template."""
    from importlib.resources import files

    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from infra import models
    from infra.workbench import Workbench
    from mcts_core.config import Source
    from mcts_core.engine import Sample
    from mcts_core.problems.files.rows import make_row
    from mcts_core.problems.parsing import to_problem
    from mcts_core.text.prompts import Prompter
    from mcts_core.text.turns import Turns
    from tests.support import shop

    tokenizer, model = models.load_tokenizer(tiny), models.load_model(tiny, "float32")
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|im_start|>"})
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen3_instruct_2507.jinja").read_text()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    settings = ["search.strategy=sample", "search.leaves=2", f"grading.function={SHOP}:tidy", "prompt.max_tokens=3000"]
    config, row = config_with(*settings), {"prompt": [{"role": "user", "content": "Reach 5."}], "target": 5}
    prompter = Prompter(tokenizer, config.prompt)
    made = [[Call("add", {"amount": 2}), Call("subtract")], [Call("add", {"amount": 3})], []]
    turns = [Turns(prompter).written(calling(calls, "" if calls else "Done.")) for calls in made]

    def next_turn(prefix, seen):
        seen.add(prompter.decode(prefix, special=True).removeprefix("<s>"))
        return turns[prompter.decode(prefix).count("assistant\n") - 1]

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *rest, **options):
            return [list(next_turn(ids, theirs)) for ids in prompt_ids], None, None

    class Engine:
        async def sample(self, prefix, draws, *, affinity=""):
            return [Sample(turn := next_turn(prefix, ours), [0.0] * len(turn), "eos") for _ in draws]

    theirs, ours = set(), set()
    monkeypatch.setenv("SHOP_LOG", str(tmp_path / "theirs"))
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_steps": 1, "max_completion_length": 700}
    arguments = GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none", save_strategy="no", **sizes)
    data = Dataset.from_list([row])
    Scripted(model, shop.tidy, arguments, data, processing_class=tokenizer, environment_factory=shop.Till).train()
    monkeypatch.setenv("SHOP_LOG", str(tmp_path / "ours"))
    with Workbench(config) as bench:
        problem = to_problem(make_row("", row), Source(source="rows"), reader="grader")
        bench.wait(bench.environment.try_out([problem.columns]))
        (tmp_path / "ours").unlink()  # the trial's calls
        bench.wait(bench.searcher(Engine(), prompter, config.search.judge).for_training(problem, bench.grader, 0))
    logs = [sorted((tmp_path / side).read_text().splitlines()) for side in ("theirs", "ours")]
    assert logs[0] == logs[1] and len(logs[0]) == 9
    assert ours == theirs and len(ours) == 3
