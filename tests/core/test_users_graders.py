"""Graders as people write them: for us, for TRL and for verl."""

import json
import re
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import psutil
import pytest

from infra.data import sources
from mcts_core import Grader, Problem, UserError
from mcts_core.config import GradingConfig, Source
from mcts_core.grading.verdict import Grade, Written
from tests.support.runs import lines

PROBLEM = Problem(question="1+1?", answer="2", columns={"Hint": "two", "extra_info": {"n": 3}})


@pytest.fixture
def grader(tmp_path):
    made = []

    def make(source, **settings):
        (tmp_path / "mine.py").write_text(source)
        made.append(Grader(GradingConfig(function=f"{tmp_path}/mine.py:grade", **settings), 1))
        return made[-1]

    yield make
    for each in made:
        each.close()


def test_what_may_be_returned(grader):
    source = "import numpy\nasync def grade(response, problem):\n    return eval(response)"
    graded = grader(source, threshold=0.5, cut_off="lowest", lowest_reward=-1)
    expected = {
        "True": ("correct", None),
        "numpy.False_": ("wrong", None),
        "0.01": ("wrong", 0.01),
        "numpy.float32(0.5)": ("correct", 0.5),
        "{'score': 0}": ("wrong", 0),
        "{'score': True, 'why': 'x'}": ("correct", None),
        "<think>1": ("no_answer", -1),
        "<think>0</think>1": ("correct", 1),
    }
    assert {text: graded.grade_group_now(PROBLEM, [Written(text)])[0][:2] for text in expected} == expected
    for text in ("'wrong'", "None", "[1]", "{'ok': 1}", "float('nan')", "1e160"):
        with pytest.raises(UserError, match="must return a bool, a finite number"):
            graded.grade_now(PROBLEM, text)


@pytest.mark.parametrize(
    "source",
    [
        "def grade(r, problem, Hint, *, n: int = 0): return r == '2' and Hint == problem.columns['Hint'] and n == 3",
        "def grade(answer, completion, n): return completion == answer",
        "from mcts_core import Problem\ndef grade(text: str, p: Problem, /, n): return text == p.answer",
        "def grade(n: int): return lambda completions, answer, **_: [c == a for c, a in zip(completions, answer)]",
        "class grade:\n def __init__(self, n): pass\n def __call__(self, response): return response == '2'",
        "def grade(completions, Hint, answer, n=0, **_): return [float(c.strip() == answer[0]) for c in completions]",
        "async def grade(**given): return [text == '2' for text in given['completions']]",
        "def grade(data_source, solution_str, ground_truth, extra_info=None, n=0):\n"
        "    return {'score': (solution_str == ground_truth) * extra_info['n'] / 3}",
        "def grade(predict_str, ground_truth, n=0): return float(predict_str == ground_truth)",
    ],
    ids=["ours", "by name", "annotated", "factory", "class", "trl", "trl unnamed", "verl", "verl by position"],
)
def test_each_way_of_being_called(grader, source):
    graded = grader(source, options={"n": "3"}, threshold=1)
    assert [graded.grade_now(PROBLEM, text) for text in ("2", "3")] == ["correct", "wrong"]


def test_an_error_or_a_death_shows_its_cause(grader):
    graded = grader(
        "import os, sys\ndef grade(response, problem):\n    print('about to', response, file=sys.stderr)\n"
        "    return os._exit(3) if response == 'exit' else os.abort() if response == 'abort' else 1 / int(response)"
    )
    expected = {"0": "mine.py.*line 4.*ZeroDivisionError", "exit": "exited with 3.*about to exit", "abort": "SIGABRT"}
    for response, cause in expected.items():
        with pytest.raises(UserError, match=f"(?s){cause}"):
            graded.grade_now(PROBLEM, response)
    assert graded.grade_now(PROBLEM, "1") == "scored"


