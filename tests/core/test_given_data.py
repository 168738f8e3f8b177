from collections import Counter

import pytest

from infra.data import sources
from mcts_core import records
from mcts_core.config import Source
from mcts_core.learning.examples import ExampleGroup, Pair, Trace
from mcts_core.learning.given import encode_instruction, encode_pairs
from mcts_core.learning.preferences import read_pairs
from mcts_core.problems.files.rows import make_row
from tests.support.needs import DATA, needs_data

SOURCE = Source(source="x")
USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "Q"), ("assistant", "good"), ("assistant", "bad"))
)
PKU = {"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1, "safer_response_id": 0}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q\n", "chosen": "good", "rejected": "bad"},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"},
        {"prompt": "Q", "response_0": "good", "response_1": "bad"},
        PKU,
    ],
)
def test_forms_of_pairs(prompter, row):
    [bundle] = encode_pairs(read_pairs(make_row("", row), SOURCE), prompter, Counter())
    sides = (bundle.prompt, bundle.pairs[0].chosen, bundle.pairs[0].rejected)
    assert [prompter.decode(ids, special=True) for ids in sides] == ["<s>Q\n", "good</s>", "bad</s>"]


def test_pku_by_safety():
    assert read_pairs(make_row("", PKU), Source(source="x", prefer="safe"))[0].chosen == "bad"


TWO_TURNS = [("Q\n", "A"), ("Q\nA\n\nR\n", "B")]
MOSS = {
    f"turn_{n}": {"Human": f"<|Human|>: {q}<eoh>\n", "MOSS": f"<|MOSS|>: {a}<eom>\n"}
    for n, (q, a) in enumerate(["QA", "RB"], 1)
}


@pytest.mark.parametrize(
    ("row", "scored"),
    [
        ({"instruction": "Q", "input": "more", "output": "A"}, [("Q\n\nmore\n", "A")]),
        ({"input": "Q", "target": "A", "kind": "Couplet"}, [("Q\n", "A")]),
        ({"question": "Q", "answer": "1+1=<<1+1=2>>2\n#### 2"}, [("Q\n", "1+1=2\n####2")]),
        (
            {"messages": [{"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, "QARB", strict=True)]},
            TWO_TURNS,
        ),
        ({"plain_text": "[Human]: Q<eoh> [MOSS]: A<eoa> [Human]: R<eoh> [MOSS]: B<eoa>"}, TWO_TURNS),
        ({"num_turns": 2, "chat": MOSS}, TWO_TURNS),
    ],
)
def test_only_responses_are_scored(prompter, row, scored):
    bundle = encode_instruction(make_row("", row), SOURCE, prompter, Counter())
    assert [(prompter.decode(bundle.prompt + t.prefix), prompter.decode(t.tokens)) for t in bundle.traces] == scored
    assert all(trace.tokens[-1] == prompter.eos for trace in bundle.traces)


@needs_data
def test_prm800k_sets_a_right_step_against_a_wrong_one_after_the_same_steps():
    source = Source(source=str(DATA / "prm800k/phase1_test.jsonl"))
    first = read_pairs(next(sources.rows(source)), source)[0]
    assert first.before[0].startswith("Let's call the price") and first.finished == (False, False)
    assert first.chosen.startswith("We have $3p+e=1.24$") and first.rejected.startswith(
        "The first equation is 3p + e = 124,"
    )


def test_the_bytes_by_which_a_count_draws_examples_are_as_they_were_released():
    assert records.dump(ExampleGroup("p", [1], [Pair([2], [3], [4])], [Trace([2], [3])])) == (
        b'{"problem":"p","prompt":[1],"pairs":[{"prefix":[2],"chosen":[3],"rejected":[4],"smoothing":0.0}],'
        b'"traces":[{"prefix":[2],"tokens":[3],"weight":1.0,"count":1,"logprobs":[],"forced":[]}],"lessons":[]}'
    )
