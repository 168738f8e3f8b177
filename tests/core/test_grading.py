import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.data import sources
from mcts_core.config import GradingConfig, Source
from mcts_core.errors import UserError
from mcts_core.grading.grader import Grader
from mcts_core.problems.types import Problem
from tests.support.needs import DATA, needs_data

OPTIONS = ("a bank", "Bob", "ice water", "water", "7", "red", "blue", "green", "pink", "none of these")


@pytest.fixture(scope="module")
def grader():
    with Grader(GradingConfig(seconds=20)) as grader:
        yield grader


def maths(answer):
    return Problem("", "math", "", answer)


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("The bill comes to $1,250.00.", "1250"),  # pitfall 1
        ("The answer is 12", "12"),
        ("The answer is $\\boxed{12}$.", "12"),
        ("First 5, then 6.\n#### 1,000", "1000"),
        ("#### Step 3\nSo she has 8.\nDone!", "8"),
        ("**Final Answer:** 18 dollars, for 9 eggs.", "18"),
        ("The answer is 5. No, the answer is 3 + 4 = 7.", "7"),
        ("It costs $5 and $6, so $11 in all", "11"),
        ("The answer is -3.", "-3"),
        ("That is on pages 10-13", "13"),
        ("The answer is 1.5 million.", "1500000"),
        ("007", "7"),
        ("The answer is 18.\n\nI hope this answer is helpful!", "18"),
        ("The answer is 18.\nCheck: the answer is divisible by 2.", "18"),
        ("**Final Answer:** After 3 days, she has 18 eggs.", "18"),
        ("Answer: It costs **$20** for 5 pens.", "20"),
        ("The answer is 18, since 20 - 18 = 2.", "18"),
        ("Answer:\nFirst, 16 - 7 = 9 eggs.\nSo she makes 9*2 = 18 dollars.", "18"),
        ("Answer:\n1. She has 9 eggs.\n2. She makes 18 dollars.", "18"),
        *(
            (f"The answer is {form}", "18")
            for form in ("*18*.", "__18__.", "`18`", "18 ✅", "18 (9 × 2).", "18°C.", "≈ ₹18")
        ),
        ('"The answer is 18."', "18"),
        ("<answer>18</answer>", "18"),
        ("The answer is 1½.", "1.5"),
        ("The answer is negative 5 degrees.", "-5"),
        ("The answer is 2π square units.", "2\\pi"),
        ("The answer is 0.5", "1/2"),
        ("\\boxed{1\\frac{1}{2}}", "1.5"),
        ("The answer is 0.3333", "\\frac{1}{3}"),
        ("\\boxed{10/3}", "3.3333333333333335"),
        ("The answer is 25%.", "0.25"),
        ("The answer is 25", "25\\%"),
        ("\\boxed{5\\text{ cm}^2}", "5"),
        ("\\boxed{90^\\circ}", "90"),
        ("\\boxed{[2, \\infty)}", "[2,\\infty)"),
        ("\\boxed{(0.5, 2)}", "\\left(\\frac12, 2\\right)"),
        ("\\boxed{\\{3, 1\\}}", "\\{1,3\\}"),
        ("So \\boxed{1} and \\boxed{-2}", "-2, 1"),
        ("The answer is $x^2+2x+1$.", "(x+1)^2"),
        ("The answer is sqrt(8)", "2\\sqrt{2}"),
        ("The answer is 3\\sqrt{2} inches.", "\\sqrt{18}"),
        ("The answer is Evelyn.", "\\text{Evelyn}"),
    ],
)
def test_right_maths(grader, response, answer):
    assert grader.grade_now(maths(answer), response) == "correct"


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("\\boxed{\\frac{1}{3^{40}}}", "\\frac{1}{3^{41}}"),  # pitfall 2
        ("700", "7"),
        *(
            (f"The answer is {more}.", "2")
            for more in ("2√3 cm long", "2x + 3 dollars", "–2 degrees", "2 hours 30 minutes", "2abc")
        ),
        ("The answer is either x = 2 or x = 3.", "3"),
        ("The answer is 6:45.", "2:15"),
        ("18 or 20", "18"),
        ("It is 20 or 18", "18"),
        ("The answer is 18 apples or 20 apples.", "18"),
        ("\\boxed{20} or \\boxed{18}", "18"),
        *((f"The answer is {wrong}.", "18") for wrong in ("1800", "0.18", "18 million", "18 or 20", "-18", "18x")),
        ("The answer is 70005", "70000"),
        ("\\boxed{\\frac{1}{23}}", "\\frac{12}{3}"),
        ("\\boxed{0.0000001}", "2 \\times 10^{-7}"),
        ("\\boxed{2^{100}+1}", "2^{100}"),
        ("The answer is 0.33", "1/3"),
        ("\\boxed{[2, 3)}", "[2,3]"),
        ("\\boxed{(2, 1)}", "(1,2)"),
        ("\\boxed{2\\pi}", "2"),
        ("The answer is stop.", "\\text{pots}"),
    ],
)
def test_wrong_maths(grader, response, answer):
    assert grader.grade_now(maths(answer), response) == "wrong"


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("The answer is (C). Option (A) ignores friction.", "C"),  # pitfall 4
        ("The answer is (C), and (A) is wrong.", "C"),
        ("The answer is a bank.", "A"),
        ("The answer is A because of that", "A"),
        ("Answer: **J**", "J"),
        ("The answer is I.", "I"),
        ("\\boxed{\\text{(B)}}", "B"),
        ("The correct option is ice water.", "C"),
        ("So it must be water.", "D"),
        ("The answer is 7.", "E"),
        ("c", "C"),
        ("Option A is wrong since it is dry. Option B is correct.", "B"),
        ("(A) is incorrect because of that. That leaves (B).", "B"),
        ("The answer is B. A common wrong answer is A.", "B"),
        ("A: no.\nB: yes.\nC: no.\nSo B is correct.", "B"),
        *(
            (f"Let me think.\n{end}", "B")
            for end in ("Therefore, B.", "**B**", "<answer>B</answer>", '{"answer": "B"}')
        ),
        ("Hm, so (B) is correct, not (A).", "B"),
        ("The answer is B (or possibly C).", None),
        ("B. Bob\nHe was there.", "B"),
        ("I think the answer is (A). On reflection, the answer is (F).", "F"),
        ("The answer is (A) or (B).", None),
        ("The answer is A, B, and D.", None),
        ("The answer is (F) red or (G) blue", None),
        ("The answer is red or blue.", None),
        ("(A) a bank\n(B) Bob\n(C) ice water", None),
        ("It is not red.", None),
    ],
)
def test_exactly_one_option_is_right(grader, response, letter):
    right = [
        gold
        for gold in "ABCDEFGHIJ"
        if grader.grade_now(Problem("", "choice", "", gold, OPTIONS), response) == "correct"
    ]
    assert right == ([letter] if letter else [])


