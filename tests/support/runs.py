"""Running the product: through its command, or stage by stage in this process."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from flows.cli import main
from flows.recipes.configuring import load_config
from flows.scheduling.table import Stage, perform
from infra.run import Run
from infra.runs.record import RunRecord

BIN = Path(sys.executable).parent
MARK = "MCTS_DPO_TEST_MARK"


def command(*words, program="mcts-dpo", code=0, env=None, **options):
    line = [BIN / program, *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | (env or {}), **options)
    assert done.returncode == code, f"exit {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-5000:]}"
    return done


@pytest.fixture
def cli(capsys):
    """The command in this process, for those that start no flow."""

    def call(*words, code=0):
        result, output = main([str(word) for word in words]), capsys.readouterr()
        assert result == code, output.err
        return output

    return call


@pytest.fixture
def flow(cli, prefect_url, monkeypatch):
    """The command in this process, with a Prefect server. Imports and the trainer are then shared between tests."""
    from prefect.settings import temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    with temporary_settings({"api.url": prefect_url}):
        yield cli


def lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


@contextmanager
def opened(out, *overrides, recipe="smoke"):
    with Run(str(out), load_config(recipe, [str(item) for item in overrides])) as run, run.writer.advancing():
        yield run


def do(run, number, *stages):
    for name in stages:
        perform(run, Stage(name, number))
        if name == "train":
            perform(run, Stage("save", number))


def one_round(out, *overrides, recipe="smoke", stages=("search", "pairs", "train")):
    with opened(out, *overrides, recipe=recipe) as run:
        do(run, 0, "prepare", "train")
        do(run, 1, *stages)
    return RunRecord(str(out))


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """An undisturbed run, with no servers configured, in a folder that has its own tasks.py and flows.py."""
    folder = tmp_path_factory.mktemp("smoke")
    for name in ("tasks.py", "flows.py", "infra.py"):
        (folder / name).write_text("raise SystemExit('the wrong module was imported')")
    output = command("run", "smoke", "--out", "run", cwd=folder)
    record = RunRecord(str(folder / "run"))
    record.output = output
    return record


@pytest.fixture
def warmed(smoke, tmp_path):
    """A copy of that run as it stood after round 0."""
    return shutil.copytree(smoke.address, tmp_path / "run", ignore=shutil.ignore_patterns("0001", "0002"))


@pytest.fixture
def finished(smoke, tmp_path):
    return shutil.copytree(smoke.address, tmp_path / "run")


def outcome(record):
    """What must be equal between two runs that should be the same."""
    pairs = [record.require(number, "pairs").files["examples.jsonl"].sha256 for number in record.rounds[1:]]
    scores = [{name: m.summary["accuracy"] for name, m in record.evaluations(n).items()} for n in record.rounds]
    return pairs, scores


def marked_processes(mark):
    """The processes that descend from a command that a test started with this mark in its environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == str(mark) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


# The least that makes a run with every stage. With `smoke`, the command that began tests/data/format-1.
LEAST = ["tiny={layers: 1, heads: 1, head_width: 4}", "data.train.count=20", "data.validation_size=2"]
LEAST += ["data.test_size=2", "warm_start.problems=0", "search.problems=2", "search.root_breadth=2"]
LEAST += ["search.breadth=2", "search.depth=1", "search.inject_reference=true", "search.judge={kind: outcome}"]
LEAST += ["pairs.filter=none", "tracking.enabled=false"]
