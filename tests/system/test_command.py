"""What needs no server."""

import json
import shutil
import subprocess
import sys

import pytest

from infra.runs.record import RunRecord
from tasks.report import render_report
from tests.support.needs import ROOT
from tests.support.runs import lines, opened


def test_help_imports_nothing_heavy():
    code = "import sys, flows.cli; flows.cli._app(); print({'torch', 'prefect', 'mlflow', 'pydantic'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run smoek --out new", "did you mean smoke"),
        ("run smoke --out new rounds=many", "rounds: should be a valid integer"),
        ("run smoke --out new data.train=gsm8", "did you mean gsm8k"),
        ("run smoke --out new data.train=bad.csv", "bad.csv, line 2"),
        ("run smoke --out new model=./none", "no model folder"),
        ("run smoke --out new engine.kind=sglang", "SGLANG_PYTHON"),
        ("run smoke --out new grading.function=none:f", "No module named"),
        ("run smoke --out .", "holds files but no run"),
        ("run smoke --out gs://bucket/x", "s3://"),
        ("run --out new", "name a recipe"),
        ("status new", "there is no run"),
        ("deploy", "no Prefect server"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message_and_writes_nothing(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.csv").write_text("question,answer\na,\n")
    output = cli(*words.split(), code=2)
    assert message in output.err and output.err.count("\n") == 1 and not output.out and not (tmp_path / "new").exists()


def test_data_show_and_grade(cli, tmp_path):
    (file := tmp_path / "mine.csv").write_text("Nr,Frage,Antwort\n1,Bond?,007\n")
    shown = lines(cli("data", "show", file, "columns.question=Frage", "columns.answer=Antwort", "columns.id=Nr").out)
    assert shown[0].pop("prompt")[0]["content"].startswith("Bond?")
    assert shown == [{"id": "1", "kind": "math", "question": "Bond?", "answer": "007", "choices": [], "solution": ""}]
    rows = [
        {"kind": "math", "response": "So 7.", "answer": 7, "My_Note": [1.5], "correct": False},
        {"kind": "choice", "response": "The answer is y.", "answer": "A", "choices": ["x", "y"]},
    ]
    file.write_text("\n".join(map(json.dumps, rows)))
    assert lines(cli("grade", file).out) == [
        rows[0] | {"correct": True, "verdict": "correct"},
        rows[1] | {"correct": False, "verdict": "wrong"},
    ]


def test_a_hub_style_data_set_loads_through_datasets(cli, tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps({"question": split, "answer": "1+1=<<1+1=2>>2\n#### 2"}))
    [shown] = lines(cli("data", "show", f"hf:{tmp_path}", "split=test").out)
    assert (shown["question"], shown["answer"], shown["solution"]) == ("test", "2", "1+1=2")


def test_doctor_finds_what_would_fail(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "FAIL" not in cli("doctor", "smoke").out + cli("doctor", "smoke", "--out", "a/b").out
    assert not any(tmp_path.iterdir())
    found = cli(
        "doctor",
        "smoke",
        "--out",
        tmp_path,
        "engine.urls=http://127.0.0.1:1",
        "flow.pools.train=gpu",
        "tracking.uri=http://127.0.0.1:1",
        code=2,
    )
    assert [line.split()[1] for line in found.out.splitlines() if line.startswith("FAIL")] == [
        "engine",
        "prefect",
        "mlflow",
    ]


def test_a_stored_run_of_format_1_opens_whole(cli, tmp_path):
    stored = shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "run")
    record = RunRecord(str(stored))
    for manifest in record.manifests.values():
        record.files.get(manifest.folder, manifest.files)
    assert [entry["trees"] for entry in json.loads(cli("status", stored, "--json").out)["rounds"]] == [0, 2]
    assert len(list(record.trees(1))) == 2 and record.predictions(1, "eval-validation-greedy") and render_report(record)
    cli("export", stored, "--steps", "--pairs", tmp_path / "pairs.jsonl", "--model", tmp_path / "model")
    assert len(lines((tmp_path / "pairs.jsonl").read_text())) == record.summary(1, "pairs")["pairs"] > 0
    (tmp_path / "config.yaml").write_text(json.dumps(record.header["config"]))
    with opened(stored, "rounds=2", recipe=str(tmp_path / "config.yaml")) as run:
        assert run.engine(1)
