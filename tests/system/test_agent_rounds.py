"""Whole rounds with an agent, whose rows have no prompt and whose episodes have two stretches."""

import json
import os
import random
import shutil
import signal
import subprocess

import pytest

from infra.runs.record import RunRecord
from tests.support.browser import browser_page
from tests.support.learning import assert_learned
from tests.support.models import weight_gap
from tests.support.runs import BIN, MARK, do, lines, marked_processes, opened, outcome
from tests.support.services import wait_for
from tests.support.talking import AGENTS

pytestmark = pytest.mark.slow
TRIAL = 2  # runs of the agent


def test_a_round_learns_is_shown_and_plays_no_finished_episode_again_after_a_kill(tmp_path, flow, monkeypatch):
    rng = random.Random(0)
    rows = ({"n": n, "replies": [str(rng.randrange(3)), "ok"]} for n in range(100, 180))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [f"data.train={tmp_path}/rows.jsonl", f"environment.agent={AGENTS}:counts", "rounds=1"]
    settings += ["data.validation_size=6", "data.test_size=0", "engine.problems_in_flight=2", "tracking.enabled=false"]
    settings += ["warm_start={problems: 64, epochs: 8, batch_size: 8, learning_rate: 5.0e-3}", "train.epochs=6"]
    settings += ["search={strategy: repair, problems: 12, judge: {kind: outcome}}", "train.objective=tree"]
    calm, killed, log = tmp_path / "calm", tmp_path / "killed", tmp_path / "episodes"
    with opened(calm, *settings) as run:
        do(run, 0, "prepare", "train", "evaluate")
    shutil.copytree(calm, killed)
    flow("run", "smoke", "--out", calm, *settings)
    record = RunRecord(str(calm))
    assert record.summary(1, "search")["solved"] > 8 and "length" in record.summary(1, "search")["parts"]
    assert_learned(record)
    flow("report", calm, "--out", tmp_path / "report.html")
    with browser_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        assert not page.errors and "It was" in page.locator(".card.result").first.inner_text()
    assert "It was" in flow("solve", "4", "--model", calm, "--trust", "--row", '{"n": 4}').out
    assert lines(flow("answers", calm, "--json").out)
    shown = flow("data", "show", tmp_path / "rows.jsonl", "--limit", 1, "--recipe", "smoke", settings[1]).out
    assert lines(shown)[0]["prompt"].endswith("Say 1\n")

    monkeypatch.setenv("EPISODES", str(log))
    words = ["run", "smoke", "--out", killed, *settings]
    stalling = os.environ | {"STALL_AFTER": str(len("100\n") * 14), MARK: str(tmp_path)}
    with subprocess.Popen([BIN / "mcts-dpo", *words], env=stalling) as process:
        wait_for(lambda: (tmp_path / "episodes.stalled").exists() or process.poll() is not None)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    wait_for(lambda: not marked_processes(tmp_path))
    stored = [json.loads(file.read_text())["content"] for file in killed.glob("partial/0001/search/*/trees/[0-9]*")]
    numbers = {problem.key: str(problem.row["n"]) for problem in record.problems("train")}
    finished = {numbers[tree["problem"]] for tree in stored}
    log.unlink()
    flow("search", *words[1:])
    assert finished and set(log.read_text().split()[TRIAL:]) == {numbers[t.problem] for t in record.trees(1)} - finished
    flow(*words)
    again = RunRecord(str(killed))
    assert outcome(again) == outcome(record) and weight_gap(again.model(1), record.model(1)) < 1e-6
