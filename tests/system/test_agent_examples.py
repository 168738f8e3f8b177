"""The agents in `examples/agents`, each with its real library, and TextWorld."""

import re

import pytest

from infra.runs.record import RunRecord
from mcts_core.problems import text_games
from mcts_core.problems.generators import SourceRequest
from tests.support.needs import ROOT, require
from tests.support.talking import play, row

pytestmark = pytest.mark.slow
FOLDER = ROOT / "examples/agents"


def test_each_has_under_40_lines():
    assert max(len(file.read_text().splitlines()) for file in FOLDER.glob("*.py")) < 40


def test_a_loop_on_the_openai_client():
    def script(seen):
        return {"The answer is 5": 0.6, "The answer is 4": 0.4} if "Check" in seen else {"Hm.": 1}

    [tree], _ = play(f"{FOLDER}/chat_loop.py:solve", problems=[row("4", question="2+2?")], policy=script)
    assert tree.solved and tree.tool_use["replayed"] == 1 and "2+2?" in tree.question


def test_a_game_of_textarena():
    def bisect(seen):
        low, high = 1, 20
        for guess, hint in re.findall(r"(?s)assistant\n\[(\d+)\].*?is (higher|lower)", seen):
            low, high = (int(guess) + 1, high) if hint == "higher" else (low, int(guess) - 1)
        return {f"[{(low + high) // 2}]": 1}

    trees, _ = play(
        f"{FOLDER}/game.py:solve", "grading.threshold=1", problems=[row(seed=1), row(seed=2)], policy=bisect
    )
    assert all(tree.solved and tree.final.parts["moves"] > 1 for tree in trees)


def test_the_agents_sdk_with_an_mcp_server():
    def script(seen):
        if result := re.search(r"<tool_response>\n\D*(\d+)", seen):
            return {f"The answer is {result[1]}": 1}
        calls = (f'<tool_call>\n{{"name": "add", "arguments": {{"a": 2, "b": {b}}}}}\n</tool_call>' for b in (3, 2))
        return dict(zip(calls, (0.6, 0.4), strict=True))

    [tree], engine = play(f"{FOLDER}/framework.py:solve", problems=[row("4", question="2+2?")], policy=script)
    assert tree.solved and len(tree.leaves()) == 2 and "Add two numbers" in engine.prompter.decode(tree.prompt)
    assert "new context" not in engine.prompter.decode(tree.response(tree.final))


def test_an_environment_of_verifiers(monkeypatch):
    command = ROOT / ".cache/verifiers/bin/vf-eval"
    require(command.exists(), "the virtual environment of verifiers, which `make test` makes,")
    monkeypatch.setenv("VF_EVAL", str(command))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/verifiers"), prepend=":")
    problems, script = [row(taskset="reverse", task=1)], {"spot": 0.6, "stop": 0.4}
    [tree], _ = play(
        f"{FOLDER}/with_verifiers.py:solve", "grading.threshold=2", problems=problems, policy=lambda _: script
    )
    assert tree.question == "pots" and [leaf.parts for leaf in tree.leaves()] == [
        {"is_reversed": 0},
        {"is_reversed": 2},
    ]


def test_textworld_is_won_by_its_walkthrough_and_takes_no_command_that_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [game] = text_games.games(SourceRequest("train", 0, 1))
    commands = ["save", "look then script", *game["replies"]]

    def script(seen):
        turn = seen.count("<|im_start|>assistant") - 1
        return {"look": 0.6, commands[turn]: 0.4} if turn == len(commands) - 1 else {commands[turn]: 1}

    [tree], engine = play("mcts_core.problems.text_games:play", problems=[row(**game)], policy=script)
    assert [leaf.verdict for leaf in tree.leaves()] == ["wrong", "correct"] and not list(tmp_path.iterdir())
    assert engine.prompter.decode(tree.response(tree.final)).count("That is no command") == 2


def test_the_recipe_textworld_runs_from_its_walkthroughs_to_its_test(tmp_path, flow):
    sizes = [f"data.{use}.count=2" for use in ("train", "validation", "test")]
    sizes += ["model=tiny", "rounds=1", "warm_start={problems: 1, epochs: 1}", "prompt.response_tokens=60"]
    flow("run", "textworld", "--out", tmp_path, *sizes, "search.leaves=2", "tracking.enabled=false")
    record = RunRecord(str(tmp_path))
    assert record.summary(0, "train")["updates"] == 1 and record.summary(1, "search")["tools"]["calls"] >= 6
    assert len({problem.row["game"] for name in record.sets for problem in record.problems(name)}) == 6
