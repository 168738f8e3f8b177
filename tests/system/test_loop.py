"""Whole runs through the command, with real Prefect, DeepSpeed and MLflow."""

import json
import shutil

import mlflow
import pytest
import transformers

from flows.recipes.configuring import load_config
from flows.scheduling.rounds import reason_to_stop
from infra.run import Run
from infra.runs.record import RunRecord
from infra.store.lease import Lease
from infra.tracking.client import local_uri
from mcts_core.errors import DamagedFileError, LeaseError
from mcts_core.learning.examples import ExampleGroup
from tests.support.learning import assert_learned
from tests.support.models import plain_logprobs, weight_gap
from tests.support.runs import do, lines, opened

pytestmark = pytest.mark.slow


def test_smoke_has_pairs_in_each_round_and_each_round_searches_with_the_last_ones_weights(smoke, cli):
    state = json.loads(cli("status", smoke.address, "--json").out)
    assert state["format"] == 2 and [entry["round"] for entry in state["rounds"]] == [0, 1, 2]
    assert all(entry["trees"] == 48 and entry["pairs"] > 0 for entry in state["rounds"][1:])
    scores = [entry["eval"]["validation"] for entry in state["rounds"]]
    assert all(score["low"] <= score["accuracy"] <= score["high"] and score["n"] > 50 for score in scores)
    assert scores[state["best"]]["accuracy"] == max(score["accuracy"] for score in scores)
    assert {entry["round"] for entry in state["rounds"] if "test" in entry["eval"]} == {0, state["best"]}
    for number in (1, 2):
        tree = next(smoke.trees(number))
        assert_learned(smoke, number)
        expected = plain_logprobs(smoke.model(number - 1), tree.prompt, tree.nodes[1].tokens)
        assert tree.nodes[1].logprobs == pytest.approx(expected, abs=1e-4)
    assert smoke.output.stdout.split()[:3] == ["round", "trees", "pairs"]
    warned = [line for line in smoke.output.stderr.splitlines() if "warning" in line.lower()]
    assert warned == []


def test_a_rounds_warnings_go_to_standard_error(warmed, flow):
    output = flow(
        "run", "--out", warmed, "rounds=1", "search.problems=4", "pairs.min_margin=99", "tracking.enabled=false"
    )
    assert "warning: Round 1 has nothing to train on" in output.err and "warning: Round 1: " in output.err
    assert "warning:" not in output.out


def test_rounds_see_new_problems_and_never_held_out_ones(smoke):
    seen = [{tree.problem for tree in smoke.trees(number)} for number in (1, 2)]
    seen += [{problem.key for problem in smoke.problems(name)} for name in ("validation", "test")]
    assert len(set().union(*seen)) == sum(map(len, seen))


def test_mlflow_has_a_parent_with_curves_and_a_child_a_round(smoke):
    client = mlflow.MlflowClient(local_uri(), local_uri())
    experiment = client.get_experiment_by_name("mcts-dpo").experiment_id
    runs = {r.data.tags["mcts_dpo.key"]: r for r in client.search_runs([experiment])}
    parent, child = runs[smoke.header["id"]], runs[f"{smoke.header['id']}/1"]
    curve = client.get_metric_history(parent.info.run_id, "validation/accuracy")
    assert {point.step: point.value for point in curve} == smoke.validation_scores()
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id and child.data.tags[
        "model"
    ] == smoke.model_address(1)
    assert child.data.params["train.objective"] == "dpo"
    best = {name: manifest.summary["accuracy"] for name, manifest in smoke.evaluations(smoke.best()).items()}
    assert {name: parent.data.metrics[f"best/{name}/accuracy"] for name in ("validation", "test")} == best
    assert {"rounds", "version", "hardware", "prefect.flow_run"} <= parent.data.tags.keys()
    worked = sum(manifest.seconds for manifest in smoke.manifests.values() if manifest.round == 1)
    assert child.info.end_time - child.info.start_time == pytest.approx(1000 * worked, abs=2)
    assert {
        "search/sampled_tokens",
        "search/cached_tokens",
        "pairs/tokens_per_example",
        "seconds/train",
    } <= child.data.metrics.keys()
    assert {item.path for item in client.list_artifacts(child.info.run_id)} == {
        "model",
        "pairs.json",
        "predictions",
        "report.html",
    }


def test_a_run_resumes_extends_and_lets_operational_settings_change(finished, flow):
    before = RunRecord(str(finished)).manifests
    changes = [
        "rounds=3",
        "engine.max_requests=7",
        "trainer.row_tokens=99",
        "flow.keep_models=1",
        "tracking.enabled=false",
    ]
    flow("run", "smoke", "--out", finished, *changes)
    after = RunRecord(str(finished))
    assert after.rounds == [0, 1, 2, 3] and all(
        after.manifests[name] == each for name, each in before.items() if each.stage != "save"
    )
    assert after.require(3, "train").details["first_update"] == sum(
        after.summary(n, "train")["updates"] for n in (1, 2)
    )
    kept = {int(file.parts[-5]) for file in finished.glob("rounds/*/[st]*/*/model/model.safetensors")}
    assert kept == {0, after.best(), after.published(), 2, 3}  # with tracking off, MLflow keeps its former champion


