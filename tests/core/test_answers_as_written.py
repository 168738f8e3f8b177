"""Answers as models write them. All labels here are model-labelled."""

import json

import pytest

from mcts_core import Grader, Problem
from mcts_core.config import GradingConfig
from tests.support.needs import ROOT

CASES = [json.loads(line) for line in (ROOT / "tests/data/cases/grading.jsonl").read_text("utf-8").splitlines()]
# A response, an answer that it gives, and one that it does not.
MATHS = [
    ("The answer is 52;", "52", "5"),
    ("The answer is 52,\nas we saw.", "52", "5"),
    ("9</s>", "9", "8"),
    ("The answer is 9<|im_end|>", "9", "8"),
    ("The answer is 40¢.", "40", "4"),
    ("So we get ln(7).", "\\ln 7", "7"),
    ("The answer is 2 sin(1)", "2\\sin 1", "2"),
    ("\\boxed{2\\sqrt(5)}", "2\\sqrt{5}", "2\\sqrt{6}"),
    ("\\boxed{3}; \\boxed{11}", "3, 11", "11"),
    ("So we find $a=4$, $b=9$.", "a=4, b=9", "a=9, b=4"),
    ("So x can be ±9.", "\\pm 9", "9"),
    ("It is either \\boxed{3} or else \\boxed{11}", "3, 11", "11"),
    ("Either \\boxed{3} or it could be \\boxed{11}", "3, 11", "11"),
    ("Das Ergebnis beträgt 1.234,5 Meter.", "1234.5", "1.234"),
    ("La respuesta es 7,25.", "7.25", "25"),
    ("Ответ: −3,5", "-3.5", "3.5"),
    ("정답은 42입니다.", "42", "4"),
    ("الإجابة هي ٤٢", "42", "2"),
    ("उत्तर है १५", "15", "5"),
    ("答案是３万。", "30000", "3"),
    ("答案是二十五。", "25", "2"),
    ("一共走了5千米。", "5", "5000"),
    ("Die Antwort ist zweiundzwanzig.", "22", "2"),
    ("The answer is one hundred and five.", "105", "100"),
    ("The answer is forty-two apples.", "42", "40"),
    ("The answer is 2 lakh.", "200000", "2"),
    ("She has 2 dozen eggs.", "24", "2"),
    ("It holds 1'250'000 litres.", "1250000", "250"),
    ("It costs 1\u202f200,50 €.", "1200.5", "200.5"),
    ("The answer is 1.5 * 10**-4 m.", "0.00015", "1.5"),
    ("So the charge is 1.6 × 10^-19 C.", "1.6e-19", "19"),
    ("\\boxed{2 \\cdot 10^{3} \\text{ J}}", "2 kJ", "2 J"),
    ("The answer is 90 minutes.", "1.5 hours", "90 hours"),
    ("The rope is 500 cm.", "5\\text{ m}", "500\\text{ m}"),
    ("The answer is 9.8 m/s².", "9.8", "2"),
    ("The answer is 5 and three quarters.", "5.75", "5"),
    ("\\boxed{0.\\overline{27}}", "3/11", "0.27"),
    ("\\boxed{101_{2}}", "101_2", "101_5"),
    ("\\boxed{x \\le 0 \\text{ or } x > 2}", "(-\\infty,0]\\cup(2,\\infty)", "(-\\infty,0)\\cup(2,\\infty)"),
    ("The answer is √2 ≈ 1.41", "\\sqrt{2}", "2"),
    ("The answer is x ≈ 3.5", "3.5", "3"),
    ("The answer is f(2) = 0.", "0", "2"),
    ("So it is 18, not 20.", "18", "20"),
    ("She needs at least 5 buses.", "5", "4"),
    ("The answer is 12. Had he left early, the answer would be 9.", "12", "9"),
    ("We meet at 9:15 am.", "9:15 a.m.", "9:15 PM"),
    ("**Step 2:** add them to get 14 in all 🎉", "14", "2"),
    ("<final>$\\frac{3}{4}$</final>", "0.75", "3"),
    ("The answer is (B).", "\\textbf{(B)}\\ 7", "\\textbf{(C)}\\ 7"),
    ("\\boxed{5!}", "120", "5"),
    ("There are $3!=\\boxed{6}$ ways.", "6", "3"),
    ("\\boxed{2,5}", "5, 2", "25"),
    ("So the area is 36 cm².", "36", "2"),
    ("It gives off 44 grams of CO₂.", "44", "2"),
    ("So the area of the circle is 25π.", "25\\pi", "25"),
    ("答案是3万5千。", "35000", "30000"),
    ("答案是三分之一。", "1/3", "3"),
    ("Die Antwort ist 0,125.", "0.125", "125"),
    ("The answer is 10. Wait, no, I get 12.", "12", "10"),
    ("It is \\boxed{12}, not \\boxed{10}.", "12", "10"),
    ("The answer is 32 °F.", "32", "32 °C"),
    ("The answer is 50 cents.", "50", "50 dollars"),
    ("That makes <b>18</b> eggs in 3 boxes.", "18", "3"),
    ("That makes _18_ eggs in 3 boxes.", "18", "3"),
    ("The answer is 18. The answer is a multiple of 9.", "18", "9"),
]
NO_ANSWERS = [
    "The answer is less than 10.",
    "The answer is at least 10.",
    "The answer is 10 or more.",
    "The answer is > 10",
    "The answer is between 10 and 12.",
    "The answer is 10. No, the answer is more than 10.",
    "5 + 5 = 10. But the answer isn't 10.",
    "It can't be 10.",
    "Die Antwort ist nicht 10.",
    "答案不是10。",
    "答案是8或10。",
    "The answer is 3x + 1 = 10.",
    "The answer is 10 squared.",
    "The answer is 10 y.",
    "The answer is a multiple of 10.",
    "The answer is 10 out of 12.",
    "The answer is 1e999 km.",
    "La réponse est 10 ou 12.",
    "Ответ: больше 10",
    "La respuesta es al menos 10.",
    "答えは10ではありません。",
    "I don't think the answer is 10.",
    "The answer is 10, but it could also be 12.",
]
WORDS = [
    ("The answer is **paris**.", "Paris", "Par"),
    ("The capital of Brazil is Brasilia.", "Brasília", "Brazil"),
    ("The answer is New York, which lies east.", "New York", "York"),
    ("The answer is the Pacific Ocean", "Pacific Ocean", "Atlantic Ocean"),
    ("Yes, it does.", "yes", "no"),
    ("答案是北京。", "北京", "南京"),
    ("The answer is St. Petersburg.", "St. Petersburg", "St"),
    ("The answer is One Direction.", "One Direction", "1"),
]


