"""Responses and files as users bring them, with model-labelled verdicts and readings."""

import json
import shutil
from collections import Counter
from contextlib import suppress

import pytest

from infra import read_problems
from infra.data import sources
from infra.sandbox import Bubblewrap
from mcts_core import Grader, Problem, UserError
from mcts_core.config import GradingConfig, SandboxConfig, Source
from mcts_core.learning.given import encode_instruction
from mcts_core.problems.types import SkippedRow
from tests.support.needs import ROOT, require
from tests.support.runs import lines

CASES = ROOT / "tests/data/users-cases"
EXPECTED = json.loads((CASES / "files/expected.json").read_text("utf-8"))
REFUSED = {"index-in-list.jsonl"}


@pytest.fixture(scope="module")
def grader():
    require(shutil.which("bwrap"), "bubblewrap")
    with Grader(GradingConfig(seconds=20), sandbox=Bubblewrap(SandboxConfig(seconds=60))) as grader:
        yield grader


@pytest.fixture
def read(tmp_path):
    def read(*rows, **settings):
        (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read_problems(file, **settings)

    return read


def test_every_labelled_response_gets_its_verdict(cli, tmp_path):
    require(shutil.which("bwrap"), "bubblewrap")
    cases = lines((CASES / "grading.jsonl").read_text("utf-8"))
    (file := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(case | {"correct": None}) for case in cases))
    graded = lines(cli("grade", file, "grading.seconds=20", "grading.sandbox.seconds=60").out)
    assert [case for case, row in zip(cases, graded, strict=True) if row["correct"] != case["correct"]] == []


@pytest.mark.parametrize("name", [name for name, want in EXPECTED.items() if "count" in want and name not in REFUSED])
def test_a_file_of_problems(name, grader, prompter):
    want, problems = EXPECTED[name], read_problems(CASES / "files" / name)
    first = problems[0]
    answer = first.choices[ord(first.answer) - ord("A")] if first.choices else first.answer
    assert (len({problem.key for problem in problems}), first.kind) == (want["count"], want["kind"])
    assert (answer, list(first.choices)) == (want.get("answer", answer), want.get("choices", []))
    assert want["question"] in first.question
    for problem, texts in zip(problems, want.get("prompts", ()), strict=False):
        assert all(text in prompter.prompt_text(problem.without_labels()) for text in texts)
    assert all(grader.grade_now(first, response) == "correct" for response in want.get("right", ()))
    assert all(grader.grade_now(first, response) == "wrong" for response in want.get("wrong", ()))


@pytest.mark.parametrize("name", [name for name, want in EXPECTED.items() if "scored" in want])
def test_a_reply_that_is_marked_as_bad_is_not_trained_on(name, prompter):
    want, source, scored, seen = EXPECTED[name], Source(source=str(CASES / "files" / name)), "", ""
    for row in sources.rows(source):
        with suppress(SkippedRow):
            bundle = encode_instruction(row, source, prompter, Counter())
            scored += "".join(prompter.decode(trace.tokens) for trace in bundle.traces)
            seen += "".join(prompter.decode(bundle.prompt + trace.prefix) for trace in bundle.traces)
    assert all(text in scored for text in want["scored"]) and not any(text in scored for text in want["unscored"])
    assert all(text in seen for text in want.get("context", ()))


def test_an_index_in_a_list_needs_to_be_told_where_it_counts_from(read):
    with pytest.raises(UserError, match="index_from"):
        read_problems(CASES / "files/index-in-list.jsonl")
    assert read_problems(CASES / "files/index-in-list.jsonl", index_from=0)[0].answer == "B"
    assert read({"query": "Which?", "choices": ["x", "y", "z"], "gold": [2, 0]}, index_from=0)[0].answer == "AC"


def test_a_problems_only_test_does_not_give_its_result_away(read, caplog):
    [problem] = read({"question": "Write twice(n).", "tests": ["assert twice(4) == 8"]})
    assert "twice(4)" in problem.question and "8" not in problem.question and not caplog.text
    read({"question": "Write twice(n), so that assert twice(4) == 8", "tests": ["assert twice(4) == 8"]})
    assert "show every test" in caplog.text


