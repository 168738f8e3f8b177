"""A run goes on as it began, whatever has changed around it."""

import json
import shutil
from pathlib import Path

import pytest

import infra
from flows.recipes import configuring
from flows.recipes.configuring import config_for_run, load_config
from infra.run import Run
from infra.runs.record import RunRecord
from infra.store.sealed import seal
from mcts_core.config import Config, history
from mcts_core.config.built_in import OBJECTIVES, STRATEGIES
from mcts_core.config.methods import own_settings
from mcts_core.errors import UserError
from mcts_core.plugins import finding
from mcts_core.search.searcher import Searcher
from mcts_core.seeds import fingerprint
from tests.support.models import weight_gap
from tests.support.needs import ROOT
from tests.support.runs import LEAST, do, opened

GRADER = "def grade(response, problem):\n    return {}\n"


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "old")


@pytest.fixture
def change_smoke(tmp_path, monkeypatch):
    def change():
        monkeypatch.setattr(configuring, "RECIPES", shutil.copytree(configuring.RECIPES, tmp_path / "recipes"))
        file = tmp_path / "recipes/smoke.yaml"
        file.write_text(file.read_text().replace("learning_rate: 1.0e-4", "learning_rate: 7.0e-4"))
        assert load_config("smoke").train.learning_rate == 7e-4

    return change


def test_every_new_setting_names_its_old_behaviour_and_every_changed_default_its_old_value():
    released = json.loads((ROOT / "tests/data/first-release-defaults.json").read_text())
    now = Config.defaults() | {"model": "tiny"}
    # A setting that only a newer method reads changes nothing for a stored run.
    older = ("repair", "sample", "puct"), ("tree", "sft", "rwr", "grpo", "ppo", "dpo", "cdpo", "ipo", "reward", "value")
    unknown = set()
    for section, table, names in zip(("search", "train"), (STRATEGIES, OBJECTIVES), older, strict=True):
        fields = {name: {f"{section}.{key}" for key in own.model_fields} for name, own in own_settings(table).items()}
        unknown |= set().union(*fields.values()).difference(*(fields[name] for name in names))
    assert now.keys() - released.keys() - unknown == history.ADDED_SETTINGS.keys() - unknown
    released |= {"search.strategy": "puct", "search.leaves": 4, "grading.threshold": 1}  # of the second release
    assert {key: value for key, value in released.items() if now[key] != value} == history.FORMER_DEFAULTS


def test_a_run_keeps_the_defaults_that_it_began_with(old_run, tmp_path):
    def method(out):
        config = config_for_run(RunRecord(str(out)).header, str(tmp_path / "mine.yaml"), [])[0]
        return config.search.strategy, config.train.objective, config.train.learning_rate

    (tmp_path / "mine.yaml").write_text("model: tiny\ndata: {train: small-sums}\n")
    with opened(tmp_path / "new", recipe=str(tmp_path / "mine.yaml")):
        pass
    assert [method(old_run), method(tmp_path / "new")] == [("puct", "cdpo", 1e-6), ("repair", "tree", None)]


def test_a_setting_that_a_manifest_lacks_counts_as_its_old_value(old_run, monkeypatch):
    """As if `search.exploration` had been added after the run's search."""
    monkeypatch.setitem(history.ADDED_SETTINGS, "search.exploration", 1.0)
    for name, section in (("run.json", ["config", "search"]), ("commits/0001/search.json", ["settings"])):
        content = settings = json.loads((old_run / name).read_text())["content"]
        for key in section:
            settings = settings[key]
        del settings["exploration" if name == "run.json" else "search.exploration"]
        (old_run / name).write_bytes(seal(json.dumps(content).encode()))
    for name in ("pairs", "train", "eval-validation-greedy"):
        (old_run / f"commits/0001/{name}.json").unlink()

    def writer_with(*changes):
        return Run(str(old_run), config_for_run(RunRecord(str(old_run)).header, "smoke", [*LEAST, *changes])[0]).writer

    writer_with().check()
    with pytest.raises(UserError, match=r"search.exploration \(was 1.0, now 2.0\)"):
        writer_with("search.exploration=2").check()
    # Trees that were finished before the upgrade are found again, but only under the old value.
    writer = writer_with()
    folders = [writer.partial_folder(2, "search", {"seed": 0, "search.exploration": value}, {}) for value in (1.0, 2.0)]
    assert folders[0] == f"partial/0002/search/{fingerprint({'seed': 0}, {})}" != folders[1]


@pytest.mark.slow
def test_a_format_1_run_goes_on_with_its_command_after_its_recipe_has_changed(old_run, change_smoke, flow):
    change_smoke()
    for rounds in (2, 3):  # the first rewrites the header
        flow("run", "smoke", "--out", old_run, *LEAST, f"rounds={rounds}")
        record = RunRecord(str(old_run))
        assert record.require(rounds, "train").settings["train.learning_rate"] == 1e-4
        assert record.header["config"]["trainer"]["cpu_precision"] == "float32"
    asked = config_for_run(record.header, "smoke", ["trainer.cpu_precision=auto"])[0]
    assert (asked.trainer.cpu_precision, asked.engine.cpu_precision) == ("auto", "float32")


