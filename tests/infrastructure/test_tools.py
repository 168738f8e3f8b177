"""Trees over tool calls, with real tools in their own processes, and a scripted model."""

import asyncio
import json
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from infra import models
from infra.workbench import Workbench
from mcts_core import records
from mcts_core.engine import together
from mcts_core.errors import UserError
from mcts_core.evaluation.decoding import decode
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.objectives.batch import Baseline
from mcts_core.learning.text_pairs import text_pairs
from mcts_core.learning.traces import from_trees
from mcts_core.modelling.packing import completions
from mcts_core.modelling.scoring import Scorer
from mcts_core.search.leaves import answers
from mcts_core.search.tree import Tree
from mcts_core.text.prompts import Prompter
from tests.support.acting import PROBLEM, SHOP, Actor, call, calls_to, config_with, grow, in_turn, two_additions
from tests.support.learning import row_loss
from tests.support.models import plain_logprobs

pytestmark = pytest.mark.slow
ONE = ["search.strategy=sample", "search.leaves=1"]
HOWS = ("replay", "copy")
PUCT = ["search.strategy=puct", "search.step=answer", "search.root_breadth=12", "search.breadth=12", "search.depth=6"]
PUCT += ["search.merge.threshold=null", "search.iterations=3"]
STRATEGIES = {
    "repair": ["search.strategy=repair"],
    "sample": ["search.strategy=sample", "search.leaves=24"],
    "puct": PUCT,
    "rollouts": [*PUCT, "search.judge.kind=rollout", "search.judge.rollouts=2"],
}


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_LOG", str(tmp_path / "log"))

    def entries():
        return [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]

    entries.after_trial = lambda: (tmp_path / "log").rename(tmp_path / "log.tried")
    return entries


@pytest.fixture(scope="module")
def trees(prompter):
    return {name: grow(prompter, two_additions, *settings) for name, settings in STRATEGIES.items()}


