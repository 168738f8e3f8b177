"""No held-out problem is trained on or shown, whichever way it comes."""

import json

import pytest

from infra.runs.record import RunRecord
from mcts_core import UserError
from tests.support.runs import LEAST, do, opened

SUMS = [(f"{n}+{n % 3 + 1}", str(n + n % 3 + 1)) for n in range(10, 40)]
FORMS = {
    "problems": lambda q, a: {"question": q, "answer": a},
    "chat": lambda q, a: {
        "messages": [
            {"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, ("Hi", "Hello", q, a), strict=True)
        ]
    },
    "alpaca": lambda q, a: {"instruction": "Add these.", "input": q, "output": a},
    "wrapped": lambda q, a: {"prompt": f"Work it out: {q}. Be brief.", "completion": a},
    "pairs": lambda q, a: {"prompt": f"{q}\n", "chosen": a, "rejected": "0"},
}


def write(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


@pytest.fixture
def settings(tmp_path):
    rows = [FORMS["problems"](*each) for each in SUMS]
    return [*LEAST, f"data.train={write(tmp_path / 'problems.jsonl', rows)}"]


@pytest.mark.parametrize("form", FORMS)
def test_given_data_loses_its_held_out_problems_and_no_others(tmp_path, settings, form):
    given = write(tmp_path / "given.jsonl", [FORMS[form](*each) for each in SUMS])
    objective = "dpo" if form == "pairs" else "sft"
    with opened(tmp_path / "run", *settings, f"train.data={given}", f"train.objective={objective}") as run:
        do(run, 0, "prepare", "train")
        do(run, 1, "pairs")
    assert run.record.summary(1, "pairs")["problems_with_examples"] == len(SUMS) - 4
    assert run.record.summary(1, "pairs")["dropped"] == {"held_out_problem": 8 if form == "chat" else 4}


def test_lessons_and_the_trees_of_a_run_with_other_splits_pass_the_same_gate(tmp_path, settings):
    with opened(
        tmp_path / "other", *settings, "data.validation_size=0", "data.test_size=0", "search.problems=30"
    ) as other:
        do(other, 0, "prepare", "train")
        do(other, 1, "search")
    given = [f"train.data={other.record.address}", f"train.ptx_data={tmp_path / 'problems.jsonl'}"]
    with opened(tmp_path / "run", *settings, *given) as run:
        do(run, 0, "prepare", "train")
        do(run, 1, "pairs")
    lessons = run.record.fetch(run.record.require(1, "pairs"), "lessons.jsonl").read_text().splitlines()
    assert len(lessons) == run.record.summary(1, "pairs")["problems"] == len(SUMS) - 4


def test_a_prompts_example_is_never_set_aside_and_is_refused_in_a_given_set(tmp_path, settings):
    def prepare(name, *more):
        with opened(tmp_path / name, *settings, *more) as run:
            do(run, 0, "prepare")
        return [problem.question for problem in RunRecord(run.record.address).problems("test")]

    shown = prepare("plain")[0]
    example = f"prompt.examples=[{{question: '{shown}', solution: s}}]"
    assert shown not in prepare("drawn", example)
    for name, source in (
        ("given", f"data.test={tmp_path / 'problems.jsonl'}"),
        ("frozen", f"data.frozen={tmp_path / 'plain'}"),
    ):
        with pytest.raises(UserError, match=r"in prompt\.examples is in the test set"):
            prepare(name, example, source, "data.train=small-sums")
