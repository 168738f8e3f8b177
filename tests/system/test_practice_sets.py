import asyncio
import json
import shutil
import signal
import subprocess
from collections import Counter
from dataclasses import replace

import pytest

from infra.data.chat_endpoint import ChatEndpoint, RateLimiter
from infra.runs.record import RunRecord
from mcts_core.config.practice import PracticeConfig
from mcts_core.errors import FinalError
from mcts_core.problems import practice
from mcts_core.problems.types import Problem
from tasks.practice import StoredReply, verify
from tests.support.needs import require
from tests.support.runs import BIN, do, opened
from tests.support.services import wait_for
from tests.support.writer import adder, writer_server

ADD_1 = Problem("", "code", "Add 1.", solution=adder(1)["code"], tests=("assert add_1(0) == 1",))


@pytest.mark.parametrize(
    ("test", "valid"),
    [
        ("assert add_1(2) == 3", True),
        ("assert abs(add_1(x=-0.5) - 0.5) < 1e-9", True),
        ("assert add_1( 0 )==1", False),
        ("assert add_1(1) == add_1(1)", False),
        ("assert add_1(len([1])) == 2", False),
        ("assert add_1(1) == 2; import os", False),
        ("assert add_1(1) == 5 or True", False),
        ("assert (add_1(1) == 5, 'always true')", False),
        ("assert add_1(1) == open('f')", False),
        ("assert True", False),
        ("assert add_1(10) != 'zzz'", False),
        ("assert add_1(10) > 0", False),
        ("assert not add_1(10) == 0", False),
        ("assert add_1(", False),
    ],
)
def test_which_tests_are_accepted(test, valid):
    assert practice.valid_tests([test, test], ADD_1) == [test] * valid


def test_a_reply_may_come_in_a_code_fence():
    reply = 'Here:\n```json\n{"problems": [{"id": "a", "tests": ["t"]}]}\n```\n'
    assert practice.read_reply(reply, ["a"]) == {"a": ["t"]}


@pytest.mark.slow
def test_tests_that_catch_no_mutant_are_not_verified():
    require(shutil.which("bwrap"), "bubblewrap")
    problem = replace(ADD_1, solution="def add_1(x):\n    return x + 1 if x < 99 else x * 2 - 7")
    weak = StoredReply([problem.key], "", {}, {problem.key: [f"assert len([add_1({x})]) == 1" for x in range(1, 6)]})
    config = PracticeConfig(pool="x", base="x", endpoint="x", model="m", count=1)
    with pytest.raises(FinalError, match="catch no mutant"):
        verify(config, [problem], {problem.key: weak}, {})


def test_selection_ignores_names_comments_and_the_pools_order():
    def problem(question, solution, group=""):
        return Problem(question, "code", question, solution=solution, group=group)

    pool = [problem(f"q{n}", adder(n)["code"]) for n in range(2, 30)]
    pool += [
        problem("renamed", 'def inc(value: int):\n    """Doc."""\n    return (value+1)  # one more'),
        problem("add 1.", "def f(): return 0"),
        problem("related", "def f(): return 1", "g"),
        problem("twin", adder(5, "plus")["code"]),
        problem("two", "def f(): pass\ndef g(): pass"),
        problem("long", "def f(): return " + "1" * 99),
    ]
    taken, tally = practice.identities(replace(ADD_1, group="g")), Counter()

    def pick(order, count, tally):
        return practice.select_candidates(order, taken, count, 0, lambda code: len(code) < 99, tally)

    everything = pick(pool, 99, tally)
    assert tally == {"in the existing set": 3, "duplicate": 1, "not a single function": 1, "reference too long": 1}
    assert pick(pool, 5, Counter()) == pick(pool[::-1], 5, Counter()) == everything[:5]


@pytest.mark.parametrize(("requests", "tokens"), [(2, 999), (999, 25)])
def test_the_rate_limiter_holds_back_what_would_break_either_limit(requests, tokens):
    async def times():
        limiter = RateLimiter(requests, tokens, period=0.1)
        return [(await limiter.admit(10))[0] for _ in range(6)]

    sent = asyncio.run(times())
    assert all(later - earlier >= 0.1 for earlier, later in zip(sent, sent[2:], strict=False))


@pytest.fixture
def server():
    with writer_server([429, "malformed", None, 500, "partial", "unknown", "hang"]) as server:
        yield server


@pytest.mark.slow
def test_the_builder_end_to_end(tmp_path, flow, server):
    for name, numbers in (("old", range(100, 140)), ("pool", [*range(1, 13), 100, 101])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps(adder(n)) for n in numbers))
    with opened(tmp_path / "base", f"data.train={tmp_path}/old.jsonl", "warm_start.problems=0") as base:
        do(base, 0, "prepare")
    out = tmp_path / "new"
    words = ["data", "build", tmp_path / "pool.jsonl", "--base", base.record.address, "--out", out, "--model", "writer"]
    words += [
        "--endpoint",
        server.url,
        "concurrency=1",
        "problems_per_request=2",
        "retry_seconds=0",
    ]

    with subprocess.Popen([BIN / "mcts-dpo", *words, "--count", "12"]) as first:
        wait_for(server.hanging.is_set)
        first.send_signal(signal.SIGKILL)
    assert "only 11 of the 12" in flow(*words, "--count", "12", code=1).err and not RunRecord(str(out)).manifests
    report = json.loads(flow(*words, "--count", "11").out)

    assert len({body for body, _, _ in server.answered}) == len(server.answered)
    assert sorted(Counter(key for _, fault, keys in server.answered if not fault for key in keys).values()) == [1] * 12
    assert report["replies"] == {"accepted": 6, "malformed": 1, "missing id": 1, "unknown or repeated id": 1}
    assert (report["excluded"], report["rejected"]) == (
        {"in the existing set": 2},
        {"reference fails the new tests": 1},
    )
    assert report["mutants"] == report["mutants_caught"] == 22
    built = RunRecord(str(out))
    for name in ("data/validation.jsonl", "data/test.jsonl"):
        assert built.require(0, "prepare").files[name] == base.record.require(0, "prepare").files[name]
    added = [problem for problem in built.problems("train") if problem.origin == "practice"]
    assert len(added) == 11 and all(
        len(p.tests) == 6 and p.provenance["response_id"].startswith("reply-") for p in added
    )
    assert "never overwritten" in flow(*words, "--count", "10", code=2).err

    with opened(tmp_path / "next", f"data.frozen={out}", "search.balance_origins=true", "search.problems=10") as run:
        do(run, 0, "prepare")
        assert Counter(problem.origin for problem in run.plan(1).problems()) == {"old": 5, "practice": 5}


@pytest.mark.slow
def test_sglang_takes_the_builders_request(sglang_url):
    """The tiny model knows no Python, so only the reply's form is checked."""
    config = PracticeConfig(
        pool="x", base="x", endpoint=f"{sglang_url}/v1", model="default", count=1, reply_tokens=64, retries=0
    )
    reply = asyncio.run(ChatEndpoint(config).ask(*practice.request_for([ADD_1], 6), seed=0))
    assert reply.id and reply.usage["total_tokens"] > 0 and "".join(reply.content.split()).startswith('{"problems":[')
