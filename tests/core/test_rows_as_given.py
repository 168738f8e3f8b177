"""A row reaches the model and the user's code as it was written, or is left out and counted."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from infra.data import sources
from mcts_core import UserError
from mcts_core.config import PromptConfig, Source
from mcts_core.problems.calls import conversation_with_calls
from mcts_core.problems.files.rows import make_row
from mcts_core.problems.parsing import to_problem
from mcts_core.problems.types import SkippedRow
from mcts_core.text.prompts import messages_for

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who wrote it?"}]


def problem_of(row, own_grader=True):
    return to_problem(make_row("row 1", row), Source(source="rows"), reader="grader" if own_grader else None)


def test_with_ones_own_reward_the_model_sees_the_prompt_and_no_other_column():
    others = {"question": "Who?", "context": "Ann did.", "passage": "Ann.", "answer": "Ann", "ground_truth": "A."}
    problem = problem_of({"prompt": ASKED} | others)
    assert messages_for(problem.without_labels(), PromptConfig()) == ASKED and others.items() < problem.columns.items()


def test_messages_are_the_prompt_even_beside_a_bare_question():
    problem = problem_of({"prompt": ASKED, "question": "Who?", "answer": "Ann"}, False)
    assert (problem.earlier, problem.question) == ((("system", "Be brief."),), "Who wrote it?")


def test_a_prompt_of_several_turns_keeps_them_all():
    turns = [*ASKED, {"role": "assistant", "content": "Ann."}, {"role": "user", "content": "When?"}]
    assert messages_for(problem_of({"prompt": turns}, False).without_labels(), PromptConfig()) == turns


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [*ASKED, {"role": "assistant", "content": "It was"}]},
        {"prompt": ASKED[::-1]},
        {"messages": ASKED[::-1]},
        {"prompt": ASKED, "image": {"path": "cover.png"}},
    ],
)
def test_what_the_model_could_not_be_shown_leaves_its_row_out(row):
    with pytest.raises(SkippedRow):
        problem_of(row)


def test_two_columns_that_could_each_be_the_passage_are_not_chosen_between():
    with pytest.raises(UserError, match="could each be the context"):
        problem_of({"question": "Who?", "context": "Ann did.", "passage": "Bob did.", "answer": "Ann"}, False)


def test_a_reward_gets_a_class_as_the_number_that_datasets_gives(tmp_path):
    features = {"info": {"features": {"label": {"names": ["no", "yes"], "_type": "ClassLabel"}}}}
    table = pyarrow.table({"prompt": ["Is it?"], "label": [1]}, metadata={"huggingface": json.dumps(features)})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    [problem] = sources.problems(Source(source=str(tmp_path / "rows.parquet")), reader="grader")
    assert (problem.columns["label"], problem.answer) == (1, "yes")


@pytest.mark.parametrize("results", [[{"tool_call_id": "z"}], [{"tool_call_id": "b"}], [{"name": "other"}]])
def test_results_that_do_not_match_their_calls_leave_the_row_out(results):
    calls = [{"id": each, "function": {"name": "look", "arguments": {}}} for each in "ab"]
    told = [{"role": "tool", "content": "1"} | result for result in results]
    with pytest.raises(SkippedRow):
        conversation_with_calls(make_row("", {"messages": [*ASKED, {"role": "assistant", "tool_calls": calls}, *told]}))