def test_a_timeout_leaves_no_child(grader, tmp_path):
    source = (
        "import subprocess, time\ndef grade(response, problem):\n"
        "    pids = [subprocess.Popen(['sleep', '60'], start_new_session=apart).pid for apart in (False, True)]\n"
        "    print(pids, file=open(response, 'w'), flush=True)\n    time.sleep(60)"
    )
    assert grader(source, seconds=2).grade_now(PROBLEM, str(tmp_path / "pids")) == "unscored"
    time.sleep(0.2)
    left = [psutil.Process(pid) for pid in json.loads((tmp_path / "pids").read_text()) if psutil.pid_exists(pid)]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_rows_need_no_answer_and_keep_their_columns(tmp_path, cli):
    row = {"prompt": [{"role": "user", "content": "Use 2 and 3"}], "Target Sum": 5, "nums": [2, 3.5]}
    (file := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [problem] = sources.problems(Source(source=str(file)), reader="grader")
    assert (problem.kind, problem.question, problem.columns) == ("custom", "Use 2 and 3", row)
    file.write_text(json.dumps(row | {"response": "5"}))
    (tmp_path / "mine.py").write_text("def reward(completions, nums, **_): return [sum(n) / 11 for n in nums]")
    [graded] = lines(cli("grade", file, f"grading.function={tmp_path}/mine.py:reward").out)
    assert graded == row | {"response": "5", "verdict": "scored", "reward": 0.5}


SEVERAL = """
def length(completions, log_metric, **_):
    log_metric("group", len(completions))
    return [None if text == "?" else len(text) for text in completions]
def is_two(completions, *, wanted, **_):
    return [None if text in ("?", "!!") else text == wanted for text in completions]
"""


def test_several_functions_are_weighted_and_one_that_does_not_apply_is_left_out(tmp_path):
    (tmp_path / "mine.py").write_text(SEVERAL)
    functions = [f"{tmp_path}/mine.py:{name}" for name in ("length", "is_two")]
    with Grader(GradingConfig(function=functions, weights=[0.5, 2], options={"wanted": "2"}), 1) as grader:
        group = [Written("2", copies=2), Written("333"), Written("!!"), Written("?"), Written("4", cut_off=True)]
        assert grader.grade_group_now(PROBLEM, group) == [
            Grade("scored", 2.5, {"length": 1, "is_two": 1, "group": 6}),
            Grade("scored", 1.5, {"length": 3, "is_two": 0, "group": 6}),
            Grade("scored", 1, {"length": 2, "group": 6}),
            Grade("unscored", cause="no reward applies"),
            Grade("scored", 0.5, {"length": 1, "is_two": 0, "group": 6}),
        ]
    with pytest.raises(ValueError, match="1 weights for 2 functions"):
        GradingConfig(function=functions, weights=[1])


def test_one_slow_completion_costs_the_rest_of_its_group_nothing(grader):
    source = "import time\ndef grade(completions, **_):\n    time.sleep(60 * ('slow' in completions))\n"
    source += "    return [len(text) / max(map(len, completions)) for text in completions]"
    grades = grader(source, seconds=1).grade_group_now(PROBLEM, [Written("a"), Written("slow"), Written("bb")])
    assert [grade[:2] for grade in grades] == [("scored", 0.5), ("unscored", None), ("scored", 1)]


def test_closing_does_not_wait_for_a_function_that_hangs(grader, tmp_path):
    graded = grader("import os, time\ndef grade(response):\n    os.mkdir(response)\n    time.sleep(9999)", seconds=9999)
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(graded.grade_now, PROBLEM, str(tmp_path / "begun"))
        while not (tmp_path / "begun").exists():
            time.sleep(0.05)
        graded.close()
        assert isinstance(asked.exception(), CancelledError)


def test_a_decorated_and_annotated_function_is_called_by_keyword(grader):
    source = """
import functools, typing
class Message(typing.TypedDict):
    content: str
def inner(completions: list[list[Message]], prompts, **_): return [float(text == "2") for text in completions]
@functools.wraps(inner)
def grade(prompts, completions, **more): return inner(completions, prompts, **more)
"""
    assert grader(source, threshold=1).grade_now(PROBLEM, "2") == "correct"


def test_grade_takes_chat_rows_and_groups_those_of_one_prompt(tmp_path, cli):
    (tmp_path / "mine.py").write_text(
        "def size(completions, **_): return [len(completions) + len(c[0]['content']) / 10 for c in completions]"
    )
    rows = [
        {"prompt": [{"role": "user", "content": asked}], "completion": [{"role": "assistant", "content": said}]}
        for asked, said in (("A?", "x"), ("A?", "xx"), ("B?", "x"))
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [row["reward"] for row in lines(cli("grade", file, f"grading.function={tmp_path}/mine.py:size").out)] == [
        2.1,
        2.2,
        1.1,
    ]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def grade(completion, gold): ...", "parameter `gold`, which is no column"),
        ("def grade(r, p): ...", "parameter `p`.*It can have.*problem"),
        ("def grade(completions, Target, **_): ...", "parameter `Target`"),
        ("def grade(environments, **_): ...", "parameter `environments`"),
        ("def grade(Hint, answer): ...", "no parameter for the response"),
        ("def grade(*args, **kwargs): ...", "names no parameter"),
        ("def grade(longest: int): ...", "grading.options.longest"),
    ],
)
def test_a_parameter_that_cannot_be_filled_is_found_before_anything_starts(tmp_path, cli, source, cause):
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "1+1?", "answer": "2", "Hint": "two"}))
    settings = [f"data.train={tmp_path}/rows.jsonl", f"grading.function={tmp_path}/mine.py:grade"]
    assert re.search(cause, cli("run", "smoke", "--out", tmp_path / "run", *settings, code=2).err)
    assert not (tmp_path / "run").exists()


