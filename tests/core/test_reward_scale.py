"""A reward's scale and offset mean nothing: not for what is trained on, and not for which round is the best."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flows import load_config
from mcts_core import Grader, Problem
from mcts_core.config import GradingConfig
from mcts_core.evaluation.decoding import Decoded, Response
from mcts_core.evaluation.health import SearchTally
from mcts_core.evaluation.preview import preview_of
from mcts_core.evaluation.promotion import is_setback, ranking
from mcts_core.evaluation.summary import Prediction, change_between, describe_score, summarise
from mcts_core.grading.verdict import Written
from mcts_core.learning.scale import Scale
from mcts_core.learning.traces import from_trees
from tests.support.scripted import WeightedEngine, searcher_for

ANSWERS = {"a": 4, "b": 3, "c": 2, "d" * 99: 1}  # the last is cut off
LEVELS = st.sampled_from([0, 0, 0.25, 0.5, 1])
SCALES = st.tuples(st.sampled_from([1e-9, 0.1, 0.9, 4, 1e12]), st.sampled_from([-7, -1, 0, 0.3, 1])).map(
    lambda both: lambda reward: both[0] * (reward + both[1])
)


@pytest.fixture(scope="module")
def grader(tmp_path_factory):
    (file := tmp_path_factory.mktemp("scale") / "mine.py").write_text(
        "def grade(response, pays): return pays[response[0]]"
    )
    with Grader(GradingConfig(function=f"{file}:grade")) as made:
        yield made


def trees_for(prompter, grader, rewards):
    """One for each list of what the four answers earn."""

    def tree(number, earned):
        problem = Problem(kind="custom", question=str(number), columns={"pays": dict(zip("abcd", earned, strict=True))})
        engine = WeightedEngine(prompter, prompter.prompt(problem.without_labels()), ANSWERS)
        return asyncio.run(searcher_for(engine, strategy="repair").for_training(problem, grader, 0))

    return [tree(*each) for each in enumerate(rewards)]


def imitated(prompter, trees, objective="tree", scale=None):
    config = load_config(None, ["model=tiny", f"train.objective={objective}"])
    bundles = from_trees(trees, config, 1, Counter(), scale)
    return [[(prompter.decode(trace.tokens), round(trace.weight, 6)) for trace in bundle.traces] for bundle in bundles]


@given(st.lists(st.lists(LEVELS, min_size=4, max_size=4), min_size=1, max_size=4), SCALES)
def test_no_scale_or_offset_changes_an_example(prompter, grader, rewards, change):
    plain = trees_for(prompter, grader, rewards)
    changed = trees_for(prompter, grader, [list(map(change, each)) for each in rewards])
    for objective in ("tree", "sft", "rwr"):
        found = imitated(prompter, plain, objective)
        assert imitated(prompter, changed, objective) == found
        assert not any(text.startswith("d") for traces in found for text, _ in traces)


def test_with_two_rewards_the_higher_is_learned_as_a_right_answer_would_be(prompter, grader):
    trees = trees_for(prompter, grader, [[1, 5, 1, 1], [1, 1, 1, 1], [5, 5, 5, 5], [1, 1, 1, 5]])
    assert imitated(prompter, trees) == [[("b", 1)], [], [("a", 1)], []]
    assert imitated(prompter, trees[1:3:2]) == imitated(prompter, trees[2:3]) == [[]]  # either could be the worst
    assert imitated(prompter, trees[2:3], scale=Scale(1, 5)) == [[("a", 1)]]  # unless an earlier round has shown more
    tally = SearchTally()
    for tree in trees:
        tally.add(tree)
    assert "solved" not in tally.summary() and tally.extremes == [1, 5]


def predictions(rewards):
    decoded = Decoded([Response("", 1, False)], 0, 1)
    made = Prediction("", "", "", decoded, ["scored"])
    return [
        replace(made, verdicts=["unscored"], cause="a cause") if r is None else replace(made, reward=r) for r in rewards
    ]


def best_of(rounds):
    summaries = {number: summarise(predictions(rewards)) for number, rewards in enumerate(rounds)}
    figures = ranking(summaries, lambda *pair: change_between(*(predictions(rounds[n]) for n in pair)).mean)
    return max(figures, key=figures.__getitem__, default=None)


@given(st.lists(st.lists(LEVELS | st.none(), min_size=6, max_size=6), min_size=2, max_size=5), SCALES)
def test_no_scale_or_offset_changes_the_choice_of_a_round(rounds, change):
    changed = [[reward if reward is None else change(reward) for reward in each] for each in rounds]
    assert best_of(changed) == best_of(rounds)
    for alpha in (0.07, 0.3):
        assert is_setback(*map(predictions, changed[:2]), alpha) == is_setback(*map(predictions, rounds[:2]), alpha)


def test_a_round_does_not_win_by_having_answers_left_out():
    five_right = [0] * 27 + [1] * 5
    assert best_of([five_right, [1] * 3 + [None] * 29]) == 0
    assert best_of([five_right, [None] * 12 + [0] * 16 + [1] * 4]) == 0  # its own mean is the higher
    assert best_of([[1] * 10 + [0] * 22, [None] * 10 + [0] * 20 + [1] * 2]) == 1  # and here the lower


def test_a_reward_without_a_threshold_has_no_accuracy_and_what_is_left_out_is_shown():
    summary = summarise(predictions([1, 5, None]))
    assert "accuracy" not in summary and "[1 unscored: a cause]" in describe_score(summary)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (1, 5), (0.1, 0.9), (-3, -2)])
def test_a_preview_asks_only_whether_rewards_differ(grader, low, high):
    def sampled(*rewards):
        problem = Problem(columns={"pays": dict(zip("ab", rewards, strict=True))})
        grades = grader.grade_group_now(problem, [Written("a"), Written("b")])
        decoded = Decoded([Response("", 1, False)] * 2, 0, 1)
        return Prediction("", "", "", decoded, [g.verdict for g in grades], rewards=[g.reward for g in grades])

    found = preview_of([sampled(low, high), sampled(low, low)])
    assert found.promising and (found.mixed, found.pass_at_1) == (0.5, None)
    assert "seldom differ in reward" in preview_of([sampled(high, high)]).advice
