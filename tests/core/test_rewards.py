"""An answer that was never graded gains nothing by that, whatever the grader's scale."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcts_core import Grader, Node, Problem, Tree, UserError, pairs_of
from mcts_core.config import GradingConfig, TrainConfig
from mcts_core.evaluation.decoding import Decoded, Response
from mcts_core.evaluation.summary import Prediction, headlines, summarise
from mcts_core.learning.traces import weigh_traces
from mcts_core.learning.whole_tree import right_answers
from mcts_core.search.leaves import back_up
from tests.support.scripted import WeightedEngine, searcher_for

SUM = Problem("sum", "math", "3+4", "7")
ANSWERS = {"a\n####7": 1, "b\n####8": 1, "c\n" + "and so on " * 9: 1}
STRATEGIES = [
    {"strategy": "sample", "leaves": 12},
    {"step": "answer", "root_breadth": 12},
    {"root_breadth": 12, "judge": {"kind": "rollout", "rollouts": 2}},
]


def searched(prompter, tmp_path, source, grading=None, **settings):
    (tmp_path / "mine.py").write_text(source)
    engine = WeightedEngine(prompter, prompter.prompt(SUM.without_labels()), ANSWERS)
    with Grader(GradingConfig(function=f"{tmp_path}/mine.py:grade", **grading or {}), 1) as grader:
        return asyncio.run(searcher_for(engine, **settings).for_training(SUM, grader, 0))


@pytest.mark.parametrize("settings", STRATEGIES, ids=str)
def test_a_cut_off_answer_does_not_beat_a_wrong_one(prompter, tmp_path, settings):
    source = "def grade(response): return -1 if '8' in response else 1"
    tree = searched(prompter, tmp_path, source, {"cut_off": "lowest"}, **settings)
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


@pytest.mark.parametrize(("worse", "better"), [(0.1, 0.4), (1, 2), (3, 9), (-5, -2)])
@pytest.mark.parametrize("objective", ["tree", "sft", "rwr", "grpo", "dpo"])
def test_the_better_answer_is_favoured_on_any_scale(prompter, tmp_path, objective, worse, better):
    source = f"def grade(response): return {better} if '8' in response else {worse}"
    tree = searched(prompter, tmp_path, source, strategy="sample", leaves=12, until_right=objective == "tree")
    assert sum(leaf.count for leaf in tree.leaves()) == 12  # no reward is taken for the highest
    if objective == "dpo":
        assert {pair.chosen.node.text[0] for pair in pairs_of(tree)} == {"b"}
        return
    [bundle], _ = weigh_traces([tree], TrainConfig(objective=objective))
    weights = {"a": 0, "b": 0} | {prompter.decode(trace.tokens)[0]: trace.weight for trace in bundle.traces}
    assert weights["b"] > max(0, weights["a"])


@pytest.mark.parametrize("settings", STRATEGIES, ids=str)
def test_an_answer_to_which_no_function_applies_is_neither_favoured_nor_pushed_down(prompter, tmp_path, settings):
    source = (
        "def grade(completions, **_): return [None if '8' in text else 0.5 * ('7' in text) for text in completions]"
    )
    tree = searched(prompter, tmp_path, source, **settings)
    assert {side.node.text[0] for p in pairs_of(tree, filter="none") for side in (p.chosen, p.rejected)} == {"a", "c"}
    for of in ("answers", "tree"):
        [bundle], _ = weigh_traces([tree], TrainConfig(objective="grpo", group={"of": of}))
        assert {prompter.decode(trace.tokens)[0] for trace in bundle.traces} == {"a", "c"}


def test_a_mean_reward_has_its_parts_and_leaves_out_what_is_unscored():
    decoded = Decoded([Response("", 1, False)], 0, 1)
    grades = [("wrong", 0.2, {"form": 1}), ("wrong", 0.6, {"form": 0, "facts": 0.5}), ("unscored", None, {})]
    summary = summarise([Prediction("", "", "", decoded, [v], reward=r, parts=parts) for v, r, parts in grades])
    assert (summary["reward"], summary["n"], summary["verdicts"]["unscored"]) == (pytest.approx(0.4), 2, 1)
    assert {name: (part["mean"], part["n"]) for name, part in summary["parts"].items()} == {
        "form": (0.5, 2),
        "facts": (0.5, 1),
    }


def test_a_round_with_no_score_is_not_ranked():
    decoded = Decoded([Response("", 1, False)], 0, 1)
    rounds = {0: ("wrong", -0.3), 1: ("unscored", None)}
    summaries = {n: summarise([Prediction("", "", "", decoded, [v], reward=r)]) for n, (v, r) in rounds.items()}
    assert headlines(summaries) == {0: -0.3}


def test_an_unscored_answer_does_not_drag_down_the_step_before_it():
    tree = Tree("p", [0])
    shared = tree.attach(tree.root, Node([1], [0.0], "a"))
    for parent, token, reward in ((shared, 2, 0.9), (shared, 3, None), (tree.root, 4, 0.6)):
        verdict, value = ("unscored", -1) if reward is None else ("wrong", 2 * reward - 1)
        tree.attach(parent, Node([token], [0.0], "x", "eos", verdict=verdict, reward=reward, value=value))
    back_up(tree)
    assert [pair.chosen.node for pair in pairs_of(tree)] == [shared]
    assert [pair.rejected for pair in right_answers(tree, "dpo", True).pairs] == [[4]]