@pytest.mark.slow
def test_a_run_of_the_second_release_is_whole_and_goes_on_with_the_trees_that_it_had_finished(
    tmp_path, flow, monkeypatch
):
    out = shutil.copytree(ROOT / "tests/data/second-release", tmp_path / "old")
    assert "whole" in flow("verify", out).out and len(list(out.glob("partial/0002/search/*/trees/*"))) == 2
    assert len(infra.open_run(out).rounds[1].trees()) == 2 and flow("report", out, "--out", tmp_path / "page.html").out
    monkeypatch.setattr(Searcher, "for_training", None)
    assert "changes nothing" not in flow("run", ROOT / "tests/data/second-release.yaml", "--out", out, "rounds=2").err
    settings = RunRecord(str(out)).require(2, "train").settings
    assert (settings["train.objective"], settings["train.learning_rate"]) == ("cdpo", 1e-6)


@pytest.mark.slow
def test_a_run_of_the_third_release_goes_on_with_its_own_rules(tmp_path, flow, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("third-release", "third"):
        shutil.copytree(ROOT / "tests/data" / name, name)
    words = ["run", ROOT / "tests/data/third-release.yaml", "--out", "third-release"]
    assert "whole" in flow("verify", "third-release").out and infra.open_run("third-release").rounds[1].accuracy
    with monkeypatch.context() as patch:
        patch.setattr(Searcher, "for_training", None)  # its second round's trees were finished
        flow(*words, "rounds=2")
    flow(*words, "rounds=3")
    record = RunRecord("third-release")
    assert (record.config.train.promotion, record.config.prompt.call_form) == ("latest", "json")
    assert {leaf.verdict for tree in record.trees(3) for leaf in tree.leaves() if leaf.is_cut_off} == {"cut_off"}
    Path("third/scale.py").write_text("LONGEST = 5")
    assert "the module scale" in flow(*words, "rounds=4", code=2).err


@pytest.mark.slow
def test_a_run_of_format_2_goes_on_from_rounds_that_it_never_saved(tmp_path, flow):
    out = shutil.copytree(ROOT / "tests/data/format-2", tmp_path / "old")
    assert "whole" in flow("verify", out).out and RunRecord(str(out)).stored_rounds == [0]
    assert "other weights" not in flow("run", ROOT / "tests/data/format-2.yaml", "--out", out).err
    assert RunRecord(str(out)).stored_rounds == [0, 2]


@pytest.mark.slow
def test_the_weights_of_a_format_1_round_can_be_removed_and_made_again(old_run, flow, tmp_path):
    flow("export", f"{old_run}@1", "--model", tmp_path / "before")
    flow("run", "smoke", "--out", old_run, *LEAST, "rounds=3", "flow.keep_models=1")
    assert not list(old_run.glob("rounds/0001/train/*/model")) and "whole" in flow("verify", old_run).out
    flow("export", f"{old_run}@1", "--model", tmp_path / "after")
    assert weight_gap(tmp_path / "before", tmp_path / "after") < 1e-5


@pytest.mark.slow
def test_a_run_remembers_a_shipped_base_and_reads_the_users_file_anew(tmp_path, change_smoke, flow):
    (mine := tmp_path / "mine.yaml").write_text("base: smoke\nrounds: 1\n")
    flow("run", mine, "--out", tmp_path / "run", *LEAST)
    change_smoke()
    mine.write_text("base: smoke\nrounds: 2\n")
    flow("run", mine, "--out", tmp_path / "run", *LEAST)
    record = RunRecord(str(tmp_path / "run"))
    assert record.require(2, "train").settings["train.learning_rate"] == 1e-4
    assert record.header["config"]["trainer"]["cpu_precision"] == "auto"
    assert "depend on" in flow("run", "testbed", "--out", record.address, code=2).err


@pytest.mark.parametrize("function", ["mine/grading.py:grade", "mine.grading:grade"])
def test_an_edited_grader_is_noticed(tmp_path, monkeypatch, cli, function):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "mine/grading.py").parent.mkdir()
    file.write_text(GRADER.format(True))
    settings, checksum = [*LEAST, f"grading.function={function}"], finding.checksum(function)
    with opened("run", *settings) as run:
        do(run, 0, "prepare", "train", "evaluate")
        file.write_text(GRADER.format(False))
        with pytest.raises(UserError, match="has changed while"):
            do(run, 1, "search")
    assert f"the file of {function} has changed" in cli("run", "smoke", "--out", "run", *settings, code=2).err
    file.write_text(GRADER.format(True), "utf-8-sig", newline="\r\n")
    with opened("run", *settings) as run:
        do(run, 1, "search")
        assert run.record.require(1, "search").settings["grading.function_checksum"] == checksum


@pytest.mark.slow
def test_given_data_that_is_edited_between_rounds_is_refused(tmp_path, cli):
    (file := tmp_path / "pairs.csv").write_text("question,chosen,rejected\n1+1,2,3\n")
    settings = [*LEAST, f"train.data={file}", f"seed={10**22}"]
    with opened(tmp_path / "run", *settings) as run:
        do(run, 0, "prepare", "train")
        do(run, 1, "pairs")
    file.write_text("question,chosen,rejected\n1+1,3,2\n")
    assert "pairs.csv has changed since" in cli("run", "smoke", "--out", run.record.address, *settings, code=2).err


def test_a_question_that_looks_like_a_setting_is_solved(old_run, cli):
    small = ["search.iterations=1", "prompt.response_tokens=4"]
    assert "x=3+4, what is 2x?" in cli("solve", "--model", old_run, small[0], "x=3+4, what is 2x?", small[1]).out
