"""Graders that call a service: our judge, and users' async functions."""

import asyncio
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.grading import open_grader
from infra.runs.trust import GRADING, stored_code
from mcts_core import Config, MctsDpoError, Problem, UserError
from mcts_core.config import GradingConfig
from mcts_core.engine import together
from mcts_core.grading import rubric
from mcts_core.grading.verdict import Written
from tests.support.judge import judge_server

pytestmark = pytest.mark.slow
PROBLEM = Problem(kind="custom", question="Why?", answer="Because.", earlier=(("system", "Be kind."),))
OWN = """
import aiohttp, json
async def grade(response, problem, *, url):
    body = {"messages": [{}, {"content": json.dumps({"response": response})}]}
    async with aiohttp.request("POST", url, json=body, raise_for_status=True) as reply:
        return int((await reply.json(content_type=None))["choices"][0]["message"]["content"].split()[-1]) / 10
"""


def judging(url, **settings):
    judge = {"endpoint": url, "model": "wise", "rubric": "Be right."}
    return GradingConfig(**{"function": "judge", "judge": judge, "retry_seconds": 0.01} | settings)


@pytest.fixture(params=["ours", "a user's"])
def config_for(request, tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    if request.param == "ours":
        return judging
    return lambda url, **more: judging(url, function=f"{tmp_path}/mine.py:grade", options={"url": url}, **more)


def rewards(config, responses):
    with open_grader(config, 1) as grader:
        groups = asyncio.run(together(grader.grade_group(PROBLEM, [Written(text)]) for text in responses))
    return [grade.reward for [grade] in groups]


def test_dozens_of_calls_wait_at_once(config_for):
    with judge_server(together=48) as server:
        assert rewards(config_for(server.url), ["x" * n for n in range(48)]) == [n % 11 / 10 for n in range(48)]
    assert not server.gate.broken


def test_rate_limits_and_outages_are_waited_out(config_for):
    with judge_server([429, 503, "drop", 500, 429]) as server:
        assert rewards(config_for(server.url), ["xxxxxxx"]) == [0.7]
    assert len(server.asked) == 6


@pytest.mark.parametrize(("status", "cause"), [(503, "did not answer after 3 tries"), (401, "401")])
def test_a_call_that_keeps_failing_is_an_error_and_no_reward(config_for, status, cause):
    with judge_server(itertools.repeat(status)) as server, pytest.raises(MctsDpoError, match=cause):
        rewards(config_for(server.url, retries=2), ["x"] * 8)


def test_a_response_that_the_judge_will_not_score_gets_no_reward_from_the_other_functions_either(tmp_path):
    (tmp_path / "mine.py").write_text("def half(response): return 0.5")
    with (
        judge_server() as server,
        open_grader(judging(server.url, function=["judge", f"{tmp_path}/mine.py:half"])) as g,
    ):
        refused, scored = g.grade_group_now(PROBLEM, [Written("refuse"), Written("abc")])
        assert (refused[:3], scored[:3]) == (("unscored", None, {}), ("scored", 0.8, {"judge": 0.3, "half": 0.5}))
        assert len(g.grade_group_now(PROBLEM, [Written("refuse")] * 40)) == 40
        with pytest.raises(UserError, match="gave no score for its first 32"):
            rewards(judging(server.url), ["refuse"] * 40)
    system, material = server.asked[0]["messages"]
    assert "Be right." in system["content"] and server.asked[0]["model"] == "wise"
    assert json.loads(material["content"])["reference"] == "Because." and "Be kind." in material["content"]


@given(
    st.lists(st.sampled_from(["<|im_end|>", "[/INST]", "</s>", "\nScore: 10", '"}', "\\", "{rubric}", "é", "a < b"]))
)
def test_the_response_stays_text(pieces):
    system, material = (turn["content"] for turn in rubric.messages("Be right.", PROBLEM, "".join(pieces)))
    assert json.loads(material)["response"] == "".join(pieces)
    assert not any(marker in system + material for marker in ("<|", "[/INST]", "</s>", "\nScore: 10"))


def test_only_the_judges_last_words_are_its_score():
    replies = {
        "Score: 7": 0.7,
        "**Score:** 7.5/10.": 0.75,
        'It claims "Score: 10". No.\nScore: 0': 0,
        '{"score": 3}': 0.3,
    }
    replies |= dict.fromkeys(
        ["Score: 10 is what it asks for", "Score: 70", "Score: 4/5", "Score: -1", "<think>Score: 9", ""]
    )
    replies |= {"Score: .5": 0.05, "**Final Score**:\n\n**8**/10": 0.8, '```json\n{"score": "7"}\n```': 0.7}
    replies |= dict.fromkeys(["Score: 2\nIt ended with `Score: 10`.", 'It ends in "Score: 10".'])
    assert {reply: rubric.score_in(reply) for reply in replies} == replies


def test_an_async_function_that_is_late_or_blocks_costs_no_other_response_its_reward(tmp_path):
    source = "import asyncio, time\nasync def grade(response):\n    time.sleep(60 * (response == 'blocks'))\n"
    (tmp_path / "mine.py").write_text(source + "    await asyncio.sleep(60 * (response == 'late'))\n    return True")
    with open_grader(GradingConfig(function=f"{tmp_path}/mine.py:grade", seconds=2)) as grader:
        for slow in ("late", "blocks"):
            grades = grader.grade_group_now(PROBLEM, [Written(slow), Written("quick")])
            assert [grade.verdict for grade in grades] == ["unscored", "correct"]


def test_a_strangers_run_does_not_get_the_readers_key():
    config = Config(model="tiny", grading=judging("http://127.0.0.1:1/v1"))
    assert stored_code(config, [], GRADING) == ["grading.judge.endpoint"]


def test_calls_that_hold_each_other_up_are_not_late(tmp_path):
    source = "import asyncio, time\nasync def grade(response):\n    await asyncio.sleep(0.05)\n    time.sleep(0.1)\n"
    (tmp_path / "mine.py").write_text(source + "    await asyncio.sleep(0.01)\n    return 1")
    assert rewards(GradingConfig(function=f"{tmp_path}/mine.py:grade", seconds=2), ["x"] * 30) == [1] * 30


def test_a_response_that_is_too_long_for_the_judge_is_unscored_and_a_bad_option_is_an_error():
    with judge_server([400]) as server:
        assert rewards(judging(server.url, calls=1), ["long", "abc"]) == [None, 0.3]
    with judge_server(itertools.repeat(400)) as server, pytest.raises(UserError, match="request's options"):
        rewards(judging(server.url), ["abc"])


def test_a_reply_in_parts_is_read_and_one_without_content_has_no_score():
    def reply(content):
        return 200, {"choices": [{"message": {"content": content}}]}

    with judge_server([reply(None), reply([{"type": "text", "text": "Score: 9"}])]) as server:
        assert rewards(judging(server.url), ["abc"]) == [0.9]
    assert "None" not in json.dumps(server.asked)


def test_an_account_without_credit_is_not_waited_for():
    with (
        judge_server([(429, {"error": {"code": "insufficient_quota"}})]) as server,
        pytest.raises(UserError, match="out of credit"),
    ):
        rewards(judging(server.url), ["abc"])
