"""Evaluation, comparison and `solve`."""

import json
from dataclasses import replace

import pytest

from infra.runs.record import RunRecord
from mcts_core import records
from tasks.evaluate import evaluate_set
from tests.support.runs import opened

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["greedy", "sample", "best_of_n", "search"])
def test_changing_the_gold_answers_changes_no_prediction(finished, mode):
    with opened(finished, "eval.samples=4") as run:
        honest = list(run.record.problems("test"))[: 64 if mode == "greedy" else 24]  # so that some are right
        altered = [replace(problem, answer="-1", solution="The answer is -1.") for problem in honest]
        first, second = (
            run.record.predictions(2, evaluate_set(run, 2, "x", mode, problems).stage) for problems in (honest, altered)
        )
    assert [[r.text for r in p.decoded.responses] for p in first] == [
        [r.text for r in p.decoded.responses] for p in second
    ]
    assert [p.decoded.pick for p in first] == [p.decoded.pick for p in second]
    assert any("correct" in p.verdicts for p in first) and not any("correct" in p.verdicts for p in second)


def test_eval_of_any_model_on_several_sets_is_stored_and_not_repeated(smoke, cli, tmp_path):
    for name, problems in (("one", list(smoke.problems("test"))[:10]), ("two", list(smoke.problems("validation"))[:6])):
        records.write_lines(
            tmp_path / f"{name}.jsonl", (replace(p, subject="ab"[n % 2]) for n, p in enumerate(problems))
        )
    words = [
        "eval",
        smoke.model(2),
        "--set",
        tmp_path / "one.jsonl",
        "--set",
        tmp_path / "two.jsonl",
        "--mode",
        "sample",
    ]
    words += ["--out", tmp_path / "out", "prompt.response_tokens=16", "eval.samples=4"]
    found = json.loads(cli(*words, "--json").out)
    assert [summary["n"] for summary in found.values()] == [10, 6] and list(found["one/sample"]["pass_at"]) == [
        "1",
        "2",
        "4",
    ]
    stored = RunRecord(str(tmp_path / "out")).manifests
    table = cli(*words).out
    assert "pass@4" in table and "subject b" in table and RunRecord(str(tmp_path / "out")).manifests == stored


def test_a_judge_is_measured_on_labelled_solutions(finished, cli, tmp_path):
    def area(flipped):
        rows = [{"question": "1+1+1", "response": f"####{n}", "correct": (n == 3) != flipped} for n in range(9)]
        (file := tmp_path / "labelled.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return json.loads(cli("eval", finished, "--judge", file, "--json").out)

    assert area(False)["n"] == 9 and area(False)["mean"] + area(True)["mean"] == pytest.approx(1)


def test_compare(smoke, finished, cli):
    with opened(finished, "engine.max_requests=5"):
        pass
    words = ["compare", f"{smoke.address}@0", f"{finished}@2", "--set", "validation"]
    result, scores = json.loads(cli(*words, "--json").out), smoke.validation_scores()
    change = result["difference"]
    assert change["mean"] == pytest.approx(scores[2] - scores[0]) == (change["won"] - change["lost"]) / change["n"]
    assert (
        result["settings"] == {"engine.max_requests": [None, 5]}
        and result["b"]["search_tokens"] > result["a"]["search_tokens"] == 0
    )
    assert f"B won {change['won']} and lost {change['lost']}" in cli(*words).out


def test_solve_draws_a_tree_and_no_escape_codes(smoke, cli):
    drawing = cli("solve", "12+3-1\x1b[2J[bold]", "--model", smoke.address).out
    assert "* N=" in drawing and "└──" in drawing and "\x1b" not in drawing and "[bold]" in drawing
