"""`repair` with the known answer in view."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcts_core.config import TrainConfig
from mcts_core.learning.traces import weigh_traces
from mcts_core.problems.types import Problem
from mcts_core.search.leaves import answers
from mcts_core.search.mending import mentions
from tests.support.scripted import WeightedEngine, search, searcher_for

PRODUCT = Problem("product", "math", "12*12", "144")
RIGHT, GREEDY = "12*12=144\n####144", "12*12=256\n####256"
# Four other first digits are likelier than the right one, so trying one token at a time does not reach it.
SLIPS = {GREEDY: 0.3} | {f"12*12={n}\n####{n}": 0.15 for n in (356, 456, 556, 656)}


def engine_for(prompter, weights):
    return WeightedEngine(prompter, prompter.prompt(PRODUCT.without_labels()), weights)


def repaired(prompter, weights, problem=PRODUCT, **settings):
    return search(engine_for(prompter, weights), problem, **{"strategy": "repair", "mend_odds": 0.02} | settings)


def texts(tree):
    return ["".join(step.text for step in path) for path in answers(tree)]


def test_the_known_answer_goes_where_the_working_arrived_at_a_wrong_one(prompter):
    tree = repaired(prompter, SLIPS | {RIGHT: 0.1})
    assert texts(tree) == [GREEDY, RIGHT] and tree.final.mended and tree.final.promise == pytest.approx(1 / 3)
    assert not repaired(prompter, SLIPS | {RIGHT: 0.1}, mend_odds=None).solved
    # Scoring the four tokens of the known answer is paid for like sampling them.
    assert tree.sampled_tokens == len(GREEDY) + 1 + len("144\n") + len("\n####144") + 1
    [bundle], _ = weigh_traces([tree], TrainConfig(objective="grpo"))
    assert [trace.forced for trace in bundle.traces] == [[], [6, 7, 8, 9]]


@pytest.mark.parametrize(
    "weights",
    [SLIPS | {RIGHT: 0.001}, {GREEDY: 0.6, "12*12=256\n####144": 0.4}, {"####256": 0.6, "####144": 0.4}],
    ids=["implausible", "against the working", "no working"],
)
def test_what_would_be_luck_is_not_mended(prompter, weights):
    assert not any(node.mended for node in repaired(prompter, weights).nodes)


def test_a_bare_answer_is_still_repaired_one_token_at_a_time(prompter):
    assert repaired(prompter, {"####256": 0.6, "####144": 0.4}).solved


def test_evaluation_mends_nothing(prompter):
    searcher = searcher_for(engine_for(prompter, SLIPS | {RIGHT: 0.1}), strategy="repair", mend_odds=0.02)
    assert RIGHT not in texts(asyncio.run(searcher.blind(PRODUCT.without_labels(), 0)))


@given(st.integers(-99, 999), st.integers(-99, 999), st.sampled_from([".", " cups.", ""]))
def test_a_mention_is_a_whole_number_and_mending_it_changes_nothing_else(prompter, wrong, right, unit):
    before = f"7{abs(wrong)}1 + 0.{abs(wrong)}5 = "
    response = prompter.response(f"{before}{wrong}{unit}\nThe answer is {wrong}.")
    found = mentions(response, str(right), prompter)
    assert len(found) == (0 if wrong == right else 2)
    for start, end, mended in found[:1]:
        changed = prompter.decode(response[:start] + mended + response[end:])
        assert changed == f"{before}{right}{unit}\nThe answer is {wrong}."
