"""An answer that was never graded gains nothing by that, whatever the grader's scale."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcts_core import Grader, Problem, UserError, pairs_of
from mcts_core.config import GradingConfig, TrainConfig
from mcts_core.evaluation.decoding import Decoded, Response
from mcts_core.evaluation.summary import Prediction, headlines, summarise
from mcts_core.learning.traces import weigh_traces
from tests.support.scripted import WeightedEngine, searcher_for

SUM = Problem("sum", "math", "3+4", "7")
ANSWERS = {"a\n####7": 1, "b\n####8": 1, "c\n" + "and so on " * 9: 1}
STRATEGIES = [
    {"strategy": "sample", "leaves": 12},
    {"step": "answer", "root_breadth": 12},
    {"root_breadth": 12, "judge": {"kind": "rollout", "rollouts": 2}},
]


def searched(prompter, tmp_path, source, **settings):
    (tmp_path / "mine.py").write_text(source)
    engine = WeightedEngine(prompter, prompter.prompt(SUM.without_labels()), ANSWERS)
    with Grader(GradingConfig(function=f"{tmp_path}/mine.py:grade"), 1) as grader:
        return asyncio.run(searcher_for(engine, **settings).for_training(SUM, grader, 0))


@pytest.mark.parametrize("settings", STRATEGIES, ids=str)
def test_a_cut_off_answer_does_not_beat_a_wrong_one(prompter, tmp_path, settings):
    tree = searched(prompter, tmp_path, "def grade(response): return 1 if '7' in response else -1", **settings)
    values = {node.text[0]: node.value for node in tree.children(tree.root)}
    assert values["c"] == pytest.approx(values["b"]) and values["a"] > values["b"]
    assert {pair.chosen.node.text[0] for pair in pairs_of(tree, filter="none")} == {"a"}
    [bundle], _ = weigh_traces([tree], TrainConfig(objective="grpo"))
    assert all((trace.weight > 0) == prompter.decode(trace.tokens).startswith("a") for trace in bundle.traces)


@given(st.lists(st.floats(-9, 0.9), min_size=2, max_size=6), st.integers(1, 6))
def test_a_round_never_ranks_higher_for_not_finishing(rewards, unfinished):
    def summary(cut):
        decoded = Decoded([Response("", 1, False)], 0, 1)
        graded = [("cut_off", None) if place < cut else ("wrong", reward) for place, reward in enumerate(rewards)]
        return summarise([Prediction("", "", "", decoded, [verdict], reward=reward) for verdict, reward in graded])

    scores = headlines({0: summary(0), 1: summary(unfinished)})
    assert scores[1] <= scores[0] + 1e-9


def test_a_function_for_trl_gets_the_sampled_ids_and_is_refused_where_there_are_none(prompter, tmp_path):
    source = "def grade(completions, completion_ids, **_): return [len(ids) for ids in completion_ids]"
    tree = searched(prompter, tmp_path, source, strategy="sample", leaves=12)
    assert {leaf.reward for leaf in tree.leaves() if leaf.ending == "eos"} == {len("a\n####7") + 1}
    with (
        Grader(GradingConfig(function=f"{tmp_path}/mine.py:grade")) as grader,
        pytest.raises(UserError, match="completion_ids"),
    ):
        grader.grade_now(SUM, "7")
