"""Environments that fail, hide their chance, share files or leave things behind."""

import json
import urllib.error
from collections import Counter
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest

from infra.workbench import Workbench
from mcts_core import UserError
from mcts_core.engine import together
from mcts_core.evaluation.decoding import decode
from mcts_core.learning.traces import from_trees
from mcts_core.outages import is_failure_of_a_service
from mcts_core.text.prompts import Prompter
from mcts_core.text.turns import Turns
from tests.support.acting import PROBLEM, SHOP, Actor, call, calls_to, config_with, grow, in_turn, two_additions

pytestmark = pytest.mark.slow

ONE = ["search.strategy=sample", "search.leaves=1"]
ODD = """
import json, os, random, signal, socket, sqlite3, subprocess, tempfile, threading, time
from pathlib import Path
import numpy
from tests.support.shop import Till, note

HERE = Path(__file__).parent

class OneFile(Till):
    def reset(self, **row):
        self.target = row["target"]
        with sqlite3.connect(self._file()) as base:
            base.executescript("create table if not exists till(amount); delete from till")
    def _file(self):
        return HERE / "till.db"
    def add(self, amount: int) -> str:
        '''Adds.

        Args:
            amount: How much.
        '''
        with sqlite3.connect(self._file(), timeout=30) as base:
            base.execute("insert into till values (?)", [amount])
        time.sleep(0.02)
        return "ok"
    def get_reward(self):
        return sqlite3.connect(self._file()).execute("select total(amount) from till").fetchone()[0] == self.target

class OwnFile(OneFile):
    def __init__(self):
        self.folder = tempfile.mkdtemp()
    def _file(self):
        return Path(self.folder, "till.db")

class Hidden(Till):
    def reset(self, **row):
        super().reset(target=int(numpy.random.default_rng().integers(2, 6)))

class InModule(Till):
    def reset(self, **row):
        global DRAWN
        DRAWN = os.urandom(4).hex()
        return super().reset(**row)

class Game:
    def __init__(self):
        self.lock, self.secret = threading.Lock(), os.urandom(4).hex()

GAME, CHANCE = Game(), random.Random()

class BesideALock(Till):
    def reset(self, **row):
        self.game = Game()
        return super().reset(**row)

class InAnObject(Till):
    def reset(self, **row):
        GAME.secret = os.urandom(4).hex()
        return super().reset(**row)

class InAFile(Till):
    def reset(self, **row):
        Path(tempfile.mkdtemp(), "secret").write_bytes(os.urandom(4))
        return super().reset(**row)

class ModulesChance(Till):
    def reset(self, **row):
        self.drawn = CHANCE.random()
        return super().reset(**row)
    def get_reward(self):
        return self.drawn

class Picky:
    def add(self, amount: int, code: str) -> str:
        '''Adds, given the right code.

        Args:
            amount: How much.
            code: The code.
        '''
        assert code == "open"
        self._store(amount)
        time.sleep(0.02)
        return "ok"

class PickyFile(Picky):
    def reset(self, **row):
        (HERE / "cart").write_text("")
    def _store(self, amount):
        with open(HERE / "cart", "a") as cart:
            print(amount, file=cart)
    def get_reward(self):
        return (HERE / "cart").read_text() == "5\\n"

class PickyBase(Picky):
    def reset(self, **row):
        self._run("create table if not exists till(amount)")
        self._run("delete from till where amount > 0")
    def _run(self, statement):
        with sqlite3.connect(HERE / "picky.db", timeout=30) as base:
            return base.execute(statement).fetchall()
    def _store(self, amount):
        self._run(f"insert into till values ({amount})")
    def get_reward(self):
        return self._run("select amount from till") == [(5,)]

class Tidy(Till):
    def reset(self, **row):
        self.folder = tempfile.TemporaryDirectory()
        self.file = Path(self.folder.name, "receipt")
        self.file.write_text("7")
        return super().reset(**row)
    def close(self):
        self.folder.cleanup()

class Shown(Till):
    def reset(self, **row):
        super().reset(**row)
        return f" Your ticket is {os.urandom(2).hex()}."

class Remote(Till):
    def reset(self, **row):
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).close()
        return super().reset(**row)

class Messy(Till):
    branching = "replay"
    def reset(self, **row):
        note("left", tempfile.mkdtemp(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        note("left", tempfile.mkdtemp(), int(subprocess.check_output("sleep 600 >&- & echo $!", shell=True)))
        return super().reset(**row)
    async def close(self):
        note("close")

class Killed(Till):
    def add(self, amount: int) -> int:
        '''Adds, but the first process that comes to 5 is killed.

        Args:
            amount: How much.
        '''
        if self.total + amount == 5 and not (HERE / "killed").exists():
            (HERE / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().add(amount)

class Connected(Till):
    def reset(self, **row):
        self.base = sqlite3.connect(":memory:")
        self.file = Path(tempfile.mkdtemp(), "receipt")
        self.file.write_text("7")
        return super().reset(**row)

def by_connection(environments, **_):
    return [float(getattr(each, "base", None) is not None) for each in environments]

def by_file(environments, **_):
    return [int(each.file.read_text()) for each in environments]
"""


