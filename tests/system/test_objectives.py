import json
import random
from itertools import permutations

import pytest
import torch

from infra import models
from infra.runs.record import RunRecord
from mcts_core.learning.normaliser import CONFIG_KEY
from tests.support.learning import assert_learned, examples
from tests.support.models import plain_logprobs
from tests.support.needs import DATA, SMOLLM, needs_data
from tests.support.runs import do, one_round, opened

pytestmark = pytest.mark.slow
COLD = ["warm_start.problems=0", "data.validation_size=0", "data.test_size=0"]


@pytest.mark.parametrize("objective", ["dpo", "cdpo", "ipo", "sft", "rwr", "grpo", "ppo"])
def test_each_objective_moves_the_model_its_way_in_each_round(warmed, flow, objective):
    alone = ["train.nll_weight=0"]  # else that term could hide a preference loss that does nothing
    flow("run", "smoke", "--out", warmed, f"train.objective={objective}", *alone, "tracking.enabled=false")
    for number in (1, 2):
        assert_learned(RunRecord(str(warmed)), number)


@pytest.mark.parametrize("contrast", ["none", "token", "dpo"])
def test_the_tree_objective_favours_the_repaired_answers(warmed, contrast):
    repair = ["search.strategy=repair", "search.judge={kind: outcome}", "train.objective=tree", "train.epochs=2"]
    assert_learned(one_round(warmed, *repair, f"train.contrast={contrast}", "train.contrast_weight=1"))


@pytest.mark.parametrize(
    "search", [["search.strategy=sample"], ["search.strategy=repair", "trainer.ranks=2", "trainer.zero=3"]], ids=str
)
def test_a_student_comes_closer_to_its_teacher_with_no_labels(smoke, tmp_path, search):
    (tmp_path / "prompts.json").write_text(json.dumps([{"question": f"{a}+{b}"} for a in range(8) for b in range(8)]))
    given = [f"data.train={{source: {tmp_path}/prompts.json, kind: open}}", "search.judge={kind: outcome}", *search]
    given += ["train.objective=distill", f"train.teacher={smoke.address}@0", "train.learning_rate=1e-3"]
    record = one_round(tmp_path / "run", *COLD, *given, "search.problems=32", "search.leaves=2", "train.batch_size=8")
    traces = [(bundle.prompt + trace.prefix, trace.tokens) for bundle in examples(record, 1) for trace in bundle.traces]

    def logprobs(folder):
        model = models.load_model(folder, "float32")
        return torch.tensor([logprob for trace in traces for logprob in plain_logprobs(model, *trace)])

    before, after = ((logprobs(record.model(n)) - logprobs(smoke.model(0))).square().mean() for n in (0, 1))
    assert after < 0.95 * before


def test_a_teacher_needs_the_students_vocabulary(smoke, tmp_path, cli):
    given = [f"model={smoke.address}", "train.objective=distill"]
    assert "needs train.teacher" in cli("run", "smoke", "--out", tmp_path / "a", *given, code=2).err
    refusal = cli("run", "smoke", "--out", tmp_path / "b", *given, f"train.teacher={SMOLLM}", code=2).err
    assert "another vocabulary" in refusal


def test_a_value_model_learns_which_beginnings_end_right(smoke, tmp_path):
    given = [f"model={smoke.address}@0", f"train.data={smoke.address}", "train.objective=value", "train.epochs=3"]
    with opened(tmp_path, *COLD, *given) as run:
        do(run, 0, "prepare", "train")
        for number in (1, 2):
            do(run, number, "pairs", "train")
        assert_learned(run.record, 2)


