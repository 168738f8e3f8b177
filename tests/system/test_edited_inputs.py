"""A run notices an edit to any of the user's modules, and a teacher with other weights."""

import shutil
import sys
from pathlib import Path

import pytest

from flows.recipes.configuring import config_for_run
from infra.run import Run
from infra.runs.record import RunRecord
from infra.runs.writing.fork import holds
from mcts_core import UserError
from mcts_core.plugins import imports, loading
from tests.support.runs import LEAST, do, opened

FILES = {
    "reward.py": "import numpy\nfrom scales import inner\ndef grade(response):\n import late\n return inner.TOP",
    "late.py": "import importlib\nimportlib.import_module('named')",
    "named.py": "",
    "unused.py": "",
    "scales/__init__.py": "",
    "scales/inner.py": "from .deep import TOP",
    "scales/deep.py": "TOP = 1",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in FILES.items():
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", name).write_text(source)
    return tmp_path / "mine"


def test_the_users_own_modules_are_found_without_running_them(folder):
    assert {*imports.checksums("mine/reward.py:grade")} == {"late", "named", "scales", "scales.inner", "scales.deep"}


def test_an_edited_module_is_imported_anew_and_a_file_is_one_module(folder):
    assert loading.load("mine/reward.py:grade", "key")("") == 1
    assert loading.load("mine/scales/inner.py:TOP", "key") == 1 and "plugin_inner" not in sys.modules
    (folder / "scales/deep.py").write_text("TOP = 5")
    assert loading.load("mine/reward.py:grade", "key")("") == 5
    assert loading.load("mine/reward.py:grade", "key") is sys.modules["reward"].grade


def test_an_edit_to_an_imported_module_stops_the_run_and_outdates_its_scores(folder):
    with opened("run", *LEAST, "grading.function=mine/reward.py:grade") as run:
        do(run, 0, "prepare", "train", "evaluate")
    scored = run.record.require(0, "eval-validation-greedy")
    (folder / "unused.py").write_text("# edited")
    assert holds(run.record, scored, run.config, run.record.manifests)
    (folder / "scales/deep.py").write_text("TOP = 100")
    assert not holds(run.record, scored, run.config, run.record.manifests)
    with Run("run", run.config) as again, pytest.raises(UserError, match=r"the module scales\.deep, which mine/reward"):
        again.writer.check()


@pytest.mark.slow
def test_a_teacher_with_other_weights_stops_the_run(tmp_path, tiny, other_tiny):
    teacher = shutil.copytree(tiny, tmp_path / "teacher")
    settings = ["search.strategy=sample", "search.inject_reference=false", "train.objective=distill"]
    with opened(tmp_path / "run", *LEAST, *settings, f"train.teacher={teacher}") as run:
        do(run, 0, "prepare", "train")
        do(run, 1, "search", "pairs", "train")
        shutil.copy(other_tiny / "model.safetensors", teacher)
        with pytest.raises(UserError, match=r"weights of train.teacher .* have changed since round 1"):
            do(run, 2, "search", "pairs", "train")
    config = config_for_run(RunRecord(run.record.address).header, None, [])[0]
    with Run(run.record.address, config) as again, pytest.raises(UserError, match="have changed"):
        again.writer.check()
