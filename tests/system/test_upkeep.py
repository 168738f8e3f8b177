"""Commands that delete or write lose nothing, whatever state the run and the disk are in."""

import errno
import os
import re
import shutil
import signal
import sys
from collections import Counter

import mlflow
import pytest

from infra.runs.record import RunRecord
from infra.store.folder import FolderStore
from infra.tracking.client import local_uri
from tests.support.needs import ROOT
from tests.support.runs import LEAST, command, lines, outcome

pytestmark = pytest.mark.slow
QUIET = "tracking.enabled=false"


def files_of(folder):
    return {file for file in folder.rglob("*") if file.is_file()}


def no_space(*paths):
    return OSError(errno.ENOSPC, "No space left on device", str(paths[0]), None, str(paths[-1]))


@pytest.mark.parametrize("lost", ["0001/train", "0002/train", "0002/eval-validation-greedy"])
def test_clean_refuses_a_run_that_has_lost_a_manifest(finished, cli, lost):
    (finished / f"commits/{lost}.json").unlink()
    before = files_of(finished)
    assert "is damaged" in cli("clean", finished, "--yes", code=2).err and files_of(finished) == before


def test_a_damaged_evaluation_costs_only_itself(finished, smoke, flow):
    next(finished.glob("rounds/0001/eval-validation-greedy/*/predictions.jsonl")).write_text("?")
    advice = flow("verify", finished, code=1).out.partition("mcts-dpo ")[2].partition(",")[0]
    flow(*advice.split())
    assert smoke.manifests.keys() - RunRecord(str(finished)).manifests.keys() == {"0001/eval-validation-greedy"}
    flow("run", "smoke", "--out", finished, QUIET)
    assert outcome(RunRecord(str(finished))) == outcome(smoke)
    flow("redo", f"{finished}@2", "--stage", "train", "--yes")
    assert [m.stage for m in RunRecord(str(finished)).manifests.values() if m.round == 2] == ["pairs", "search"]


def test_the_last_round_can_be_redone_however_few_models_are_kept(tmp_path, flow):
    words = ["run", "smoke", "--out", tmp_path / "run", *LEAST, "rounds=3", "flow.keep_models=1"]
    flow(*words)
    before = RunRecord(str(tmp_path / "run"))
    assert [before.has_weights(number) for number in before.rounds] == [True, False, True, True]
    flow("redo", f"{before.address}@3", "--yes")
    flow(*words)
    weights = "model/model.safetensors"
    assert RunRecord(before.address).require(3, "save").files[weights] == before.require(3, "save").files[weights]


def test_redoing_a_copy_leaves_the_originals_runs_in_mlflow(tmp_path, flow):
    flow("run", "smoke", "--out", tmp_path / "a/run", *LEAST, "rounds=1", "tracking.enabled=true")
    copy = shutil.copytree(tmp_path / "a/run", tmp_path / "b/run")
    flow("redo", f"{copy}@1", "--yes")
    flow("run", "--out", copy)
    client = mlflow.MlflowClient(local_uri(), local_uri())
    experiment = [client.get_experiment_by_name("mcts-dpo").experiment_id]
    parents = [client.search_runs(experiment, f"tags.store = '{tmp_path / place}/run'") for place in "ab"]
    assert list(map(len, parents)) == [1, 1] and len({found[0].data.tags["model"] for found in parents}) == 2


def test_a_fork_that_was_killed_says_so_until_it_is_finished(smoke, tmp_path, flow):
    words = ["fork", f"{smoke.address}@2", "--out", (fork := tmp_path / "fork"), QUIET]
    command(
        ROOT / "tests/support/crash.py",
        "write:commits/0001/train:1",
        *words,
        program=sys.executable,
        code=-signal.SIGKILL,
    )
    assert "cut off" in flow("verify", fork, code=1).out
    for name, *rest in (["status"], ["export", "--model", tmp_path / "model"], ["eval"], ["clean", "--yes"]):
        assert "cut off" in flow(name, fork, *rest, code=2).err
    flow(*words)
    assert outcome(RunRecord(str(fork))) == outcome(smoke)


@pytest.mark.parametrize(("name", "flag"), [("export", "--pairs"), ("report", "--out")])
def test_a_users_file_is_replaced_only_when_asked(smoke, tmp_path, cli, name, flag):
    (mine := tmp_path / "mine.jsonl").write_text("precious")
    (link := tmp_path / "link").symlink_to(mine)
    for target in (mine, link):
        assert "--overwrite" in cli(name, smoke.address, flag, target, code=2).err and mine.read_text() == "precious"
    cli(name, smoke.address, flag, link, "--overwrite")
    assert len(mine.read_text()) > 1000 and link.is_symlink()
    cli(name, smoke.address, flag, mine, code=0 if name == "report" else 2)


def test_exported_pairs_are_whole_answers_unless_steps_are_asked_for(smoke, tmp_path, cli):
    cli("export", smoke.address, "--pairs", tmp_path / "whole")
    rows = lines((tmp_path / "whole").read_text())
    assert len(rows) > 10 and all(row["chosen_finished"] and row["rejected_finished"] for row in rows)
    outcomes = Counter()
    for row in rows:
        question = row["prompt"].partition("\n")[0]
        total = sum(map(int, re.findall(r"[+-]?\d+", question)))
        outcomes[*((row["prompt"] + row[side]).endswith(f"####{total}") for side in ("chosen", "rejected"))] += 1
    # A step that a rollout finished rightly can have gone on wrongly in the tree itself.
    assert outcomes[True, False] > 0.9 * len(rows) and not outcomes[False, True]
    cli("export", smoke.address, "--pairs", tmp_path / "steps", "--steps")
    assert not all(row["chosen_finished"] for row in lines((tmp_path / "steps").read_text()))


def test_on_a_full_disk_nothing_is_left_half_made_and_the_right_disk_is_named(smoke, tmp_path, cli, monkeypatch):
    copy, copied = shutil.copyfile, []

    def copy_twice(source, target, **options):
        if len(copied) == 2:
            raise no_space(source, target)
        copied.append(copy(source, target, **options))

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", copy_twice)
        patch.setattr(os, "link", lambda *paths: copy_twice(*paths))
        assert f"disk that holds {tmp_path}" in cli("export", smoke.address, "--model", tmp_path / "model", code=1).err
        assert not any(tmp_path.iterdir())
        assert f"disk that holds {tmp_path}" in cli("fork", smoke.address, "--out", tmp_path / "fork", code=1).err
    cli("export", smoke.address, "--model", tmp_path / "model")
    assert {file.name for file in (tmp_path / "model").iterdir()} - {"README.md"} == {
        file.name for file in smoke.model(smoke.best()).iterdir()
    }


def test_clean_and_redo_free_a_disk_that_has_no_room_at_all(finished, cli, monkeypatch):
    (finished / "scratch/left").mkdir(parents=True, exist_ok=True)
    (finished / "scratch/left/behind").write_text("x")
    write = FolderStore.write

    def write_once_freed(store, key, content):
        if any(finished.glob("rounds/0002/save/*")):
            raise no_space(finished / key)
        write(store, key, content)

    monkeypatch.setattr(FolderStore, "write", write_once_freed)
    assert "Removed 1" in cli("clean", finished, "--yes").out
    cli("redo", f"{finished}@2", "--yes")
    assert RunRecord(str(finished)).rounds == [0, 1] and RunRecord(str(finished)).header["redone"] == 1
