import json

import pytest

from infra import models
from mcts_core.learning.normaliser import CONFIG_KEY
from tasks.record import RunRecord
from tests.support.models import weight_gap
from tests.support.needs import DATA, SMOLLM, needs_data
from tests.support.runs import command, do, one_round, opened

pytestmark = pytest.mark.slow
COLD = ["warm_start.problems=0", "data.validation_size=0", "data.test_size=0"]


def assert_trained(record, start=0):
    assert record.summary(1, "pairs")["pairs"] + record.summary(1, "pairs")["traces"] > 0
    assert weight_gap(record.model(1), record.model(start)) > 0


@pytest.mark.parametrize("objective", ["cdpo", "ipo", "sft", "rwr", "grpo", "ppo"])
def test_smoke_under_each_other_objective(warmed, prefect_url, objective):
    command(
        "run",
        "smoke",
        "--out",
        warmed,
        f"train.objective={objective}",
        "tracking.enabled=false",
        env={"PREFECT_API_URL": prefect_url},
    )
    record = RunRecord(str(warmed))
    assert_trained(record)
    assert weight_gap(record.model(2), record.model(1)) > 0


@needs_data
@pytest.mark.parametrize(
    ("objective", "file"), [("sft", "alpaca/sample_200.json"), ("dpo", "prm800k/phase1_test.jsonl")]
)
def test_train_on_given_data_with_a_supervised_set_mixed_in(tmp_path, prefect_url, objective, file):
    given = [
        f"train.objective={objective}",
        f"train.data={{source: {DATA / file}, count: 40}}",
        "train.learning_rate=3e-3",
    ]
    given += [f"train.ptx_data={DATA / 'gsm8k/test.jsonl'}", "train.ptx_batch_size=2"]
    command(
        "train", "--out", tmp_path, "model=tiny", *given, "train.batch_size=8", env={"PREFECT_API_URL": prefect_url}
    )
    assert_trained(record := RunRecord(str(tmp_path)))
    curve = json.loads(record.fetch(record.require(1, "train"), "curve.json").read_text())
    assert curve[-1]["ptx_loss"] < curve[0]["ptx_loss"]


def test_a_reward_model_from_a_runs_pairs_judges_search_best_of_n_and_ppo(smoke, warmed, tmp_path, cli):
    given = [f"model={smoke.address}@0", f"train.data={smoke.address}", "train.objective=reward", "train.held_out=0.2"]
    reward = one_round(tmp_path / "reward", *COLD, *given, "train.epochs=3", stages=("pairs", "train"))
    assert (
        reward.summary(1, "train")["held_out"]["n"] == reward.summary(1, "pairs")["held_out"] > 0 and reward.best() == 1
    )
    assert models.read_config(reward.model(1))[CONFIG_KEY]["count"] == 2 * reward.summary(1, "pairs")["held_out"]
    judge = f"judge={{kind: reward_model, model: {reward.address}}}"
    record = one_round(
        warmed, f"search.{judge}", "train.objective=ppo", "train.group.reward=judge", "search.problems=8"
    )
    assert_trained(record)
    assert len({node.score for tree in record.trees(1) for node in tree.nodes[1:]}) > 8
    found = json.loads(cli("eval", f"{warmed}@0", "--mode", "best_of_n", f"eval.{judge}", "--json").out)
    assert 0 < found["test/best_of_n"]["judge_auc"]["mean"] < 1


def test_open_ended_prompts_get_a_judges_score_and_no_accuracy(tmp_path, cli):
    (file := tmp_path / "prompts.csv").write_text("prompt\n" + "".join(f"Say {n} things\n" for n in range(15)))
    given = [
        f"data.train={file}",
        "warm_start.problems=0",
        "search.judge={kind: graded}",
        "pairs.filter=solved",
        "search.problems=4",
    ]
    assert_trained(one_round(tmp_path / "run", *given, stages=("search", "pairs", "train", "evaluate")))
    assert "not an accuracy" in cli("status", tmp_path / "run").out


def test_sft_on_reference_solutions_needs_no_search(warmed):
    assert_trained(one_round(warmed, "train.objective=sft", "train.sft_source=solutions", stages=("pairs", "train")))


def test_a_round_on_a_users_csv(tmp_path, smoke):
    rows = "".join(f"{p.question};{p.answer}\r\n" for p in list(smoke.problems("train"))[:30])
    (file := tmp_path / "Meine Aufgaben.csv").write_text(f"Sums\r\nProblem;Final Answer\r\n{rows}", encoding="utf-16")
    with opened(tmp_path / "run", f"data.train={file}", f"model={smoke.address}@0", "warm_start.problems=0") as run:
        do(run, 0, "prepare", "train")
        do(run, 1, "search", "pairs", "train", "evaluate")
        assert_trained(run)


def test_too_few_problems_to_hold_any_out_earn_a_warning(tmp_path, caplog):
    (file := tmp_path / "two.csv").write_text("question,answer\n1+1,2\n1+2,3\n")
    with opened(tmp_path / "run", f"data.train={file}") as run:
        do(run, 0, "prepare")
    assert "There is no validation set" in caplog.text and "There is no test set" in caplog.text


REAL_ROUNDS = {
    "gsm8k/train.jsonl": [
        "search.problems=16",
        "search.judge={kind: self}",
        "prompt.response_tokens=48",
        "search.inject_reference=false",
    ],
    "arc_easy/hf_train.jsonl": [
        "search.problems=12",
        "search.step=answer",
        "search.root_breadth=4",
        "prompt.response_tokens=32",
        "prompt.instruction=Reply with the letter of the right option only.",
    ],
    "mbpp/mbpp.jsonl": ["search.problems=3", "search.depth=2", "prompt.response_tokens=128"],
}


@needs_data
@pytest.mark.parametrize("file", REAL_ROUNDS)
def test_a_round_of_a_real_model_on_real_problems(tmp_path, file):
    small = [
        f"model={SMOLLM}",
        f"data.train={DATA / file}",
        "search.step=chunk",
        "search.step_tokens=16",
        "search.depth=2",
    ]
    small += ["prompt.max_tokens=1024", "pairs.filter=none", "train.keep_optimizer=false", "data.validation_size=2"]
    record = one_round(
        tmp_path, *small, *REAL_ROUNDS[file], recipe="demo", stages=("search", "pairs", "train", "evaluate")
    )
    assert record.summary(1, "pairs")["pairs"] > 0
    assert weight_gap(record.model(1), record.model(0)) > 0
