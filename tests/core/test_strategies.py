"""`repair` and `sample`, what every strategy keeps, and the examples that are read off a whole tree."""

import asyncio
import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcts_core import records
from mcts_core.config import Config, PairsConfig, TrainConfig
from mcts_core.learning.traces import weigh_traces
from mcts_core.problems.types import Problem
from mcts_core.search.budget import cautious_cost, problems_within
from mcts_core.search.episodes.base import Episodes
from mcts_core.search.leaves import answers, by_token
from mcts_core.search.tree import Tree
from mcts_core.text.prompts import Prompter
from tests.support.learning import select_pairs
from tests.support.scripted import WeightedEngine, search, searcher_for

SUM = Problem("sum", "math", "3+4+1", "8", solution="3+4=7\n7+1=8")
RIGHT, GREEDY, LATE_SLIP = "3+4=7\n7+1=8\n####8", "3+4=6\n6+1=7\n####7", "3+4=6\n6+1=9\n####9"
# Greedy decoding takes 6 (0.6 against 0.4), and then 7 (0.35 against 0.25), which is the closer call.
ANSWERS = {GREEDY: 0.35, LATE_SLIP: 0.25, RIGHT: 0.4}
STRATEGIES = {
    "repair": {"strategy": "repair"},
    "repair with restarts": {"strategy": "repair", "long_answer": 5},
    "repair at random": {"strategy": "repair", "fork": "random"},
    "sample": {"strategy": "sample", "leaves": 6},
    "sample until right": {"strategy": "sample", "until_right": True},
    "puct with rollouts": {"judge": {"kind": "rollout", "rollouts": 2}, "max_children": 1},
    "puct on chunks": {"step": "chunk", "step_tokens": 8, "step_slack": 2, "min_fill": 0.1},
    "puct with a hint": {"hint": 0.5, "iterations": 1},
}
models = st.dictionaries(
    st.lists(st.sampled_from("678"), min_size=3, max_size=3).map(lambda d: "a={}\nbcd={}\n####{}".format(*d)),
    st.floats(0.01, 1),
    min_size=1,
)


def engine_for(prompter, weights):
    return WeightedEngine(prompter, prompter.prompt(SUM.without_labels()), weights)


def texts(tree):
    return ["".join(step.text for step in path) for path in answers(tree)]


@pytest.fixture
def repaired(prompter):
    return search(engine_for(prompter, ANSWERS), SUM, strategy="repair")


def test_repair_tries_the_closest_call_first_and_pays_only_for_what_follows_it(repaired):
    assert texts(repaired) == [GREEDY, LATE_SLIP, RIGHT] and repaired.final.verdict == "correct"
    assert repaired.sampled_tokens == sum(len(text) + 1 for text in (GREEDY, "9\n####9", "7\n7+1=8\n####8"))
    branches = [(node.text[0], node.promise, math.exp(node.logprobs[0])) for node in repaired.nodes if node.forced]
    assert branches == [
        ("9", pytest.approx(0.25 / 0.35), pytest.approx(0.25 / 0.6)),
        ("7", pytest.approx(0.4 / 0.6), pytest.approx(0.4)),
    ]
    assert (repaired.root.visits, repaired.root.v) == (3, pytest.approx((1 - 1 - 1) / 3))


@pytest.mark.parametrize(
    ("weights", "settings", "expected"),
    [
        ({RIGHT: 0.6, GREEDY: 0.4}, {}, [RIGHT]),
        (ANSWERS, {"leaves": 2}, [GREEDY, LATE_SLIP]),
        ({GREEDY: 1}, {}, [GREEDY]),
        ({GREEDY: 1}, {"inject_reference": True}, [GREEDY, RIGHT]),
    ],
)
def test_when_repair_stops(prompter, weights, settings, expected):
    assert texts(search(engine_for(prompter, weights), SUM, strategy="repair", **settings)) == expected


