"""Users' agents in their own processes, with a scripted model behind the real endpoint."""

import json
from collections import Counter

import openpyxl
import pytest

from infra import models
from infra.data import sources
from mcts_core import records
from mcts_core.config import Source
from mcts_core.errors import PluginError, UserError
from mcts_core.evaluation.health import SearchTally, warnings
from mcts_core.learning.gate import Gate
from mcts_core.learning.traces import from_trees
from mcts_core.modelling.packing import Completion, completions
from mcts_core.modelling.scoring import Scorer
from mcts_core.search.leaves import by_token
from mcts_core.search.tree import Tree
from mcts_core.stretches import NEW_STRETCH, in_sight
from tests.support.models import plain_logprobs
from tests.support.talking import a_or_b, config_for, play, row

ONE = ["search.strategy=sample", "search.leaves=1"]
PUCT = ["search.strategy=puct", "search.step=answer", "search.root_breadth=8", "search.breadth=8", "search.depth=4"]
PUCT += ["search.merge.threshold=null", "search.iterations=3"]
THOUGHTFUL = {"<think>\nhm\n</think>\n\na~": 0.6, "<think>\nhm\n</think>\n\nb~": 0.4}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("agent", ["appends", "rewrites", "delegates", "in_parallel"])
def test_every_trained_token_follows_exactly_the_ids_that_it_was_sampled_after(agent, template):
    thinking = {"policy": lambda _: THOUGHTFUL} if template == "qwen3" else {}
    [tree], engine = play(agent, "search.leaves=12", template=template, **thinking)
    assert tree.solved and tree.tool_use["replayed"] and not tree.tool_use.get("diverged")
    assert records.load(Tree, records.dump(tree)) == tree
    for objective in ("tree", "grpo", "dpo"):
        items = completions(list(from_trees([tree], config_for(agent, f"train.objective={objective}"), 1, Counter())))
        trained = [(part, place) for item in items for part in item.stretches() for place in part.scored]
        assert trained and all(tuple(part.tokens[:place]) in engine.contexts for part, place in trained)
        assert len(trained) == sum(len(item.scored) for item in items)

    response = tree.response(tree.final)[:-1]
    assert response.count(NEW_STRETCH) == {"appends": 0, "delegates": 2}.get(agent, 1)
    if agent in ("appends", "delegates"):  # the first turn is still there, id for id, with its thinking
        first = next(node for node in tree.path(tree.final) if node.observed)
        begun = tree.prompt + tree.response(tree.nodes[first.parent])
        assert in_sight(tree.prompt + response)[: len(begun)] == begun


@pytest.mark.parametrize("packing", [True, False])
def test_each_stretch_is_scored_with_nothing_else_in_sight(tiny, packing):
    items = [Completion([5, 6, 7, 8, NEW_STRETCH, 9, 10, 11, NEW_STRETCH], 2, [2, 3, 4, 6]), Completion([5, 6, 12], 2)]
    scores = Scorer(models.load_model(tiny, "float32"), packing=packing)(items)
    expected = [*plain_logprobs(tiny, [5, 6], [7, 8]), *plain_logprobs(tiny, [9, 10], [11])]
    assert scores.mask.tolist() == [[True] * 3, [True, False, False]]
    assert scores[0][scores.mask].tolist() == pytest.approx(expected + plain_logprobs(tiny, [5, 6], [12]), abs=1e-4)


@pytest.mark.parametrize(
    "settings", [PUCT, [*PUCT, "search.judge.kind=rollout"], ["search.strategy=sample", "search.leaves=30"]]
)
def test_other_strategies_search_an_agent_too(settings):
    [tree], _ = play("appends", *settings)
    assert tree.solved and any(node.verdict == "wrong" for node in tree.nodes)


def test_an_agents_chance_is_seeded_so_that_it_can_be_branched():
    trees, _ = play("seeded", "search.leaves=12", problems=[row(n=0), row(n=1)])
    assert all(tree.solved and tree.tool_use["replayed"] for tree in trees) and trees[0].prompt != trees[1].prompt


@pytest.mark.slow
def test_an_agent_that_cannot_be_repeated_gets_whole_episodes_and_is_told_once(said):
    trees, engine = play("unrepeatable", "search.leaves=8", problems=[row(n=0), row(n=1)])
    assert said.text.count("gets whole episodes") == 1
    assert all(len(tree.root.children) == 8 and not tree.tool_use.get("replayed") for tree in trees)
    items = completions(list(from_trees(trees, config_for("unrepeatable", "train.objective=grpo"), 1, Counter())))
    assert items and all(tuple(item.tokens[:place]) in engine.contexts for item in items for place in item.scored)


def test_the_trial_calls_an_agents_tools_and_so_finds_one_that_does_not_repeat(monkeypatch, said):
    monkeypatch.setattr("infra.agents.running.PATIENCE_SECONDS", 0.1)
    call = {'<tool_call>\n{"name": "now", "arguments": {"zone": 1}}\n</tool_call>': 1}
    [tree], _ = play("with_a_clock", "search.leaves=12", policy=lambda seen: a_or_b(seen) if "So?" in seen else call)
    assert "gets whole episodes" in said.text and tree.solved and not tree.tool_use.get("diverged")


def test_the_same_replies_with_another_outcome_are_another_leaf(tmp_path):
    problems = [row(failed=str(tmp_path / "failed"))]
    [tree], _ = play("flaky", "search.strategy=sample", "search.leaves=4", problems=problems, policy=lambda _: {"a": 1})
    assert sorted((leaf.verdict, leaf.count) for leaf in tree.leaves()) == [("correct", 3), ("unscored", 1)]
    assert [(leaf.verdict, leaf.count) for leaf in by_token(tree).leaves() if leaf.is_scored] == [("correct", 3)]


