"""The three whole tasks of examples/, and what their rewards are given here and under TRL."""

import asyncio
import json
import pickle
import runpy

import pytest

from flows.recipes.configuring import load_config
from infra.data import sources
from infra.grading import open_grader
from infra.runs.record import RunRecord
from infra.tracking.client import Tracker
from mcts_core.config import GradingConfig, Source
from mcts_core.grading.verdict import Written
from tests.support.judge import judge_server
from tests.support.needs import ROOT
from tests.support.runs import do, opened

SMALL = ["data.validation_size=0", "data.test_size=0", "search.problems=4", "search.leaves=2"]


@pytest.fixture(autouse=True)
def in_the_projects_folder(monkeypatch):
    monkeypatch.chdir(ROOT)


def problems_of(task):
    return list(sources.problems(Source(source=f"examples/{task}/data.jsonl"), reader="grader"))


def rewards(task, problem, responses):
    with open_grader(load_config(f"examples/{task}/recipe.yaml").grading) as grader:
        return [grade.reward for grade in grader.grade_group_now(problem, [Written(text) for text in responses])]


def test_extraction_gives_partial_credit():
    problem = next(p for p in problems_of("extraction") if len(json.loads(p.columns["expected"])) == 2)
    whole = problem.columns["expected"]
    half = json.dumps(dict([*json.loads(whole).items()][:1]))
    assert rewards("extraction", problem, [whole, f"Here: {whole}", half, "No."]) == pytest.approx([1, 0.8, 0.6, 0])


def test_sql_is_graded_by_its_rows():
    problem = problems_of("sql")[0]
    endless = "SELECT (WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT COUNT(*) FROM n)"
    same = f"```sql\nselect * from ({problem.columns['answer']});\n```"
    assert rewards("sql", problem, [same, "SELECT -1", "SELECT FROM", endless, "Hm."]) == [1, 0.2, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["extraction", "sql", "judged"])
def test_a_round_finds_something_to_train_on(task, tmp_path):
    shown = 'prompt.examples=[{question: Ann is 9., solution: \'{"name": "Ann", "age": 9}\'}]'  # so that few will do
    with judge_server([429]) as server:
        settings = {"judged": [f"grading.judge.endpoint={server.url}"], "extraction": [shown]}.get(task, [])
        with opened(tmp_path / "run", *SMALL, *settings, recipe=f"examples/{task}/recipe.yaml") as run:
            do(run, 0, "prepare", "train")
            do(run, 1, "search", "pairs")
            assert run.record.summary(1, "pairs")["traces"] and run.record.summary(1, "search")["reward"] > 0
            assert not any("The answer is" in run.prompter.decode(tree.prompt) for tree in run.record.trees(1))


@pytest.mark.slow
def test_the_terminal_and_mlflow_have_a_reward_and_its_parts(flow, smoke, tmp_path):
    mine, out = tmp_path / "mine.py", tmp_path / "run"
    mine.write_text("def right(text, problem): return text.endswith(problem.answer)\ndef size(text): return len(text)")
    given = [f"model={smoke.model(0)}", "warm_start.problems=0", "rounds=1", "search.problems=8", "data.test_size=4"]
    given += [f"grading.function=[{mine}:right, {mine}:size]", "grading.weights=[1, -0.01]", "train.objective=grpo"]
    said = flow("run", "smoke", "--out", out, *given, "search.strategy=sample", "search.judge={kind: outcome}").out
    assert "mean reward" in said and ", size " in said
    record = RunRecord(str(out))
    logged = Tracker(record.config.tracking).parent_of(record.header, record.address)
    wanted = {"search/reward", "search/parts/size", "search/length", "train/entropy", "update/clipped_share"}
    assert wanted | {"validation/reward", "validation/parts/right/mean"} <= logged.data.metrics.keys()
    assert "small-sums (train)" in [each.dataset.name for each in logged.inputs.dataset_inputs]


RECORDER = """
import pickle
def record(completions, **given):
    hooks = {name: bool(given.pop(name) is not None) for name in ("trainer_state", "log_metric", "log_extra")}
    with open(__file__ + ".calls", "ab") as calls:
        pickle.dump(given | hooks | {"completions": completions}, calls)
    return [0.0] * len(completions)
"""


@pytest.mark.slow
def test_trl_and_we_give_a_reward_the_same_arguments(tmp_path):
    from datasets import Dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    (tmp_path / "mine.py").write_text(RECORDER)
    problem, example = problems_of("extraction")[0], runpy.run_path("examples/extraction/rewards.py")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 5, "max_steps": 1}
    trainer = GRPOTrainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)),
        [example["right_fields"], example["only_json"], runpy.run_path(str(tmp_path / "mine.py"))["record"]],
        GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", save_strategy="no", **sizes),
        Dataset.from_list([problem.columns]),
        processing_class=tokenizer,
    )
    trainer.train()
    calls = tmp_path / "mine.py.calls"
    theirs = pickle.loads(calls.read_bytes())
    calls.unlink()
    group = [Written(tokenizer.decode(ids, skip_special_tokens=True), False, ids) for ids in theirs["completion_ids"]]
    with open_grader(GradingConfig(function=f"{tmp_path}/mine.py:record")) as grader:
        asyncio.run(grader.grade_group(problem, group))
    assert pickle.loads(calls.read_bytes()) == theirs and len(theirs["prompts"]) == 4
    assert "rewards/right_fields/mean" in trainer.state.log_history[-1]