def wordy(ending, weight=1.0):
    """Wrong answers that differ only in words, whose closest calls come after the one choice that matters."""
    return {f"{ending[0]} {a}{b}{c}\n####{ending[1]}": weight / 8 for a in "ab" for b in "cd" for c in "ef"}


WORDY = wordy("x7", 0.6) | wordy("y9", 0.4)


def kinds_of_tries(tree):
    """For each answer, in the order that they were found: `g`reedy, `r`epaired or `f`resh."""
    last = sorted(tree.leaves(), key=lambda leaf: leaf.id)
    return "".join("r" if leaf.forced else "gf"[bool(leaf.temperature)] for leaf in last)


@given(st.integers(0, 10**6), st.integers(1, 8))
def test_a_long_answer_is_repaired_once_and_then_begun_afresh_within_its_leaves(prompter, seed, leaves):
    weights = {f"{a}{b}{c}{d}\n####7": 1 for a in "abcdefgh" for b in "ijklmnop" for c in "qrst" for d in "uvwx"}
    engine = engine_for(prompter, dict(random.Random(seed).sample(sorted(weights.items()), 200)))
    tries = kinds_of_tries(search(engine, SUM, seed, strategy="repair", leaves=leaves, long_answer=5))
    assert tries[0] == "g" and "rr" not in tries and len(tries) - tries.count("r") / 2 <= leaves
    assert len(engine.written) >= leaves


def test_fresh_answers_find_what_repairs_of_the_wording_never_reach(prompter):
    weights = wordy("x7", 0.6) | wordy("y8", 0.4)

    def solved(**settings):
        trees = (search(engine_for(prompter, weights), SUM, seed, strategy="repair", **settings) for seed in range(20))
        return sum(tree.solved for tree in trees)

    assert solved(long_answer=None) == solved(long_answer=100) == 0 and solved(long_answer=5) >= 12


def test_a_long_answer_that_was_cut_off_is_not_followed(prompter):
    tight = Prompter(prompter.tokenizer, prompter.config.model_copy(update={"response_tokens": 20}))
    weights = {"la" * 30: 0.3, "la" * 4 + "lo" * 30: 0.25} | wordy("x7", 0.45)
    engine, asked = engine_for(tight, weights), []
    draw = engine._draw
    engine._draw = lambda before, how: asked.append((tight.decode(before), how.temperature)) or draw(before, how)
    search(engine, SUM, strategy="repair", long_answer=20, leaves=20)
    forks = [(before, temperature) for before, temperature in asked if before]
    assert asked[:2] == [("", 0), ("", 0.6)] and forks
    assert all(temperature == 0.6 and not before.startswith("la") for before, temperature in forks)


def test_code_is_only_sampled_afresh(prompter):
    code = Problem("f", "code", "Write f.", tests=("assert f()",))
    engine = WeightedEngine(prompter, prompter.prompt(code.without_labels()), WORDY)
    tree = asyncio.run(searcher_for(engine, strategy="repair").blind(Episodes(prompter, code.without_labels()), 0))
    assert len(engine.written) == 6 and set(kinds_of_tries(tree)[1:]) == {"f"}


def test_repair_can_do_without_greedy_decoding(prompter):
    tree = search(engine_for(prompter, WORDY), SUM, strategy="repair", repair_temperature=0.7)
    assert len(tree.leaves()) > 2 and {leaf.temperature for leaf in tree.leaves()} == {0.7}


def test_equally_close_calls_are_taken_equally_often(prompter):
    trees = [search(engine_for(prompter, wordy("x7")), SUM, seed, strategy="repair", leaves=2) for seed in range(90)]
    places = Counter(len(tree.response(tree.nodes[n.parent])) for tree in trees for n in tree.nodes if n.forced)
    assert len(places) == 3 and min(places.values()) >= 15