def test_a_function_that_fails_is_called_once_and_its_traceback_is_shown(grader, tmp_path):
    source = f"""
import re
def grade(completions, **_):
    print(type(completions[0]).__name__, file=open({str(tmp_path / "calls")!r}, "a"), flush=True)
    return [isinstance(c, str) and re.search("<answer>(.*)</answer>", c).group(1) == "4" for c in completions]
"""
    with pytest.raises(UserError, match=r"(?s)line 5.*AttributeError.*grading.completions=messages"):
        grader(source).grade_group_now(PROBLEM, [Written("<answer>4</answer>"), Written("<answer>4")])
    assert (tmp_path / "calls").read_text().split() == ["str"]


def test_trls_own_rewards_load_by_their_public_names():
    functions = ["trl.rewards:accuracy_reward", "trl.rewards:get_soft_overlong_punishment"]
    options = {"max_completion_len": 10, "soft_punish_cache": 4}
    with Grader(GradingConfig(function=functions, options=options, completions="messages")) as grader:
        group = [Written("\\boxed{2}", tokens=[0] * 8), Written("\\boxed{3} and", cut_off=True, tokens=[0] * 10)]
        assert [grade.reward for grade in grader.grade_group_now(PROBLEM, group)] == [0.5, -1]


def test_nan_from_one_function_does_not_drop_its_penalty(tmp_path):
    source = "def one(completions, **_): return [1, 1]\ndef penalty(completions, **_): return [float('nan'), -1]"
    (tmp_path / "mine.py").write_text(source)
    with Grader(GradingConfig(function=[f"{tmp_path}/mine.py:{name}" for name in ("one", "penalty")])) as grader:
        grades = grader.grade_group_now(PROBLEM, [Written("a"), Written("b")])
    assert [grade[:2] for grade in grades] == [("unscored", None), ("scored", 0)]


def test_a_function_that_keeps_state_sees_every_response(tmp_path):
    source = (
        "import time\nseen = []\ndef grade(response):\n    time.sleep(0.1)\n    seen.append(1)\n    return len(seen)"
    )
    (tmp_path / "mine.py").write_text(source)
    with Grader(GradingConfig(function=f"{tmp_path}/mine.py:grade"), workers=4) as grader:
        assert {grade.reward for grade in grader.grade_group_now(PROBLEM, [Written("a")] * 40)} == {*range(1, 41)}


def test_a_plain_function_whose_service_is_down_is_waited_for(grader):
    source = (
        "tries = []\ndef grade(response):\n    tries.append(1)\n    if len(tries) < 3: raise ConnectionRefusedError\n"
    )
    assert grader(source + "    return True", retry_seconds=0).grade_now(PROBLEM, "2") == "correct"
