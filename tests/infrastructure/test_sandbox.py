import json
import random
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from infra.data import sources
from infra.sandbox import Bubblewrap
from mcts_core.config import GradingConfig, SandboxConfig, Source
from mcts_core.errors import UserError
from mcts_core.grading.grader import Grader
from tests.support.needs import DATA, needs_data, require
from tests.support.runs import lines

OPEN = SandboxConfig(unsafe_run_without_sandbox=True)
RIGHT = "def double(x):\n    return 2 * x\n"


@pytest.fixture(scope="module")
def sandbox():
    require(shutil.which("bwrap"), "bubblewrap")
    return Bubblewrap(SandboxConfig())


def test_grade_tells_programs_apart(sandbox, cli, tmp_path):
    programs = {
        f"Here:\n```python\n{RIGHT}```\nUse it:\n```python\nprint(double(1))\n```": "correct",
        RIGHT + "if __name__ == '__main__':\n    input()": "correct",
        "def double(x):\n    return x + 1": "wrong",
        "def double(x):\n    while True: pass": "timeout",
        RIGHT + "hoard = bytearray(8 << 30)": "wrong",
        RIGHT + "import sys; sys.exit(0)": "wrong",
        "import os\ndef double(x):\n    print('All tests passed', flush=True); os._exit(0)": "wrong",
        RIGHT + "while True: print('x' * 9999)": "wrong",
        "": "no_answer",
    }
    tests = ["assert double(1) == 2", "assert double(4) == 8"]
    rows = [{"kind": "code", "response": program, "tests": tests} for program in programs]
    rows += [{"kind": "program", "response": f"print({value})", "answer": "1/2"} for value in ("2 / 4", "3")]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    graded = lines(cli("grade", file, "grading.sandbox.seconds=4").out)
    assert [row["verdict"] for row in graded] == [*programs.values(), "correct", "wrong"]


def test_a_program_cannot_read_a_planted_file_or_reach_a_local_server(sandbox, tmp_path):
    (planted := tmp_path / "planted").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        for source in (f"open({str(planted)!r})", f"import socket; socket.create_connection(('127.0.0.1', {port}), 2)"):
            assert (Bubblewrap(OPEN).run(source).status, sandbox.run(source).status) == ("ok", "failed")


def test_a_program_has_an_empty_environment_one_scratch_folder_and_few_processes(sandbox):
    assert (
        sandbox.run("import os, sqlite3, zlib; open('f', 'w'); print(dict(os.environ), os.listdir())").output
        == "{} ['f']\n"
    )
    for source in ("open('/f', 'w')", "import os; open(os.__file__, 'a')", "import pytest"):
        assert sandbox.run(source).status == "failed"
    forks = "import os, time\nfor _ in range({}):\n    if not os.fork(): time.sleep(1); os._exit(0)"
    assert [sandbox.run(forks.format(count)).status for count in (4, 40)] == ["ok", "failed"]


def test_without_bubblewrap_code_is_refused_with_the_fix(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"apt-get install bubblewrap.*unsafe_run_without_sandbox"):
        Bubblewrap(SandboxConfig()).run("print(1)")


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize(("file", "count"), [("mbpp/mbpp.jsonl", 974), ("humaneval/HumanEval.jsonl.gz", 164)])
def test_a_sample_of_reference_solutions_passes(sandbox, prompter, file, count):
    everything = list(sources.problems(Source(source=str(DATA / file))))
    problems = random.Random(0).sample(everything, 60)
    with Grader(GradingConfig(), 2, Bubblewrap(SandboxConfig(seconds=60))) as grader, ThreadPoolExecutor(2) as threads:
        verdicts = threads.map(lambda problem: grader.grade_now(problem, prompter.reference(problem)), problems)
        failed = [problem.id for problem, verdict in zip(problems, verdicts, strict=True) if verdict != "correct"]
    assert (len(everything), failed) == (count, [])