@pytest.fixture
def odd(tmp_path):
    (tmp_path / "odd.py").write_text(ODD)
    return tmp_path / "odd.py"


def evaluate(prompter, factory, policy, problems=1, mode="greedy", settings=()):
    """Every response's grade."""
    config = config_with("eval.samples=3", *settings, factory=factory)
    wide = Prompter(prompter.tokenizer, config.prompt)

    async def graded(searcher, number):
        async with searcher.episodes_of(problem := replace(PROBLEM, situation=str(number)), 0) as episodes:
            found = await decode(episodes, mode, searcher, config.eval, 0)
            return await bench.grader.grade_group(problem, [response.written for response in found.responses])

    with Workbench(config) as bench:
        searcher = bench.searcher(Actor(wide, policy), wide, config.search.judge)
        return [
            grade for group in bench.wait(together(graded(searcher, n) for n in range(problems))) for grade in group
        ]


PERFECT = in_turn(call("add", amount=2), call("add", amount=3))


@pytest.mark.parametrize(("name", "alone"), [("OneFile", True), ("OwnFile", False)])
def test_episodes_that_share_a_file_run_one_at_a_time(prompter, odd, said, name, alone):
    assert [grade.verdict for grade in evaluate(prompter, f"{odd}:{name}", PERFECT, problems=12)] == ["correct"] * 12
    assert ("one episode at a time" in said.text) == alone and "can be repeated" in said.text


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Hidden", "`target` differs"),
        ("InModule", "DRAWN` differs"),
        ("BesideALock", "`game.secret` differs"),
        ("InAnObject", "GAME.secret` differs"),
        ("InAFile", "`a temporary file` differs"),
        ("Shown", "another text each time"),
        ("Remote", "connects to a server"),
    ],
)
def test_an_environment_that_may_not_repeat_is_not_branched(prompter, odd, said, name, cause):
    tree = grow(prompter, two_additions, "search.leaves=8", factory=f"{odd}:{name}")
    assert cause in said.text and "replayed" not in tree.tool_use and tree.tool_use["calls"] == 16
    assert len(tree.leaves()) == len(tree.root.children) == 8 and all(leaf.is_scored for leaf in tree.leaves())


def test_each_whole_episode_is_trained_on_after_its_own_prompt(prompter, odd):
    tree = grow(prompter, two_additions, "search.leaves=40", factory=f"{odd}:Shown")
    [bundle] = from_trees([tree], config_with("train.objective=grpo"), 1, Counter())
    texts = [prompter.decode(bundle.prompt + trace.tokens) for trace in bundle.traces]
    assert len({text.partition("ticket is ")[2][:4] for text in texts}) > 30
    for trace in bundle.traces:
        scored = prompter.decode([token for place, token in enumerate(trace.tokens) if place not in trace.observed])
        assert scored.startswith("CALL add")
    assert [grade.verdict for grade in evaluate(prompter, f"{odd}:Shown", PERFECT, mode="sample")] == ["correct"] * 3


def test_whoever_declares_replay_vouches_for_what_cannot_be_seen(prompter, odd):
    assert grow(prompter, two_additions, "environment.branching=replay", factory=f"{odd}:Remote").tool_use["replayed"]
    assert "replayed" not in grow(prompter, two_additions, "environment.branching=replay", factory="Fickle").tool_use


def test_an_episode_leaves_nothing_behind(prompter, odd, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_LOG", str(tmp_path / "log"))
    config = config_with(factory=f"{odd}:Messy")
    wide = Prompter(prompter.tokenizer, config.prompt)
    with Workbench(config) as bench:
        searcher = bench.searcher(Actor(wide, two_additions), wide, config.search.judge)
        tree = bench.wait(searcher.for_training(PROBLEM, bench.grader, 0))
        entries = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
        left = [entry[1:] for entry in entries if entry[0] == "left"]
        assert left and not any(Path(folder).exists() or psutil.pid_exists(pid) for folder, pid in left)
    assert tree.solved and "close" not in wide.decode(tree.prompt) and entries.count(["close"]) > len(left) / 2


def test_no_more_episodes_run_than_memory_holds(prompter, monkeypatch, said):
    with Workbench(config_with()) as bench:
        bench.wait(bench.environment.try_out([PROBLEM.columns]))
        places = bench.environment.places
        assert places.most > 3 and "MB each" in said.text
        monkeypatch.setattr("infra.environments.places.free_main_memory", lambda: 6 << 30)
        places.fit(1 << 30)
        most = []

        async def episode():
            opened = await bench.environment.open()
            await opened.reset(PROBLEM.columns, 0)
            most.append(places.taken)
            await opened.erase()

        bench.wait(together(episode() for _ in range(12)))
    assert max(most) == 3


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        (call("echo", text="down"), "down"),
        (call("echo", text="crash"), "died"),
        (call("wait", seconds=600), "too long"),
    ],
)
def test_a_failure_that_is_not_the_models_is_no_score(prompter, turn, cause):
    settings = [f"environment.tools={SHOP}:echo", "environment.seconds=2"]
    [grade] = evaluate(prompter, "Till", in_turn(turn, call("add", amount=5)), settings=settings)
    assert (grade.verdict, grade.reward) == ("unscored", None) and cause in grade.cause