def test_a_branch_may_be_the_end_alone_or_begin_a_new_question(prompter):
    stopping = Prompter(prompter.tokenizer, prompter.config.model_copy(update={"stop": ["\nQ"]}))
    weights = {"####81": 0.5, "####8\nQ: ####3": 0.3, "####8": 0.2}
    for dropped in ("####8", "####8\nQ: ####3"):
        kept = {text: weight for text, weight in weights.items() if text != dropped}
        tree = search(engine_for(stopping, kept), SUM, strategy="repair")
        assert (stopping.decode(tree.response(tree.final)), tree.final.ending) == ("####8", "eos") and tree.solved


def test_sampling_counts_equal_answers_and_can_stop_at_the_first_right_one(prompter):
    tree = search(engine_for(prompter, ANSWERS), SUM, strategy="sample", leaves=30)
    assert sorted(texts(tree)) == sorted(ANSWERS) and sum(node.count for node in tree.nodes[1:]) == 30
    tree = search(engine_for(prompter, ANSWERS), SUM, strategy="sample", leaves=30, until_right=True, greedy_first=True)
    assert (texts(tree)[0], texts(tree)[-1], tree.nodes[-1].count) == (GREEDY, RIGHT, 1)


def test_without_the_answer_repair_grows_every_leaf_and_grades_none(prompter):
    searcher = searcher_for(engine_for(prompter, ANSWERS), strategy="repair")
    tree = asyncio.run(searcher.blind(Episodes(prompter, SUM.without_labels()), 0))
    assert len(texts(tree)) == 3 and prompter.decode(tree.response(tree.final)) == GREEDY
    assert not any(node.verdict for node in tree.nodes)


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(weights=models, seed=st.integers(0, 9))
def test_every_sampled_token_is_counted_and_stays_in_the_stored_tree(prompter, strategy, weights, seed):
    engine = engine_for(prompter, weights)
    sample = engine.sample

    async def whatever_the_hint(prefix, draws, **options):
        hinted = prompter.prompt(SUM.without_labels(), "3+4=7")
        return await sample(engine.prompt + prefix[len(hinted) :] if prefix[: len(hinted)] == hinted else prefix, draws)

    engine.sample = whatever_the_hint
    tree = records.load(Tree, records.dump(search(engine, SUM, seed, **STRATEGIES[strategy])))
    stored = [
        each.response(node) + tokens
        for each in filter(None, (tree, tree.unhinted))
        for node in each.nodes
        for tokens in ([], *(offshoot.tokens for offshoot in node.offshoots))
    ]
    assert all(any(whole[: len(written)] == written for whole in stored) for written in engine.written)
    assert tree.sampled_tokens == engine.usage.sampled + sum(node.forced for node in tree.nodes)
    for node in tree.nodes[1:]:
        assert node.id in tree.nodes[node.parent].children and node.depth == len(tree.path(node))
        assert node.text == prompter.decode(node.tokens) and len(node.logprobs) == len(node.tokens)


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if "hint" not in name])
@given(weights=models)
def test_every_right_token_trains_once(prompter, strategy, weights):
    tree = search(engine_for(prompter, weights), SUM, **STRATEGIES[strategy])
    right = [[t for step in path for t in step.tokens] for path in answers(tree) if path[-1].verdict == "correct"]
    [bundle], _ = weigh_traces([tree], TrainConfig(objective="tree"))
    trained = [(*t.prefix, *t.tokens[: n + 1]) for t in bundle.traces for n in range(len(t.tokens))]
    assert sorted(trained) == sorted({tuple(tokens[: n + 1]) for tokens in right for n in range(len(tokens))})
    merged = by_token(tree)
    assert len(merged.outcomes(merged.root)) == sum(path[-1].count for path in answers(tree))


