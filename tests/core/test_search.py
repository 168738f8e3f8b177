import asyncio
import math
from dataclasses import replace

import pytest

from mcts_core import records
from mcts_core.config import MergeConfig, PairsConfig, SearchConfig, TrainConfig
from mcts_core.learning.traces import weigh_traces
from mcts_core.problems.types import Problem
from mcts_core.search.episodes.base import Episodes
from mcts_core.search.merging import BertSimilarity, Merger
from mcts_core.search.steps import Splitter
from mcts_core.search.tree import Node, Tree
from mcts_core.text.prompts import Prompter
from tests.support.learning import select_pairs
from tests.support.scripted import ScriptedEngine, search, searcher_for

SUM = Problem("sum", "math", "3+4+5", "12", solution="3+4=7\n7+5=12")
SCRIPT = {
    "3+4+5\n": ["3+4=7\n7+5=12\n####12$", "3+4=8\n8+5=13\n####13$"],
    "=7\n": ["7+5=12\n####12$", "7+5=11\n####11$"],
    "=8\n": ["8+5=13\n####13$"],
    **{f"={n}\n": [f"####{n}$"] for n in (11, 12, 13)},
}


def texts(prompter, tree, **settings):
    pairs, dropped = select_pairs(tree, PairsConfig(**{"forks": "path", "filter": "solved"} | settings), 512, 0)
    return [
        (prompter.decode(p.as_pair(tree).chosen), prompter.decode(p.as_pair(tree).rejected)) for p in pairs
    ], dropped


def test_right_steps_are_preferred_and_only_children_extend_a_side(prompter):
    tree = search(ScriptedEngine(prompter, SCRIPT), SUM)
    assert texts(prompter, tree, filter="outcome")[0] == [
        ("3+4=7\n", "3+4=8\n8+5=13\n####13"),
        ("7+5=12\n####12", "7+5=11\n####11"),
    ]
    assert tree.solved and tree.final.verdict == "correct"
    assert next(node for node in tree.nodes if node.text == "8+5=13\n").count == 2
    assert records.load(Tree, records.dump(tree)) == tree


def test_pitfall_3_two_right_formats_make_no_pair(prompter):
    engine = ScriptedEngine(
        prompter, {"\n": ["The answer is 12$", "The answer is $\\boxed{12}$.$"]}, lambda t: -len(t) / 99
    )
    for judge in ("outcome", "self"):
        tree = search(engine, SUM, judge={"kind": judge})
        assert [node.verdict for node in tree.nodes[1:]] == ["correct", "correct"]
        assert texts(prompter, tree, filter="none") == ([], {"tie" if judge == "outcome" else "both_right": 1})


def test_pitfall_8_only_a_finished_step_has_one_eos(prompter):
    for node in search(ScriptedEngine(prompter, SCRIPT), SUM, inject_reference=True).nodes[1:]:
        assert node.tokens.count(prompter.eos) == (node.ending == "eos")
        assert len(node.logprobs) == len(node.tokens) and prompter.decode(node.tokens) == node.text


def test_pitfall_10_a_pair_past_the_limit_is_dropped_and_counted(prompter):
    tree = search(ScriptedEngine(prompter, SCRIPT), SUM)
    assert select_pairs(tree, PairsConfig(), len(tree.prompt), 0) == ([], {"too_long": 2})


def test_a_cut_off_answer_is_valued_as_wrong(prompter):
    tree = search(ScriptedEngine(prompter, {"\n": ["The answer is 12 " * 20, "####9$"]}), SUM, step="answer")
    assert [(node.ending, node.verdict, node.value) for node in tree.nodes[1:]] == [
        ("length", "cut_off", -1),
        ("eos", "wrong", -1),
    ]


def test_completion_is_forced_at_the_depth_limit(prompter):
    tree = search(ScriptedEngine(prompter, SCRIPT), SUM, depth=1)
    assert [(node.text, node.ending) for node in tree.path(tree.final)] == [
        ("3+4=7\n", None),
        ("7+5=12\n####12", "eos"),
    ]