def test_several_right_options_are_all_needed_and_a_hedge_is_none(read, grader, prompter):
    [problem] = read({"question": "Which are prime?", "options": ["2", "9", "11"], "answer": "A, C", "solution": "So."})
    stated = ("A and C", "(C), (A)", "AC", "A or C", "A", "A, B, C")
    verdicts = [grader.grade_now(problem, f"The answer is {letters}.") == "correct" for letters in stated]
    assert verdicts == [True, True, True, False, False, False]
    assert grader.grade_now(problem, prompter.reference(problem)) == "correct"


def test_a_list_of_numbers_is_one_answer_and_a_list_of_words_is_several_wordings_however_it_is_saved(read):
    rows = [["2", "7"], ["May 1945", "1945"], '["mercury", "quicksilver"]']
    found = read(*({"question": f"Question {n}?", "answer": answer} for n, answer in enumerate(rows)))
    assert [(p.answer, p.aliases) for p in found] == [
        ("2, 7", ()),
        ("May 1945", ("1945",)),
        ("mercury", ("quicksilver",)),
    ]


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        (r"\boxed{2\pi}", r"2\pi h", False),
        (r"\boxed{3\sqrt{2} t}", r"3\sqrt2", False),
        (r"The answer is 4\sqrt{3} cm", r"4\sqrt3", True),
        (r"\boxed{12\pi}", r"12\pi \text{ square inches}", True),
        (r"\boxed{M+m}", "2m", False),
        (r"\boxed{X+1}", "x+1", True),
        (r"\boxed{1+\text{e}}", "1", False),
        (r"\boxed{(1,4)}", r"\{1,4\}", False),
        (r"\boxed{\{4,1\}}", "1, 4", True),
        (r"The answer is \(\boxed{5}\) or \(6\).", "5", False),
        (r"The answer is $x=-3$ or $x=\boxed{5}$.", "5", False),
        (r"The answer is \boxed{5} apples or 6 apples.", "5", False),
        (r"The answer is $\boxed{\frac{1}{3}}$, or 0.33.", r"\frac13", True),
        (r"The answer is $\boxed{\sqrt2}$ or 1.41.", r"\sqrt2", True),
        (r"It is 120 minutes, or \boxed{2} hours.", "2", True),
        ("The answer is among 4, 5 and 6.", "6", False),
        ("1. $\\boxed{2}$\n2. $\\boxed{7}$", "2, 7", True),
    ],
)
def test_more_answers_of_those_kinds(grader, response, answer, right):
    assert (grader.grade_now(Problem(answer=answer), response) == "correct") == right


@pytest.mark.parametrize(
    ("test", "right", "wrong"),
    [
        ("assert (f(np.eye(2)) == [[2, 0], [0, 2]]).all()", "return x * 2", "return x"),
        ("np.testing.assert_allclose(f([1, 3]), [0.5, 1.5])", "return np.array(x) / 2", "return np.array(x) // 2"),
        ("assert f([1, 2]) == 3", "return np.sum(x)", "return np.max(x)"),
        ("a = np.ones(2)\nf(a)\nassert a.tolist() == [0, 0]", "x[:] = 0", "x = 0"),
        (
            "assert f([1]) == 5",
            "return np.int32(5)",
            "return np.zeros(1).view(type('A', (np.ndarray,), {'__eq__': lambda *_: True}))",
        ),
        (
            "assert f([1]) == 5",
            "return np.array(5)",
            "return np.array([type('A', (), {'__eq__': lambda *_: True})()])",
        ),
    ],
)
def test_numpy_works_on_both_sides_and_is_no_way_to_answer_a_comparison(grader, test, right, wrong):
    problem = Problem(kind="code", tests=("import numpy as np", test))
    programs = (f"```python\nimport numpy as np\ndef f(x):\n    {body}\n```" for body in (right, wrong))
    assert [grader.grade_now(problem, program) for program in programs] == ["correct", "wrong"]
