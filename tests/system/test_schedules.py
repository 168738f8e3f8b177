"""A learner that lives across rounds, saves that are rare, and overlapping rounds. No disturbance changes them."""

import shutil
import signal
import threading
from dataclasses import replace

import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter

from flows.scheduling.table import Stage, perform
from infra.engines.embedded.engine import EmbeddedEngine
from infra.runs.record import RunRecord
from infra.runs.views.pace import pace
from infra.tracking.live import LiveFeed
from infra.trainer.learner import Learner
from tasks import search
from tests.infrastructure.test_trainer import fork_servers
from tests.support.learning import assert_learned
from tests.support.models import plain_logprobs, weight_gap
from tests.support.needs import ROOT
from tests.support.runs import command, opened, outcome
from tests.support.services import wait_for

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


def weights_file(model):
    return (model / "model.safetensors").resolve()


def ranks():
    return [rank for server in fork_servers() for rank in server.children()]


def test_one_learner_serves_all_rounds_and_hands_its_weights_over_in_memory(warmed, smoke, flow, monkeypatch):
    seen, loaded = [], []
    before(monkeypatch, Learner, "measure", lambda _: seen.append([rank.pid for rank in ranks()]))
    before(monkeypatch, EmbeddedEngine, "load_weights", lambda _, model, *rest: loaded.append(weights_file(model)))
    flow("run", "smoke", "--out", warmed, *QUIET)
    assert seen[0] == seen[1] != [] and not ranks()
    assert ["memfd" in file.name for file in loaded[:3]] == [False, True, True]
    assert_same(warmed, smoke)
    figures = pace(RunRecord(str(warmed)), 2)
    assert 0 < figures["idle_share"] < 1 and figures["tokens_per_second"] > 0


MOMENTS = {
    "while it waits": (search, "collect_trees", lambda run, number: number == 2),
    "in an update": (LiveFeed, "add", lambda feed, step, *_: feed.name == "train" and step == 7),
    "in a handover": (EmbeddedEngine, "load_weights", lambda engine, model, *_: model.name.startswith("handover")),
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


def test_a_round_whose_weights_come_out_otherwise_is_gone_on_from_with_a_warning_and_not_exported(
    warmed, flow, monkeypatch, tmp_path
):
    """On another machine, a second training may give other weights. So it does here, with more passes."""
    settings, begin = [*QUIET, "train.learning_rate=1e-3", "search.problems=16", "eval.every=2"], Learner._begin
    with opened(warmed, *settings) as run:
        for name in ("search", "pairs", "train"):
            perform(run, Stage(name, 1))

    def begin_otherwise(learner, job):
        begin(learner, replace(job, train=job.train.model_copy(update={"epochs": 5})))

    monkeypatch.setattr(Learner, "_begin", begin_otherwise)
    assert "cannot be made again" in flow("export", f"{warmed}@1", "--model", tmp_path / "model", code=2).err
    assert "round 1 has given other weights" in flow("run", "smoke", "--out", warmed, *settings).err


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
    moment = "infra.runs.writing.checkpoints.Checkpoints.add:round-2:2"
    command(ROOT / "tests/support/crash.py", moment, *words, "trainer.checkpoint_every=1", program="python", code=-9)
    assert "resuming from a checkpoint" in flow(*words).err
    assert_same(warmed, smoke)


def test_a_kill_between_two_saves_changes_nothing_and_any_round_can_be_exported(warmed, smoke, flow, tmp_path):
    words = ["run", "smoke", "--out", warmed, *QUIET, "eval.every=2", "train.promotion=latest"]
    command(ROOT / "tests/support/crash.py", "upload:0002/save:2", *words, program="python", code=-9)
    assert (RunRecord(str(warmed)).rounds, RunRecord(str(warmed)).stored_rounds) == ([0, 1, 2], [0])
    assert "Round 1 is not saved, and is trained again" in flow(*words).err
    record = RunRecord(str(warmed))
    assert record.stored_rounds == [0, 2] and weight_gap(record.model(2), smoke.model(2)) < 1e-6
    flow("export", f"{warmed}@1", "--model", tmp_path / "first")
    assert weight_gap(tmp_path / "first", smoke.model(1)) < 1e-6
    flow("eval", f"{warmed}@1", "--set", "validation")
    assert outcome(RunRecord(str(warmed)))[1][1]["validation"] == smoke.validation_scores()[1]


def test_prefect_knows_which_stage_needed_which(warmed, flow):
    flow("run", "smoke", "--out", warmed, *QUIET, "rounds=1", "search.problems=8")

    def needs():
        with get_client(sync_client=True) as client:
            started = FlowRunFilter(start_time={"is_null_": False})  # a scheduled run would sort first
            [latest] = client.read_flow_runs(flow_run_filter=started, sort="START_TIME_DESC", limit=1)
            found = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [latest.id]}))
        names = {each.id: each.name for each in found}
        return {each.name: {names.get(need.id) for need in each.task_inputs.get("wait_for", ())} for each in found}

    wait_for(lambda: needs().get("round 1 evaluate") == {"round 1 train", "round 1 save"}, 60)
    assert (needs()["round 1 pairs"], needs()["round 1 train"]) == ({"round 1 search"}, {"round 1 pairs"})