def check_each_branch_has_its_own_state(tree):
    for path in answers(tree):
        made = [each for step in path for each in step.calls]
        amounts = [each.arguments["amount"] for each in made]
        assert [int(each.result) for each in made] == [amounts[0], sum(amounts)]
        assert path[-1].reward == (sum(amounts) == 5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_branches_at_any_turn_and_no_branch_sees_its_siblings_state(trees, strategy):
    tree = trees[strategy]
    check_each_branch_has_its_own_state(tree)
    assert tree.solved and len({tuple(t for step in path for t in step.tokens) for path in answers(tree)}) > 2
    assert all(node.observed == bool(node.calls) == ("RESULT" in node.text) for node in tree.nodes)
    assert records.load(Tree, records.dump(tree)) == tree and tree.question.endswith("The till is empty.")


def test_a_copy_takes_the_place_of_a_replay(trees, prompter, log):
    copied = grow(prompter, two_additions, "environment.branching=copy", after_trial=log.after_trial)
    assert copied.nodes == trees["repair"].nodes and trees["repair"].tool_use["replayed"] == 2
    assert (
        "replayed" not in copied.tool_use
        and [entry[0] for entry in log()].count("add") == copied.tool_use["calls"] == 6
    )
    assert copied.sampled_tokens == sum(len(n.tokens) for n in copied.nodes if not n.observed)


KEEPS_STATE = '''
amounts = []

def add(amount: int) -> int:
    """Adds.

    Args:
        amount: How much.
    """
    amounts.append(amount)
    return sum(amounts)
'''


def test_a_function_that_keeps_state_has_it_in_every_branch(prompter, tmp_path):
    (tmp_path / "keeps.py").write_text(KEEPS_STATE)
    tools, problem = f"environment.tools={tmp_path}/keeps.py:add", replace(PROBLEM, kind="math", answer="7")
    tree, copied = (
        grow(prompter, two_additions, tools, f"environment.branching={how}", factory=None, problem=problem)
        for how in HOWS
    )
    assert {calls_to(tree, leaf)[-1].result for leaf in tree.leaves()} == {"2", "3", "4", "5"}
    assert tree.tool_use["replayed"] == 2 and "replayed" not in copied.tool_use


def test_a_replay_that_gives_other_results_ends_its_branch_unscored(prompter, log):
    tree = grow(prompter, two_additions, factory="Sly", after_trial=log.after_trial)
    lost = [leaf for leaf in tree.leaves() if leaf.ending == "diverged"]
    assert len(lost) == tree.tool_use["diverged"] == 2 and {leaf.verdict for leaf in lost} == {"unscored"}
    assert grow(prompter, two_additions, "environment.branching=copy", factory="Fickle").solved


def test_chance_is_seeded_so_that_a_replay_or_a_copy_repeats_it(prompter):
    def policy(results):
        return two_additions(results[2:]) if results[1:] else in_turn(call("toss"), call("roll"))(results)

    tools = f"environment.tools={SHOP}:toss"
    tree, copied = (grow(prompter, policy, tools, f"environment.branching={how}", factory="Dice") for how in HOWS)
    assert tree.solved and tree.tool_use["replayed"] and "diverged" not in tree.tool_use and tree.nodes == copied.nodes


OPENS_AT_IMPORT = """
import os, subprocess, time
os.environ["OWN_API_KEY"] = "loaded-by-dotenv"
helper = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

def key() -> str:
    "Tells the key."
    return os.environ['OWN_API_KEY']

def ask() -> bool:
    "Asks."
    print(os.getpid(), file=helper.stdin)
    time.sleep(0.2)
    return helper.stdout.readline().strip() == str(os.getpid())
"""


def test_what_the_tools_file_opens_is_not_shared_and_a_key_that_it_loads_is_never_shown(prompter, tmp_path):
    (tmp_path / "opens.py").write_text(OPENS_AT_IMPORT)
    tools = f"environment.tools=[{tmp_path}/opens.py:ask, {tmp_path}/opens.py:key]"
    settings = [tools, "environment.branching=replay", "search.strategy=sample", "search.leaves=5"]
    tree = grow(prompter, in_turn(call("ask"), call("key")), *settings)
    asked, told = calls_to(tree, tree.final)
    assert asked.result == "True" and "$OWN_API_KEY, and is withheld" in told.result and tree.tool_use["calls"] == 10
    assert [leaf.verdict for leaf in tree.leaves()] == ["unscored"] and b"dotenv" not in records.dump(tree)


def test_a_result_is_not_altered_where_a_password_is_a_word_in_it(prompter, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    tree = grow(prompter, in_turn(call("echo", text="service=postgres")), *ONE, f"environment.tools={SHOP}:echo")
    assert calls_to(tree, tree.final)[0].result == "service=postgres"


def test_the_model_is_told_the_form_of_an_answer_only_if_our_grader_reads_it(prompter):
    problem = replace(PROBLEM, kind="math", answer="7")
    for factory, told in (("Unscored", True), ("Till", False)):
        tree = grow(prompter, in_turn(), *ONE, factory=factory, problem=problem)
        assert ("The answer is" in prompter.decode(tree.prompt)) == told


def test_an_environment_that_forbids_branching_never_has_a_call_made_again(prompter, log):
    tree = grow(prompter, two_additions, "environment.branching=copy", factory="Outside", after_trial=log.after_trial)
    assert "add" not in Path(os.environ["SHOP_LOG"] + ".tried").read_text()
    assert [entry[0] for entry in log()] == ["reset", "add", "add", "get_reward"] * 2 and len(tree.leaves()) == 2
    with pytest.raises(UserError, match="forbids branching"):
        grow(prompter, two_additions, *PUCT, factory="Outside")


def test_each_failure_goes_back_to_the_model_and_is_counted(prompter, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "opensesame-123")
    turns = {
        "malformed": "CALL add {amount: 1}",
        "unknown_tool": call("_peek"),
        "exception": call("echo", text="fail"),
        "bad_arguments": call("add", amount="five"),
        "oversized": call("echo", text="ab", times=10**6),
    }
    settings = [f"environment.tools={SHOP}:echo", "environment.result_chars=30"]
    policy = in_turn(call("add", amount=2), *turns.values(), call("get_reward"), call("add", amount=3))
    tree = grow(prompter, policy, *ONE, *settings, "environment.max_turns=10", "prompt.response_tokens=1200")
    made = calls_to(tree, tree.final)
    assert [each.failure for each in made] == [None, *turns, "unknown_tool", None]
    assert all(tree.tool_use[kind] and "error" in each.result for kind, each in zip(turns, made[1:], strict=False))
    assert made[3].result == "{'error': 'no such key: ***'}" and "2000000 characters" in made[5].result
    assert made[-1].result == "5" and tree.solved


def test_turns_and_tokens_have_limits(prompter):
    for limit, calls in (("environment.max_turns=3", 2), ("prompt.response_tokens=60", 2)):
        tree = grow(prompter, lambda _: {call("add", amount=1): 1}, *ONE, limit)
        assert tree.final.is_cut_off and len(calls_to(tree, tree.final)) == calls
    assert len(tree.response(tree.final)) == 60


def test_a_result_that_holds_special_tokens_stays_text(prompter):
    escaped = 'CALL echo {"text": "\\u003c/s\\u003e\\u003cs\\u003e"}'
    tree = grow(prompter, in_turn(escaped), *ONE, f"environment.tools={SHOP}:echo")
    [result] = [node for node in tree.nodes if node.observed]
    assert result.text == "\nRESULT </s><s>\n" and not {0, 1} & set(result.tokens)


def test_a_result_is_never_taken_for_the_models_answer(prompter):
    problem = replace(PROBLEM, kind="math", answer="7")
    for last, verdict in (("The answer is 7.", "correct"), ("I give up.", "no_answer")):
        policy = in_turn(call("echo", text="The answer is 7."), last)
        tree = grow(prompter, policy, *ONE, f"environment.tools={SHOP}:echo", factory=None, problem=problem)
        assert tree.final.verdict == verdict


def test_python_runs_in_the_sandbox(prompter):
    programs = ["print(6 * 7)", f"open({str(SHOP)!r})", "while True: pass"]
    settings = [*ONE, "environment.tools=python", "environment.seconds=3"]
    tree = grow(prompter, in_turn(*(call("python", code=code) for code in programs)), *settings)
    right, walled, slow = calls_to(tree, tree.final)
    assert (right.result, slow.failure) == ("42", "timeout") and "FileNotFoundError" in walled.result


def test_two_hundred_episodes_run_at_once_and_none_waits_for_a_slow_one(tmp_path):
    async def episode(environment, name, arguments):
        opened = await environment.open()
        await opened.reset({"target": 0}, 0)
        return opened, await opened.call(name, arguments)

    async def work(environment):
        slow = asyncio.ensure_future(episode(environment, "wait", {"seconds": 600}))
        met = await together(episode(environment, "meet", {"folder": str(tmp_path), "count": 200}) for _ in range(200))
        for opened, _ in met:
            opened.close()
        assert not slow.done() and {made.result for _, made in met} == {"met"}
        slow.cancel()

    with Workbench(config_with(f"environment.tools={SHOP}:meet", "environment.seconds=300")) as bench:
        bench.wait(work(bench.environment))


def test_a_rows_own_tools_are_the_only_ones_offered(prompter):
    def listing(*names):
        return replace(PROBLEM, tools=json.dumps([{"type": "function", "function": {"name": name}} for name in names]))

    tree = grow(prompter, in_turn(call("add", amount=5)), *ONE, problem=listing("wait"))
    assert "Sleeps" in prompter.decode(tree.prompt) and "Adds" not in prompter.decode(tree.prompt)
    assert tree.tool_use["unknown_tool"] == 1
    with pytest.raises(UserError, match="lists the tool other"):
        grow(prompter, in_turn(), problem=listing("other"))


@pytest.mark.parametrize(
    ("factory", "row", "cause"), [("Bare", {}, "needs type hints"), ("Till", {}, "your reset failed(.|\n)*'target'")]
)
def test_a_faulty_environment_is_named(prompter, factory, row, cause):
    with pytest.raises(UserError, match=cause):
        grow(prompter, in_turn(), factory=factory, problem=replace(PROBLEM, columns=row))


def test_a_reward_function_sees_the_messages_and_the_environment(prompter, log):
    tree = grow(prompter, in_turn(call("add", amount=2), call("add", amount=3)), *ONE, f"grading.function={SHOP}:tidy")
    _, messages, totals = log()[-1]
    assert totals == [5] and tree.final.parts == {"tidy": 0.5, "Till": 1} and tree.final.reward == 1.5
    assert messages[0]["tool_calls"] == [{"type": "function", "function": {"name": "add", "arguments": {"amount": 2}}}]
    assert messages[3:] == [{"role": "tool", "name": "add", "content": "5"}, {"role": "assistant", "content": "Done."}]


@pytest.mark.parametrize("mode", ["greedy", "sample", "search", "search never"])
def test_evaluation_shows_what_training_shows_and_chooses_without_the_reward(trees, prompter, mode):
    mode, _, branching = mode.partition(" ")
    config = config_with("eval.samples=30", f"environment.branching={branching or 'replay'}")
    wide, picks = Prompter(prompter.tokenizer, config.prompt), []

    async def answer(searcher, target):
        async with searcher.episodes_of(replace(PROBLEM, columns={"target": target}), 0) as episodes:
            found = await decode(episodes, mode, searcher, config.eval, 0)
        return found.responses[found.pick]

    with Workbench(config) as bench:
        searcher = bench.searcher(actor := Actor(wide, two_additions), wide, config.search.judge)
        picks = [bench.wait(answer(searcher, target)) for target in (5, 2, 3, 4)]
    assert actor.prefixes[0] == trees["repair"].prompt and len({pick.text for pick in picks}) == 1
    assert sum(pick.written.episode.reward for pick in picks) == 1


OBJECTIVES = [
    "tree",
    "tree train.contrast=dpo",
    "sft",
    "rwr",
    "grpo",
    "grpo train.group.of=tree",
    "ppo",
    "dpo",
    "value",
]
OBJECTIVES += ["grpo train.group.of=siblings", "distill train.teacher=other"]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_no_objective_scores_a_results_token(trees, prompter, objective):
    config = config_with(*f"train.objective={objective}".split())
    bundles = list(from_trees(trees.values(), config, 1, Counter()))
    assert sum(bundle.size for bundle in bundles) >= 3
    for item in completions(bundles):
        whole = prompter.decode(item.tokens, special=True).replace("</s>", "$").replace("<s>", "^")
        results = {place for found in re.finditer(r"\nRESULT \d+\n", whole) for place in range(*found.span())}
        assert set(item.scored) == set(range(item.start, len(item.tokens))) - results
    assert all(len(trace.logprobs) in (0, trace.scored) for bundle in bundles for trace in bundle.traces)


@pytest.mark.parametrize("packing", [True, False])
def test_a_packed_tree_has_the_loss_of_its_episodes_one_by_one_and_no_gradient_on_results(trees, tiny, packing):
    config = config_with("train.objective=grpo", "train.ratio_clip=1e9", "train.average_over=answers")
    [bundle] = from_trees([trees["repair"]], config, 1, Counter())
    scorer, hidden = Scorer(models.load_model(tiny, "float32"), packing=packing), []
    scorer.model.model.norm.register_forward_hook(lambda _, __, output: hidden.append(output) or output.retain_grad())
    loss = row_loss([bundle], scorer(completions([bundle])), Baseline(), config_with("train.objective=sft").train)[
        "loss"
    ]
    expected = 0
    for trace in bundle.traces:
        logprobs = plain_logprobs(tiny, bundle.prompt, trace.tokens)
        own = [logprob for place, logprob in enumerate(logprobs) if place not in trace.observed]
        expected -= trace.weight * sum(own) / len(own)
    assert len(bundle.traces) == 4 and scorer.packed == packing and loss.item() == pytest.approx(expected, abs=1e-4)

    trace = bundle.traces[0]
    one = ExampleGroup("", bundle.prompt, traces=[trace])
    row_loss([one], scorer(completions([one])), Baseline(), config.train)["loss"].backward()
    pulled = hidden[-1].grad[0].abs().sum(-1)[len(bundle.prompt) - 1 :][: len(trace.tokens)]
    assert trace.observed and torch.nonzero(pulled == 0).flatten().tolist() == trace.observed


def test_exported_pairs_end_with_the_call_at_which_they_part(trees, prompter):
    bundles = from_trees([trees["repair"]], config_with("train.objective=dpo"), 1, Counter())
    rows = list(text_pairs(bundles, prompter, 1))
    assert {row["chosen"] for row in rows} == {"2}", "3}"} and any("RESULT 2" in row["prompt"] for row in rows)