@pytest.mark.parametrize(
    "change", ["train.beta=0.2", "search.depth=1", "seed=1", "data.test_size=9", "warm_start.epochs=9"]
)
def test_a_change_to_finished_results_is_refused_by_name(smoke, cli, change):
    assert (
        f"depend on {change.partition('=')[0]} (was" in cli("run", "smoke", "--out", smoke.address, change, code=2).err
    )


def test_a_mistake_found_inside_a_stage_is_not_retried(tmp_path, flow):
    (tmp_path / "open.csv").write_text("question\nWhy?\n")
    done = flow("run", "smoke", "--out", tmp_path / "run", f"data.train={tmp_path}/open.csv", code=2)
    assert done.err.count("\n") == 1 and "search.judge.kind" in done.err


def test_stages_run_on_their_own_and_other_pairs_need_no_other_search(warmed, flow, smoke):
    flow("search", "--out", warmed, "tracking.enabled=false")
    searched = RunRecord(str(warmed)).require(1, "search")
    flow("pairs", "--out", warmed, "pairs.forks=path")
    record = RunRecord(str(warmed))
    assert record.require(1, "search") == searched and record.rounds == [0]
    assert 0 < record.summary(1, "pairs")["pairs"] < smoke.summary(1, "pairs")["pairs"]


def test_pitfall_13_an_empty_round_is_recorded_and_skipped(warmed):
    with opened(warmed, "pairs.min_margin=99", "search.problems=4") as run:
        for number in (1, 2):
            do(run, number, "search", "pairs", "train", "evaluate")
        assert (
            run.record.summary(2, "train") == {"updates": 0}
            and run.record.model(2) == run.record.model(0)
            and run.record.best() == 0
        )


def test_offline_sampling_and_a_moving_reference(warmed):
    with opened(warmed, "search.sampling=offline", "train.reference=moving", "search.problems=16") as run:
        for number in (1, 2):
            do(run, number, "search", "pairs", "train")
        tree, curve = (
            next(run.record.trees(2)),
            json.loads(run.record.fetch(run.record.require(2, "train"), "curve.json").read_text()),
        )
        assert tree.nodes[1].logprobs == pytest.approx(
            plain_logprobs(run.record.model(0), tree.prompt, tree.nodes[1].tokens), abs=1e-4
        )
        assert curve[0]["margin"] == pytest.approx(0, abs=1e-4)


def test_a_significantly_worse_round_is_not_built_on_and_patience_runs_out(warmed):
    with opened(warmed, "train.learning_rate=0.3", "flow.patience=1") as run:
        assert not reason_to_stop(run, 1, one_round=False)
        do(run, 1, "search", "pairs", "train", "evaluate")
        assert run.plan(2).start == 0 and "has not improved" in reason_to_stop(run, 2, one_round=False)
    with Run(str(warmed), load_config("smoke", ["train.promotion=latest"])) as run:
        assert run.plan(2).start == 1


def test_the_round_after_one_that_did_harm_has_half_its_rate(warmed, monkeypatch):
    with opened(warmed, "train.learning_rate=null") as run:
        do(run, 1, "search", "pairs", "train", "evaluate")
        monkeypatch.setattr("infra.runs.record.RunRecord.best", lambda *_, **__: 0)
        monkeypatch.setattr("infra.runs.rounds.is_setback", lambda *_: True)
        do(run, 2, "search", "pairs", "train")
        first, second = (run.record.summary(number, "train")["peak_rate"] for number in (1, 2))
        assert run.plan(2).start == 0 and second <= first / 2


def test_export(smoke, cli, tmp_path):
    cli("export", smoke.address, "--pairs", tmp_path / "pairs.jsonl", "--model", tmp_path / "model", "--steps")
    rows = lines((tmp_path / "pairs.jsonl").read_text())
    assert len(rows) == sum(smoke.summary(number, "pairs")["pairs"] for number in (1, 2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    bundle = next(smoke.read(ExampleGroup, smoke.require(1, "pairs"), "examples.jsonl"))
    trained = bundle.prompt + bundle.pairs[0].prefix + bundle.pairs[0].chosen
    assert tokenizer.encode(rows[0]["prompt"] + rows[0]["chosen"]) == [
        t for t in trained if t != tokenizer.eos_token_id
    ]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").num_parameters() > 0
    assert weight_gap(tmp_path / "model", smoke.model(smoke.best())) == 0


def test_damage_is_named_and_the_last_good_round_stays_usable(finished, cli, tmp_path):
    [weights] = finished.glob("rounds/0002/save/*/model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with opened(finished, "rounds=3") as run, pytest.raises(DamagedFileError, match="safetensors is damaged"):
        do(run, 3, "search")
    cli("export", f"{finished}@1", "--model", tmp_path / "good")
    shutil.rmtree(finished / "commits/0001")
    assert "which is gone or has changed" in cli("run", "smoke", "--out", finished, code=2).err


def test_a_stage_that_outlived_its_parent_does_not_commit_under_old_settings(warmed):
    with opened(warmed, "search.problems=2") as orphan:
        pass
    with opened(warmed, "search.problems=3"), orphan, pytest.raises(LeaseError, match=r"has changed search\.problems"):
        do(orphan, 1, "search")


def test_a_holder_that_lost_its_lease_commits_nothing(warmed):
    with opened(warmed, "search.problems=2") as run:
        (warmed / "leases/run.json").unlink()
        with Lease(run.record.store, "leases/run.json", 60), pytest.raises(LeaseError, match="lost its lease"):
            do(run, 1, "search")
    assert RunRecord(str(warmed)).get(1, "search") is None