@pytest.mark.parametrize("step", ["line", "chunk", "answer"])
def test_a_new_question_ends_the_response(prompter, step):
    script = {"5\n": ["It is 12.\nQuestion: 1+1 is 2$"], "12.\n": ["Question: 1+1 is 2$"]}
    tree = search(ScriptedEngine(prompter, script), SUM, step=step)
    assert prompter.decode(tree.response(tree.final)).strip() == "It is 12." and tree.final.verdict == "correct"


def test_an_injected_reference_ends_with_eos_and_is_not_the_models_own(prompter):
    tree = search(ScriptedEngine(prompter, {"\n": ["####0$", "####1$"]}), SUM, inject_reference=True)
    assert prompter.decode(tree.response(tree.final)) == "3+4=7\n7+5=12\n####12" and tree.final.ending == "eos"
    assert all(node.injected for node in tree.path(tree.final)) and not tree.solved
    bundles, dropped = weigh_traces([tree], TrainConfig(objective="ppo"))
    assert dropped == {"injected": 5} and {prompter.decode(t.tokens) for t in bundles[0].traces} == {"####0", "####1"}


def test_a_right_answer_off_the_reference_earns_more(prompter):
    tree = search(ScriptedEngine(prompter, {"\n": ["3+4=7\n7+5=12\n####12$", "####12$"]}), SUM, step="answer")
    assert [node.value for node in tree.nodes[1:]] == [1, 1.25]


def test_self_evaluation_is_one_call_a_step_and_is_discounted_with_depth(prompter):
    script = {"\n": ["step a\n", "step b\n"], "a\nstep a\n" + "step a\n" * 4: ["####12$"]}
    engine = ScriptedEngine(prompter, script)
    tree = search(engine, SUM, judge={"kind": "self"}, force_completion=False, depth=9, exploration=0, iterations=1)
    assert sum("Correct?" in text for text in engine.seen) == len(tree.nodes) - 1
    for node in (node for node in tree.nodes[1:] if not node.ending):
        assert node.value == pytest.approx(2 * math.exp(-1) / max(node.depth - 1 - 3, 1))  # Y and y
    assert max(node.depth for node in tree.nodes) > 5


def test_a_step_too_long_to_judge_forms_no_pair(prompter):
    short = Prompter(prompter.tokenizer, prompter.config.model_copy(update={"max_tokens": 60}))
    tree = search(ScriptedEngine(short, SCRIPT), SUM, judge={"kind": "self"})
    assert texts(short, tree) == ([], {"unjudged": 2})


def test_rollouts_value_a_step_and_settle_it_when_they_agree(prompter):
    tree = search(
        ScriptedEngine(prompter, SCRIPT), SUM, judge={"kind": "rollout", "rollouts": 2}, stop_when_settled=True
    )
    mixed, hopeless = tree.children(tree.root)
    assert (mixed.rollouts, mixed.value, len(mixed.children)) == ([True, False], 0, 2)
    assert (hopeless.ending, hopeless.value, hopeless.children) == ("settled", -1, [])
    assert tree.sampled_tokens > sum(len(node.tokens) for node in tree.nodes)


def test_a_blind_search_sees_no_reference(prompter):
    engine = ScriptedEngine(prompter, {"\n": ["####0$", "####1$"]})
    searcher = searcher_for(engine, inject_reference=True, hint=0.5, judge={"kind": "self"})
    tree = asyncio.run(searcher.blind(Episodes(prompter, SUM.without_labels()), 0))
    assert len(engine.seen) == 3 and not any("12" in text or "=7" in text for text in engine.seen)
    assert not any(node.injected or node.verdict for node in tree.nodes)


def test_a_hint_is_given_only_where_the_model_fails(prompter):
    assert search(ScriptedEngine(prompter, SCRIPT), SUM, hint=0.5).hint == ""
    tree = search(ScriptedEngine(prompter, {"5\n": ["####0$"], "=7\n": ["####12$", "####0$"]}), SUM, hint=0.5)
    assert tree.hint == "3+4=7" and tree.solved and "7+5" not in prompter.decode(tree.prompt)


def test_every_sample_has_its_own_seed_which_follows_from_the_run_and_the_problem(prompter):
    def seeds(problem, seed):
        search(engine := ScriptedEngine(prompter, SCRIPT), problem, seed)
        return [draw.seed for draw in engine.draws]

    first = seeds(SUM, 0)
    assert len(set(first)) == len(first) and first == seeds(SUM, 0)
    assert not set(first) & {*seeds(SUM, 1), *seeds(replace(SUM, question="0+3+4+5"), 0)}