def test_accuracy_rises_from_the_models_own_samples(tmp_path, flow):
    """The answer is a question's first digit. The model has been taught to give the last one twice as often."""
    rng, questions = random.Random(0), [f"{a} {b} {c}" for a, b, c in permutations("123456789", 3)]
    habits = [{"prompt": q, "completion": f"####{rng.choice(q[0] + 2 * q[-1])}"} for q in questions * 4]
    (tmp_path / "habits.json").write_text(json.dumps(habits))
    (tmp_path / "task.json").write_text(json.dumps([{"question": q, "answer": q[0]} for q in questions]))
    taught = ["train.objective=sft", f"train.data={tmp_path}/habits.json", "train.learning_rate=2e-3"]
    start = one_round(tmp_path / "start", *COLD, *taught, "train.epochs=2", stages=("pairs", "train"))
    given = [f"model={start.model(1)}", f"data.train={tmp_path}/task.json", "warm_start.problems=0"]
    given += ["search.problems=188", "train.learning_rate=6e-4", "eval.test=always", "tracking.enabled=false"]
    flow("run", "smoke", "--out", tmp_path / "run", *given)
    before, after = (RunRecord(str(tmp_path / "run")).evaluations(number)["test"].summary for number in (0, 2))
    assert after["low"] > before["high"], (before["accuracy"], after["accuracy"])


def test_the_reward_objective_widens_the_score_gap(smoke, tmp_path):
    given = [f"model={smoke.address}@0", f"train.data={smoke.address}", "train.objective=reward", "train.epochs=3"]
    with opened(tmp_path, *COLD, *given) as run:
        do(run, 0, "prepare", "train")
        for number in (1, 2):  # the first makes the head that the second starts from
            do(run, number, "pairs", "train")
        assert_learned(run.record, 2)


@needs_data
@pytest.mark.parametrize(
    ("objective", "file"), [("sft", "alpaca/sample_200.json"), ("dpo", "prm800k/phase1_test.jsonl")]
)
def test_train_on_given_data_with_a_supervised_set_mixed_in(tmp_path, flow, objective, file):
    given = [
        f"train.objective={objective}",
        f"train.data={{source: {DATA / file}, count: 40}}",
        "train.learning_rate=3e-3",
    ]
    given += [f"train.ptx_data={DATA / 'gsm8k/test.jsonl'}", "train.ptx_batch_size=2"]
    flow("train", "--out", tmp_path, "model=tiny", *given, "train.batch_size=8")
    assert_learned(record := RunRecord(str(tmp_path)))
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
    assert_learned(record)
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
    assert_learned(one_round(tmp_path / "run", *given, stages=("search", "pairs", "train", "evaluate")))
    assert "not an accuracy" in cli("status", tmp_path / "run").out


def test_sft_on_reference_solutions_needs_no_search(warmed):
    assert_learned(one_round(warmed, "train.objective=sft", "train.sft_source=solutions", stages=("pairs", "train")))


def test_a_round_on_a_users_csv(tmp_path, smoke):
    rows = "".join(f"{p.question};{p.answer}\r\n" for p in list(smoke.problems("train"))[:30])
    (file := tmp_path / "Meine Aufgaben.csv").write_text(f"Sums\r\nProblem;Final Answer\r\n{rows}", encoding="utf-16")
    with opened(tmp_path / "run", f"data.train={file}", f"model={smoke.address}@0", "warm_start.problems=0") as run:
        do(run, 0, "prepare", "train")
        do(run, 1, "search", "pairs", "train", "evaluate")
        assert_learned(run.record)


def test_too_few_problems_to_hold_any_out_earn_a_warning(tmp_path, caplog):
    (file := tmp_path / "two.csv").write_text("question,answer\n1+1,2\n1+2,3\n")
    with opened(tmp_path / "run", f"data.train={file}") as run:
        do(run, 0, "prepare")
    assert "There is no validation set" in caplog.text and "There is no test set" in caplog.text


REAL_ROUNDS = {
    "gsm8k/train.jsonl": [
        "search.problems=5",
        "search.judge={kind: self}",
        "prompt.response_tokens=48",
        "search.inject_reference=false",
    ],
    "arc_easy/hf_train.jsonl": [
        "search.problems=8",
        "search.step=answer",
        "search.root_breadth=4",
        "prompt.response_tokens=32",
        "prompt.instruction=Reply with the letter of the right option only.",
    ],
    "mbpp/mbpp.jsonl": ["search.problems=2", "search.depth=2", "prompt.response_tokens=96"],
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
    assert_learned(record, most=3)