def test_the_contrast_falls_where_the_right_answer_leaves_the_wrong_ones(repaired, prompter):
    def contrasts(kind):
        [bundle], _ = weigh_traces([repaired], TrainConfig(objective="tree", contrast=kind))
        assert [prompter.decode(trace.tokens) for trace in bundle.traces] == [RIGHT] and bundle.size == 1
        return [tuple(map(prompter.decode, (pair.prefix, pair.chosen, pair.rejected))) for pair in bundle.pairs]

    assert contrasts("token") == [("3+4=", "7", "6")] and contrasts("none") == []
    assert contrasts("dpo") == [("3+4=", "7\n7+1=8\n####8", "6\n6+1=")]
    [preference], _ = select_pairs(repaired, PairsConfig(), 512, 0)
    assert preference.as_pair(repaired).chosen == prompter.response("7\n7+1=8\n####8")


def test_a_steps_advantage_and_value_come_from_the_leaves_below_it(repaired, prompter):
    def traces(**settings):
        [bundle], _ = weigh_traces([repaired], TrainConfig(**settings))
        return {prompter.decode(t.tokens): (round(t.weight, 3), t.count, t.forced) for t in bundle.traces}

    assert traces(objective="grpo", group={"of": "tree"}) == {
        "6\n6+1=": (-0.333, 2, []),
        "7\n7+1=8\n####8": (0.667, 1, [0]),
    }
    assert {text: forced for text, (_, _, forced) in traces(objective="grpo").items()} == {
        GREEDY: [],
        LATE_SLIP: [10],
        RIGHT: [4],
    }
    values = {text: weight for text, (weight, _, _) in traces(objective="value").items()}
    assert values == {"3+4=": 0.333, "3+4=6\n6+1=": 0, GREEDY: 0, LATE_SLIP: 0, RIGHT: 1}


@given(seed=st.integers(0, 1000), budget=st.integers(20_000, 100_000))
def test_a_budget_is_met_in_a_few_waves_whatever_else_has_finished(seed, budget):
    rng, finished, waves = random.Random(seed), {}, 0
    costs = [rng.choice((30, 30, 50, 110)) for _ in range(5000)]
    while (planned := problems_within(budget, 384, len(costs), finished)) > len(finished):
        partly = {place: costs[place] for place in range(planned) if place < len(finished) or place % 2}
        assert len(partly) == planned or problems_within(budget, 384, len(costs), partly) == planned
        finished, waves = dict(enumerate(costs[:planned])), waves + 1
    assert sum(finished.values()) == pytest.approx(budget, rel=0.04) and waves <= 6
    assert problems_within(budget, 384, 7, dict(enumerate(costs))) == 7


@pytest.mark.parametrize(
    ("settings", "cost"),
    [
        ({"search": {"strategy": "puct"}}, 6 * 16),
        ({"search": {"strategy": "sample", "leaves": 64}}, 64 * 12),
        ({"environment": {"agent": "agent.py:solve", "max_turns": 20}}, 6 * 20 * 12),
    ],
    ids=["steps", "many answers", "an agent with many turns"],
)
def test_the_first_wave_does_not_overspend_a_budget(settings, cost):
    config = Config(model="tiny", prompt={"response_tokens": 16}, **settings)
    searched = problems_within(30_000, cautious_cost(config), 5000, dict.fromkeys(range(5000), cost))
    assert searched * cost == pytest.approx(30_000, rel=0.03)


def test_calls_side_by_side_draw_what_calls_in_turn_do(prompter, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import asyncio\n"
        "async def at_once(tree, expander):\n"
        "    await asyncio.gather(*(expander.finish(tree, tree.root, [1.0]) for _ in range(12)))\n"
        "async def in_turn(tree, expander):\n"
        "    for _ in range(12): await expander.finish(tree, tree.root, [1.0])\n"
    )
    trees = [
        search(engine_for(prompter, ANSWERS), SUM, strategy=f"{tmp_path}/mine.py:{name}")
        for name in ("at_once", "in_turn")
    ]
    at_once, in_turn = (sorted((leaf.text, leaf.count) for leaf in tree.leaves()) for tree in trees)
    assert at_once == in_turn and [text for text, _ in at_once] == sorted(ANSWERS)