@pytest.fixture(scope="module")
def right():
    with Grader(GradingConfig(seconds=20)) as grader:
        yield (
            lambda response, answer, kind="math", choices=(): (
                grader.grade_now(Problem(kind=kind, answer=answer, choices=tuple(choices)), response) == "correct"
            )
        )


@pytest.mark.parametrize("case", [case for case in CASES if case["kind"] != "code"], ids=lambda case: case["fault"])
def test_reported_cases(right, case):
    assert right(case["response"], case["answer"], case["kind"], case.get("choices", ())) == case["correct"]


@pytest.mark.parametrize(("response", "given", "other"), MATHS)
def test_others_of_their_kinds(right, response, given, other):
    assert (right(response, given), right(response, other)) == (True, False)


@pytest.mark.parametrize("response", NO_ANSWERS)
def test_a_number_that_is_only_mentioned_is_no_answer(right, response):
    assert not right(response, "10")


@pytest.mark.parametrize(("response", "given", "other"), WORDS)
def test_answers_in_words(right, response, given, other):
    assert (right(response, given, "text"), right(response, other, "text")) == (True, False)


@pytest.mark.parametrize(
    "response", ["The answer is Paris or Rome.", "It is not Paris.", "Paris, Rome, Oslo", "Paris, or Rome"]
)
def test_a_hedge_in_words_is_wrong(right, response):
    assert not right(response, "Paris", "text")


@pytest.mark.parametrize(
    "response",
    ["The answer is not A but B.", "答案是B。", "The answer is B. Option (A) is a distractor.", "Ответ: вариант B"],
)
def test_choices(right, response):
    options = ["red", "green", "blue"]
    assert (right(response, "B", "choice", options), right(response, "A", "choice", options)) == (True, False)