@pytest.mark.parametrize(
    ("options", "text"), [(("5", "-5"), "-5"), (("200", "1,200"), "1200"), (("TT", "Tt", "tt"), "Tt")]
)
def test_options_that_differ_by_a_sign_a_separator_or_case(grader, options, text):
    assert grader.grade_now(Problem("", "choice", "", "B", options), f"The answer is {text}.") == "correct"


def test_a_name_is_not_a_letter(grader):
    assert grader.grade_now(Problem("", "choice", "", "B", ("red", "blue")), "So Bob left") == "no_answer"


def test_no_answer_and_cut_off_are_told_from_wrong(grader):
    assert grader.grade_now(maths("4"), "I have no idea at all.") == "no_answer"
    assert grader.grade_now(maths("4"), "The answer is 4", cut_off=True) == "cut_off"


def test_pitfall_5_grading_from_a_thread_and_an_answer_that_never_finishes():
    with Grader(GradingConfig(seconds=3)) as grader, ThreadPoolExecutor(1) as thread:
        endless = thread.submit(grader.grade_now, maths("1"), "\\boxed{9^{9^{9^{9}}}}").result()
        after = thread.submit(grader.grade_now, maths("2x"), "\\boxed{x+x}").result()
    assert (endless, after) == ("timeout", "correct")


def test_model_text_is_never_evaluated(grader, tmp_path):
    attack = f"__import__('pathlib').Path('{tmp_path}/made').touch()"
    for response in (f"The answer is {attack}", f"\\boxed{{{attack}}}", f"\\boxed{{\\text{{{attack}}}}}"):
        assert grader.grade_now(maths("x+1"), response) != "correct"
    assert not (tmp_path / "made").exists()


def test_a_users_own_grader(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def same(response, problem):\n    print('noise')\n    return response == problem.answer[::-1]"
    )
    with Grader(GradingConfig(function=f"{tmp_path}/mine.py:same")) as grader:
        assert [grader.grade_now(maths("12"), text) for text in ("21", "12")] == ["correct", "wrong"]
    with pytest.raises(UserError, match="has no attribute 'other'"):
        Grader(GradingConfig(function=f"{tmp_path}/mine.py:other"))


FRAGMENTS = [
    "\\boxed{",
    "}",
    "{",
    "$",
    "The answer is ",
    "#### ",
    "(A)",
    " or ",
    "\n",
    "1",
    "0",
    "/",
    ",",
    ".",
    "\\frac",
    "e9",
    "%",
]
NOISE = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=15).map("".join)


@given(NOISE, st.sampled_from([1, 1, 5000]))
def test_graders_never_crash_or_hang(grader, text, repeats):
    for problem in (maths("3"), Problem("", "choice", "", "A", OPTIONS)):
        assert grader.grade_now(problem, text * repeats) in ("correct", "wrong", "no_answer", "timeout")


@needs_data
def test_agreement_with_published_labels(grader):
    agreed, total, differing = Counter(), Counter(), []
    for row in map(json.loads, (DATA / "grading/cases.jsonl").read_text().splitlines()):
        group = "omnimath" if row["source"].startswith("omnimath") else row["kind"]
        verdict = grader.grade_now(Problem("", row["kind"], "", row["answer"], tuple(row["choices"])), row["response"])
        total[group] += 1
        agreed[group] += (verdict == "correct") == row["correct"]
        if group == "choice" and (verdict == "correct") != row["correct"]:
            differing.append(verdict)
    assert agreed["math"] / total["math"] >= 0.99 and agreed["omnimath"] / total["omnimath"] >= 0.9
    # The published labels accept five hedges over several options, and one response that never answers.
    assert sorted(differing) == ["no_answer", *["wrong"] * 5]


@needs_data
@pytest.mark.parametrize("file", ["gsm8k/train.jsonl", "gsm8k/test.jsonl", "math/math500_test.jsonl"])
def test_reference_solutions_grade_correct(grader, prompter, file):
    problems = list(sources.problems(Source(source=str(DATA / file))))
    responses = [p.solution if "math500" in file else prompter.reference(p) for p in problems]
    assert [p.id for p, text in zip(problems, responses, strict=True) if grader.grade_now(p, text) != "correct"] == []