def test_an_episode_that_is_killed_is_brought_back(prompter, odd):
    tree = grow(prompter, PERFECT, *ONE, factory=f"{odd}:Killed")
    assert tree.solved and tree.tool_use["retried"] == 1 and calls_to(tree, tree.final)[-1].result == "5"


def test_the_models_own_endless_program_is_its_doing(prompter):
    policy = in_turn(call("python", code="while 1: pass"), call("add", amount=5))
    assert grow(prompter, policy, *ONE, "environment.tools=python", "environment.seconds=2").solved


@pytest.mark.parametrize(
    ("limit", "imitated"), [("environment.max_turns=3", True), ("prompt.response_tokens=80", False)]
)
def test_an_episode_that_meets_a_limit_keeps_its_reward_and_is_imitated_unless_broken_off(prompter, limit, imitated):
    policy = in_turn(call("add", amount=2), call("add", amount=3), call("add", amount=9))
    tree = grow(prompter, policy, *ONE, limit)
    [bundle] = from_trees([tree], config_with(), 1, Counter())
    assert tree.final.is_cut_off and tree.final.reward == 1 and bool(bundle.traces) == imitated
    assert grow(prompter, policy, *ONE, limit, "grading.cut_off=lowest").final.verdict == "cut_off"


def test_a_reward_reads_an_episodes_files_and_is_told_what_could_not_be_copied(prompter, odd):
    assert (
        grow(prompter, PERFECT, *ONE, f"grading.function={odd}:by_file", factory=f"{odd}:Connected").final.reward == 8
    )
    with pytest.raises(UserError, match="`base` cannot be pickled"):
        grow(prompter, PERFECT, *ONE, f"grading.function={odd}:by_connection", factory=f"{odd}:Connected")


def test_a_long_episode_does_not_read_its_history_at_every_turn(prompter, monkeypatch):
    steps, step = [], Turns.message
    monkeypatch.setattr(Turns, "message", lambda *given: steps.append(1) or step(*given))
    limits = ["environment.max_turns=60", "prompt.response_tokens=3000", "prompt.max_tokens=4000"]
    tree = grow(prompter, lambda _: {call("add", amount=1): 1}, *ONE, *limits)
    assert tree.tool_use["calls"] == 59 and len(steps) < 10 * 60


@pytest.mark.parametrize("name", ["PickyFile", "PickyBase"])
def test_a_shared_file_is_found_though_the_trials_calls_are_refused(prompter, odd, name):
    grades = evaluate(prompter, f"{odd}:{name}", in_turn(call("add", amount=5, code="open")), problems=12)
    assert [grade.verdict for grade in grades] == ["correct"] * 12


def test_a_generator_of_the_module_draws_another_task_for_each_problem(prompter, odd, said):
    assert len({grade.reward for grade in evaluate(prompter, f"{odd}:ModulesChance", PERFECT, problems=4)}) == 4
    assert "can be repeated" in said.text


def test_a_reward_finds_the_files_that_a_teardown_removes(prompter, odd):
    [grade] = evaluate(prompter, f"{odd}:Tidy", PERFECT, settings=[f"grading.function={odd}:by_file"])
    assert grade.parts["by_file"] == 7


@pytest.mark.timeout(60)
def test_an_episode_that_is_cut_off_before_any_call_gives_its_place_back(prompter, odd):
    settings = ["environment.episodes=1", "grading.cut_off=lowest"]
    grades = evaluate(prompter, f"{odd}:Shown", lambda _: {"x" * 900: 1}, mode="sample", settings=settings)
    assert [grade.verdict for grade in grades] == ["cut_off"] * 3


def test_a_float_is_no_integer(prompter):
    assert grow(prompter, in_turn(call("add", amount=5.0)), *ONE).tool_use["bad_arguments"] == 1


@pytest.mark.parametrize(
    ("error", "is_the_services"),
    [
        (OSError(113, "No route to host"), True),
        (urllib.error.URLError(TimeoutError()), True),
        (httpx.ReadTimeout("slow"), True),
        (RuntimeError("429: insufficient_quota"), True),
        (TimeoutError("the query is too slow"), False),
        (FileNotFoundError(2, "No such file"), False),
    ],
)
def test_which_errors_of_a_tool_are_not_the_models(error, is_the_services):
    assert is_failure_of_a_service(error) == is_the_services
