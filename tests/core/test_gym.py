"""reasoning-gym as a source and a grader, against the real package."""

from dataclasses import replace

import pytest

from infra import read_problems
from infra.data import sources
from mcts_core import Grader, Problem, UserError, records
from mcts_core.config import Source
from mcts_core.grading.verdict import Written


@pytest.fixture(scope="module")
def grader():
    with Grader() as made:
        yield made


def test_problems_follow_their_options_and_differ_by_split():
    source = Source(source="reasoning-gym:chain_sum", count=20, options={"min_terms": 5, "max_terms": 5})
    train, again, test = (list(sources.problems(source, use)) for use in ("train", "train", "test"))
    assert train == again and not {p.key for p in train} & {p.key for p in test}
    assert {len(p.question.partition(": ")[2].split()) for p in train} == {10} and train[0].origin == "chain_sum"


def test_a_stored_problem_is_scored_with_its_partial_credit():
    [made] = read_problems("reasoning-gym:spell_backward", count=1, options={"min_word_len": 8, "max_word_len": 8})
    problem = records.load(Problem, records.dump(made))
    responses = [f"So.\nThe answer is {made.answer}.", f"<answer>{made.answer[:4]}____</answer>", "The answer is"]
    with Grader() as grader:
        found = [grade[:2] for grade in grader.grade_group_now(problem, [Written(text) for text in responses])]
    assert found == [("correct", 1), ("wrong", 0.5), ("no_answer", None)]


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("chain_sun", {}, "did you mean chain_sum"),
        ("chain_sum", {"terms": 3}, "cannot take these options.*terms"),
        ("countdown", {}, "may run the model's answer as Python"),
        ("n_queens", {}, "may run the model's answer as Python"),
    ],
)
def test_what_is_refused(task, options, message):
    with pytest.raises(UserError, match=message):
        read_problems(f"reasoning-gym:{task}", count=1, options=options)


@pytest.mark.parametrize(
    ("task", "answer", "response", "reward"),
    [
        ("chain_sum", "11967", "The answer is **11967**.", 1),
        ("chain_sum", "11967", "**The answer is 11967.**", 1),
        ("chain_sum", "11967", "**Answer:** $\\boxed{11967}$", 1),
        ("chain_sum", "11967", "So we get \\[ \\boxed{11967} \\]", 1),
        ("chain_sum", "11967", "The answer is `11967`.\n\nI hope that this helps.", 1),
        ("chain_sum", "-4", "The answer is -4. Hope this helps!", 1),
        ("chain_sum", "-4", "The answer is \\boxed{-4}.\nI hope so.", 1),
        ("chain_sum", "-4", "The answer is *-4* because 1 - 5 is that.", 1),
        ("chain_sum", "-4", "The answer is $\\mathbf{-4}$!", 1),
        ("chain_sum", "-4", "The answer is -4. Or 4.", 0),
        ("chain_sum", "-4", "The answer is -4\n5", 0),
        ("chain_sum", "11967", "The answer is 119670.", 0),
        ("chain_sum", "11967", "The answer is 11967 or 11968.", 0),
        ("sentence_reordering", "It is late.", "The answer is It is late.", 1),
        ("sentence_reordering", "It is late.", "The answer is **It is late.**", 1),
        ("basic_arithmetic", "right down down", "The answer is right down down.", 1),
        ("basic_arithmetic", "left", "The answer is left. No, the answer is right.", 0),
    ],
)
def test_a_scorer_gets_the_stated_answer_without_our_markup(grader, task, answer, response, reward):
    [made] = read_problems(f"reasoning-gym:{task}", count=1)
    problem = replace(made, columns=made.columns | {"entry": made.columns["entry"] | {"answer": answer}})
    assert grader.grade_group_now(problem, [Written(response)])[0].reward == reward
