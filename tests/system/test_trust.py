"""Reading a run runs none of its code, and no secret is stored."""

from pathlib import Path

import pytest

import infra
from flows.recipes.configuring import config_for_run, load_config
from mcts_core import UserError
from tests.support.runs import LEAST, do, opened

PLUGINS = """
import pathlib
from mcts_core import Preference
pathlib.Path({marker!r}).touch()
def grade(response, problem): return len(response) / 100
async def strategy(tree, expander): await expander.finish(tree, tree.root, [1.0] * 3)
class Judge:
    def __init__(self, context): pass
    def assess(self, attempt): return len(attempt.response)
def rule(tree, config, rng): yield Preference.between(tree, *tree.leaves()[:2])
def loss(batch, config): return batch.chosen.nll
"""
NAMED = {"grading.function": "grade", "search.strategy": "strategy", "eval.judge.kind": "Judge"}
NAMED |= {"search.judge.kind": "Judge", "pairs.rule": "rule", "train.objective": "loss"}
SECRET = "c0ffee4711c0ffee4711"


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """A run with these settings as plug-ins, as it arrives on another machine, and a file that importing them makes."""
    monkeypatch.chdir(tmp_path)

    def make(*keys):
        Path("theirs.py").write_text(PLUGINS.format(marker=str(tmp_path / "marker")))
        with opened("made", *LEAST, *(f"{key}=theirs.py:{NAMED[key]}" for key in keys)) as run:
            do(run, 0, "prepare", "train", "evaluate")
            do(run, 1, "search", "pairs")
        Path("made").rename("run")
        Path("theirs.py").unlink()
        Path("marker").unlink()
        return Path("marker")

    return make


@pytest.mark.slow
def test_only_trust_runs_a_stored_plug_in(stranger, cli):
    marker = stranger(*NAMED)
    for words in (["status", "run"], ["report", "run"], ["verify", "run"], ["compare", "run", "run"]):
        cli(*words)
    assert "Wrote 2 pairs" in cli("export", "run", "--pairs", "pairs.jsonl", "--model", "model", "--steps").out
    refused = (["eval", "run"], ["solve", "1+1", "--model", "run"], ["doctor", "--out", "run"])
    refused += (["preview", "--out", "run"],)
    for words in (*refused, ["export", "run", "--pairs", "other.jsonl", "pairs.max_per_problem=1"]):
        assert "--trust" in cli(*words, code=2).err
    with pytest.raises(UserError, match="trust=True"):
        infra.open_searcher("run")
    assert not marker.exists()
    cli("eval", "run", "--trust")
    assert marker.exists()


@pytest.mark.slow
def test_plug_ins_that_a_command_has_no_use_for_need_no_trust(stranger, cli):
    marker = stranger("pairs.rule", "train.objective", "search.judge.kind")
    cli("eval", "run", "--mode", "sample", "eval.samples=2")
    cli("solve", "1+1", "--model", "run", "search.iterations=1")
    cli("export", "run", "--pairs", "pairs.jsonl")
    assert not marker.exists()


@pytest.mark.parametrize("setting", ["engine.command=[touch, marker]", "engine.arguments=[--trust-remote-code]"])
def test_a_stored_command_is_not_run(tmp_path, monkeypatch, cli, setting):
    monkeypatch.chdir(tmp_path)
    with opened("run", *LEAST, setting) as run:
        do(run, 0, "prepare", "train")
    assert setting.partition("=")[0] in cli("eval", "run", code=2).err and not Path("marker").exists()


@pytest.mark.parametrize(
    "setting",
    [
        f"pairs.options.api_key={SECRET}",
        "grading.options={client: {headers: {Authorization: opensesame}}}",
        "train.options.db_password=123456",
        f"search.options.token={SECRET}",
        "search.judge.options.anything=known-to-the-environment",
        f"data.train={{source: small-sums, options: {{url: 'https://host/rows?key={SECRET}'}}}}",
        "engine.arguments=[--api-key, opensesame]",
        "engine.arguments=[--admin-api-key=opensesame]",
        "engine.command=[env, HF_TOKEN=opensesame, python]",
        f"prompt.system=sk-{SECRET}",
    ],
)
def test_a_secret_is_refused_before_anything_is_stored(tmp_path, monkeypatch, cli, setting):
    monkeypatch.setenv("MY_API_KEY", "known-to-the-environment")
    error = cli("run", "smoke", "--out", tmp_path / "run", setting, code=2).err
    assert "holds a secret" in error and "environment variable" in error and not (tmp_path / "run").exists()
    assert not any(text in error for text in (SECRET, "opensesame", "123456"))


def test_what_only_sounds_like_a_secret_is_taken():
    options = "{key: answer, sort_key: score, stop_token: '<|im_end|>', max_tokens: 64, api_key_variable: MY_API_KEY}"
    config = load_config("smoke", [f"grading.options={options}", "engine.arguments=[--max-total-tokens, 65536]"])
    assert config.grading.options["key"] == "answer"


def test_a_secret_that_a_run_has_stored_lets_it_go_on_and_is_not_published(tmp_path, cli):
    from infra.run import Run

    stored = load_config("smoke", LEAST).model_dump(mode="json")
    stored["engine"]["arguments"] = ["--api-key", SECRET]
    with Run(str(tmp_path / "run"), load_config(None, [], stored)) as run, run.writer.advancing():
        do(run, 0, "prepare", "train")
    assert config_for_run(run.record.header, None, ["rounds=5"])[0].engine.arguments == ["--api-key", SECRET]
    cli("report", run.record.address, "--out", tmp_path / "page.html")
    assert "--api-key" in (page := (tmp_path / "page.html").read_text()) and SECRET not in page
