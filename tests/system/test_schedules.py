"""A learner that lives across rounds, saving behind the engine, and overlapping rounds. No disturbance changes them."""

import shutil
import signal
import threading
from dataclasses import replace

import pytest

from infra.runs.pace import pace
from infra.runs.record import RunRecord
from infra.store.folder import FolderStore
from infra.tracking.live import LiveFeed
from infra.trainer.learner import Learner
from infra.workbench import Workbench
from tasks import search
from tasks.early import EarlyJournal
from tests.infrastructure.test_trainer import fork_servers
from tests.support.learning import assert_learned
from tests.support.models import plain_logprobs, weight_gap
from tests.support.needs import ROOT
from tests.support.runs import command, outcome

pytestmark = pytest.mark.slow
QUIET = ["tracking.enabled=false", "flow.retry_seconds=0"]
OVERLAPPED = [*QUIET, "search.sampling=overlapped", "rounds=4", "search.problems=16", "flow.keep_models=1"]


def assert_same(out, undisturbed):
    record, last = RunRecord(str(out)), undisturbed.rounds[-1]
    assert outcome(record) == outcome(undisturbed) and weight_gap(record.model(last), undisturbed.model(last)) < 1e-6


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def preceded(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, preceded)


def ranks():
    return [rank for server in fork_servers() for rank in server.children()]


def test_one_learner_serves_all_rounds_and_the_engine_works_while_it_saves(warmed, smoke, flow, monkeypatch):
    seen, loaded, answered = [], [], threading.Event()

    def hold_the_save(learner):
        seen.append([rank.pid for rank in ranks()])
        assert answered.wait(120), "the engine waited for the save"
        answered.clear()

    before(monkeypatch, Learner, "save", hold_the_save)
    before(monkeypatch, EarlyJournal, "settled", lambda journal: journal.stored or answered.set())
    before(
        monkeypatch, Workbench, "serve", lambda _, model, *rest: loaded.append((model / "model.safetensors").resolve())
    )
    flow("run", "smoke", "--out", warmed, *QUIET)
    assert seen[0] == seen[1] != [] and not ranks()
    assert ["memfd" in file.name for file in loaded[:3]] == [False, True, True]
    assert_same(warmed, smoke)
    figures = pace(RunRecord(str(warmed)), 2)
    assert 0 < figures["idle_share"] < 1 and figures["tokens_per_second"] > 0


MOMENTS = {
    "while it waits": (search, "collect_trees", lambda run, number: number == 2),
    "in an update": (LiveFeed, "add", lambda feed, step, *_: feed.name == "train" and step == 7),
    "in a handover": (Workbench, "serve", lambda bench, model, *_: model.name == "handover"),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_learner_that_alone_is_killed_changes_nothing(warmed, smoke, flow, monkeypatch, moment):
    owner, name, is_now = MOMENTS[moment]
    killed = []

    def kill(*arguments):
        if not killed and is_now(*arguments):
            killed.extend(ranks())
            for rank in killed:
                rank.kill()

    before(monkeypatch, owner, name, kill)
    flow("run", "smoke", "--out", warmed, *QUIET)
    assert killed
    assert_same(warmed, smoke)


def test_nothing_is_kept_that_was_made_with_weights_whose_save_failed(warmed, flow, monkeypatch):
    """On a GPU, a second training gives other weights. So it does here, with another seed."""
    failed, upload, learn = [], FolderStore.upload, Learner.learn

    def fail_once(store, key, file):
        if "0001/train" in key and not failed:
            failed.append(key)
            raise OSError("the disk hiccuped")
        upload(store, key, file)

    monkeypatch.setattr(FolderStore, "upload", fail_once)
    monkeypatch.setattr(Learner, "learn", lambda self, job, *rest: learn(self, replace(job, seed=len(failed)), *rest))
    flow("run", "smoke", "--out", warmed, *QUIET, "eval.every=2", "train.learning_rate=1e-3", "search.problems=16")
    assert failed and error_of_samples(RunRecord(str(warmed)), 2, 1) < 1e-3


def error_of_samples(record, number, model):
    steps = [(tree.prompt, tree.nodes[1]) for tree in record.trees(number)][:6]
    folder = record.model(model)
    return max(abs(sum(node.logprobs) - sum(plain_logprobs(folder, prompt, node.tokens))) for prompt, node in steps)


def test_overlapping_rounds_sample_one_round_behind_and_survive_kills(warmed, flow, monkeypatch, tmp_path):
    disturbed, searching = shutil.copytree(warmed, tmp_path / "disturbed"), threading.Event()

    def wait_for_the_next_search(learner, job, *_):
        assert job.first_update or searching.wait(120), "round 2 waited for the training of round 1"

    before(monkeypatch, search, "collect_trees", lambda run, number: number == 2 and searching.set())
    before(monkeypatch, Learner, "learn", wait_for_the_next_search)
    flow("run", "smoke", "--out", warmed, *OVERLAPPED, "flow.keep_models=null")
    record = RunRecord(str(warmed))
    assert list(record.validation_scores()) == [0, 1, 2, 3, 4]
    for number, model in ((2, 0), (3, 1), (4, 2)):
        assert error_of_samples(record, number, model) < 1e-3 < error_of_samples(record, number, model + 1)
    assert_learned(record, 3)
    words = ["run", "smoke", "--out", disturbed, *OVERLAPPED]
    for moment in ("infra.tracking.live.LiveFeed.add::20", "swap:commits/0003/train:1"):
        command(ROOT / "tests/support/crash.py", moment, *words, program="python", code=-signal.SIGKILL)
    flow(*words)
    assert_same(disturbed, record)


def test_a_run_that_is_killed_in_an_update_of_its_living_learner_changes_nothing(warmed, smoke, flow):
    words = ["run", "smoke", "--out", warmed, *QUIET]
    moment = "tasks.checkpoints.Checkpoints.add:0002-train:2"
    command(ROOT / "tests/support/crash.py", moment, *words, "trainer.checkpoint_every=1", program="python", code=-9)
    assert "resuming from a checkpoint" in flow(*words).err
    assert_same(warmed, smoke)