def test_an_episode_with_a_reply_that_our_limit_has_cut_is_scored_and_not_imitated():
    def script(seen):
        return {"b": 1} if "Second" in seen else {"b" * 12: 1}

    [tree], _ = play("appends", *ONE, "prompt.response_tokens=5", policy=script)
    assert tree.final.verdict == "correct" and tree.final.is_broken_off
    assert not any(group.size for group in from_trees([tree], config_for("appends"), 1, Counter()))


def test_held_out_rows_with_no_question_hold_no_other_text_out(prompter):
    assert Gate([row(seed=1)], prompter, 0.8).holds_out(["One.\n\nTwo."]) == [False]


def test_a_branch_whose_replay_differs_gets_no_score(monkeypatch):
    monkeypatch.setattr("infra.agents.running.PATIENCE_SECONDS", 0.1)
    [tree], _ = play("drifts", "search.leaves=4")
    diverged = [node for node in tree.nodes if node.ending == "diverged"]
    assert diverged and all(node.verdict == "unscored" for node in diverged)


def test_a_request_that_is_sent_again_after_a_timeout_is_one_turn():
    [tree], engine = play("impatient", *ONE, seconds=1.5)
    assert engine.turns == 1 and tree.final.is_scored


@pytest.mark.slow
def test_a_misbehaving_agent_gets_a_clear_outcome_and_holds_up_no_other(tmp_path, said):
    crashed, late = "[the agent crashed]", "[the agent took too long]"
    expected = {"hangs": late, "refused_without_end": late, "raises": f"{crashed} ValueError: no such door in ***"}
    expected |= {"exits": crashed, "dies": crashed, "silent": "never called", "leaks": "$AGENTS_OWN_KEY"}
    expected |= {"leaks_later": "$LATE_KEY", "nan": "must be finite"}
    problems = [row(fault=fault, cleared_up=str(tmp_path / "done")) for fault in ("none", "endless", *expected)]
    (sound, endless, *lost), _ = play(
        "misbehaves", *ONE, "environment.seconds=4", "environment.max_turns=5", problems=problems
    )
    assert sound.final.verdict in ("correct", "wrong")
    assert (endless.final.ending, endless.final.verdict, endless.tool_use["turns"]) == ("turns", "cut_off", 5)
    assert (tmp_path / "done").exists()
    for tree, cause in zip(lost, expected.values(), strict=True):
        assert tree.final.verdict == "unscored" and cause in tree.final.text
    assert "planted" not in said.text + "".join(records.dump(tree).decode() for tree in lost)
    assert said.text.count("An episode gets no score") == 4
    tally = SearchTally()
    for tree in lost:
        tally.add(tree)
    assert "9 runs of the agent got no score (crash: 4, timeout: 2, withheld: 2, silent: 1)" in str(
        warnings(tally.summary(), {}, {}, {})
    )


def test_an_agent_that_never_calls_the_model_is_refused_before_anything_is_sampled():
    with pytest.raises(PluginError, match="never called the model"):
        play("misbehaves", problems=[row(fault="silent")])
    with pytest.raises(PluginError, match=r"solve\(row, base_url\)"):
        play("user")


def test_what_an_agent_returns():
    results = [True, 0.25, {"a": 1, "b": 0.5}, {"reward": 0.5, "turns": 9}, None, "The answer is 4", "It is 5."]
    trees, _ = play("returns", *ONE, problems=[row("4", result=result) for result in results])
    assert [(tree.final.verdict, tree.final.reward, tree.final.parts) for tree in trees] == [
        ("correct", None, {}),
        ("scored", 0.25, {}),
        ("scored", 1.5, {"a": 1, "b": 0.5}),
        ("scored", 0.5, {"turns": 9}),
        ("unscored", None, {}),
        ("correct", None, {}),
        ("wrong", None, {}),
    ]
    with pytest.raises(PluginError, match="must return a text, a reward"):
        play("returns", *ONE, problems=[row(result=[1])])


def test_a_row_needs_no_prompt_in_any_kind_of_file(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"a": "1", "b": "2"}))
    (tmp_path / "rows.csv").write_text("\na;b\n1;2\n")
    book = openpyxl.Workbook()
    for cells in (["a", "b"], ["1", "2"]):
        book.active.append(cells)
    book.save(tmp_path / "rows.xlsx")

    def read(name):
        [problem] = sources.problems(Source(source=str(tmp_path / name)), reader="agent")
        return problem

    assert read("rows.jsonl") == read("rows.csv") == read("rows.xlsx") and read("rows.csv").row == {"a": "1", "b": "2"}
    (tmp_path / "rows.csv").write_text('seed,answer,replies\n1,4,"[""go"", ""4""]"')
    problem = read("rows.csv")
    assert (problem.question, problem.kind, problem.answer) == ("", "math", "4")
    assert [reply["content"] for reply in problem.worked] == ["go", "4"]
    (tmp_path / "rows.csv").write_text("# Exported today\nseed,game\n1,hall")
    with pytest.raises(UserError, match="above the header"):
        read("rows.csv")
    (tmp_path / "rows.csv").write_text("seed,steps\n1,4")
    assert (read("rows.csv").kind, read("rows.csv").answer) == ("custom", "")
    (tmp_path / "rows.csv").write_text("seed,replies\n1,go")
    with pytest.raises(UserError, match="line 2: `replies` must be a list"):
        read("rows.csv")