@pytest.mark.parametrize(
    ("before", "sample", "step"),
    [
        ("", "One line.\nTwo lines.\nThe answer is 4.$", "One line.\nTwo lines.\n"),
        ("", "The answer is 4.$", "The answer is 4."),
        ("x", "One line.\nThe answer is 4.\nAnd so on", "One line.\nThe answer is 4.\n"),
        ("x", "A sentence that fills it. Then a", "A sentence that fills it."),
        ("x", "Short. Then a long unfinished on", "Short. Then a long unfinished on"),
        ("", "1.\nThe answer is 4.$", "1.\nThe answer is 4."),
    ],
)
def test_where_a_chunk_ends(prompter, before, sample, step):
    tokens = prompter.response(sample.removesuffix("$"), sample.endswith("$"))
    length = Splitter(prompter, SearchConfig(), "math").chunk_length(prompter.encode(before), tokens, 24)
    assert prompter.decode(tokens[:length]) == step


def test_code_splits_between_statements(prompter):
    lines = ["```python\n", "def f(x):\n", "    y = [1,\n  2]\n", '    s = """a (\nb"""\n', "    return y + \\\n x\n"]
    tokens = prompter.encode("".join(lines))
    ends = Splitter(prompter, SearchConfig(), "code").boundaries([], tokens)
    assert [prompter.decode(tokens[:end]) for end in ends] == ["".join(lines[: n + 1]) for n in range(5)]


def test_a_short_reference_shrinks_only_its_own_allowance(prompter):
    splitter = Splitter(prompter, SearchConfig(step_tokens=128, depth=3), "math")
    assert [splitter.allowance([0] * size) for size in (10, 10, 100, 0, 999)] == [32, 32, 50, 128, 128]


@pytest.mark.parametrize(
    ("second", "merged"),
    [
        ("Thus 3 + 4 = 7, so (B) water.", True),
        ("So 3 + 4 = 8, so (B) water.", False),
        ("So 3 - 4 = 7, so (B) water.", False),
        ("So 3 + 4 = 7, so (C) water.", False),
        ("So 3 + 4 = 7, so (B) ice.", False),
    ],
)
def test_similarity_never_merges_different_numbers_operators_or_options(second, merged):
    nodes = [Node(text="So 3 + 4 = 7, so (B) water."), Node(text=second)]
    kept = asyncio.run(Merger(MergeConfig(), lambda *_: 1.0).merge(nodes, "choice", ("ice", "water")))
    assert [node.count for node in kept] == ([2] if merged else [1, 1])


@pytest.mark.slow
def test_merging_with_real_bert_score():
    step = "Then she adds the 3 apples that she bought at the market to the 4 that were in the basket, and has 7"
    steps = [f"{step}.", f"{step.replace('Then', 'Next')}.", f"{step[:-1]}8.", "The 3 cats chase 4 mice for 7 days."]
    kept = asyncio.run(Merger(MergeConfig(threshold=0.97)).merge([Node(text=text) for text in steps], "math"))
    assert [node.count for node in kept] == [2, 1, 1]
    similarity = BertSimilarity(MergeConfig())
    assert similarity(" ", "text") == similarity("word " * 600 + "up", "word " * 600 + "down") == 0


def test_group_objectives_read_the_same_tree(prompter):
    tree = search(ScriptedEngine(prompter, SCRIPT), SUM)

    def weights(objective, **group):
        [bundle], _ = weigh_traces([tree], TrainConfig(objective=objective, group=group))
        return {prompter.decode(trace.tokens)[-6:]: trace.weight for trace in bundle.traces}

    assert weights("sft") == weights("rwr") == {"####12": 1}
    assert weights("sft", reward_floor=1) == {}
    assert weights("grpo") == pytest.approx({"####12": 2**0.5, "####11": -(0.5**0.5), "####13": -(0.5**0.5)}, abs=1e-3)
    siblings = {"3+4=7\n": 1, "3+4=8\n": -1, "+5=12\n": 1, "+5=11\n": -1}
    assert weights("grpo", of="siblings") == pytest.approx(siblings, abs=1e-3)
