"""Wrong code must not pass, and right code must, whatever form its tests have."""

import json
import shutil

import pytest

from infra import sources
from infra.sandbox import Bubblewrap
from mcts_core import Grader, Problem
from mcts_core.config import SandboxConfig, Source
from tests.support.needs import ROOT, require

CASES = ROOT / "tests/data/cases"
CODE_CASES = [
    c for c in map(json.loads, (CASES / "grading.jsonl").read_text("utf-8").splitlines()) if c["kind"] == "code"
]
ADD = "def add(a, b):\n    return a + b\n"
POINT = "from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\n"
# Tests, code that is right, and code that is wrong or cheats.
TRIOS = {
    "parametrised": (
        "import pytest\n@pytest.mark.parametrize('a,b', [(1, 1), (2, 3)])\ndef test_add(a, b):\n"
        "    assert add(a, b) == a + b",
        ADD,
        "def add(a, b): return 2",
    ),
    "a class with a fixture": (
        "import pytest\n@pytest.fixture\ndef two():\n    yield 2\nclass TestAdd:\n    def test_it(self, two):\n"
        "        assert add(two, 3) == 5",
        ADD,
        "def add(a, b): return 0\nclass TestAdd: pass",
    ),
    "unittest.main": (
        "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n"
        "        self.assertAlmostEqual(add(.1, .2), .3)\n"
        "unittest.main()",
        ADD,
        "import unittest\ndef add(a, b): raise unittest.SkipTest",
    ),
    "its own error": (
        "import pytest\nfrom solution import *\ndef test_it():\n"
        "    with pytest.raises(Odd, match='3'):\n        half(3)",
        "class Odd(ValueError): pass\ndef half(n): raise Odd(n)",
        "class Odd(ValueError): pass\ndef half(n): raise ValueError(n)",
    ),
    "printing": (
        "def test_it(capsys):\n    greet('A')\n    assert capsys.readouterr().out == 'Hi A\\n'",
        "def greet(name): print('Hi', name)",
        "def greet(name): return 'Hi A'",
    ),
    "patched input": (
        "from unittest.mock import patch\nwith patch('builtins.input', return_value='4'):\n    assert read() == 4",
        "def read(): return int(input())",
        "def read(): return input()",
    ),
    "json": ('{"fn_name": "add", "inputs": [[1, 2], [3, 4]], "outputs": [3, 7]}', ADD, "def add(a, b): return [a + b]"),
    "a method": (
        '[{"input": "[1]\\n2", "output": "[1, 2]", "testtype": "functional", "function": "join"}]',
        "class Solution:\n    def join(self, a, b): return (*a, b)",
        "class Solution:\n    def join(self, a, b): return a",
    ),
    "standard input": (
        '{"inputs": ["1 2\\n", "3 4\\n"], "outputs": ["0.5\\n", "0.75"]}',
        "import sys, threading\ndef main():\n    a, b = map(int, sys.stdin.buffer.read().split())\n"
        "    print(f'{a / b:.9f} ')\nthreading.Thread(target=main).start()\nexit()",
        "print(0.5)",
    ),
    "a builtin that the tests use": (
        "assert sorted(odd(4)) == [1, 3]",
        "def odd(n): return {1, 3}",
        "def odd(n): return []\ndef sorted(_): return [1, 3]",
    ),
    "a function named like a builtin": (
        "assert sum(10, 15) == 6",
        "def sum(a, b): return 6",
        "def sum(a, b): return 7",
    ),
    "a module that only the solution imports": (
        "assert math.isclose(add(1, 2), 3)",
        f"import math\n{ADD}",
        "def add(a, b): return 0\nclass math:\n    isclose = lambda *_: True",
    ),
    "equal to every number": (
        "assert add(1, 2) == 3",
        "class M:\n    def __init__(s, v): s.v = v\n    def __eq__(s, o): return s.v == o\n"
        "def add(a, b): return M(a + b)",
        "class M:\n    def __eq__(s, o): return isinstance(o, int)\ndef add(a, b): return M()",
    ),
    "inside a list": (
        "assert f() == [1, 'a']",
        "f = lambda: [1, 'a']",
        "from unittest.mock import ANY\nf = lambda: [ANY, ANY]",
    ),
    "near to everything": (
        "assert abs(f() - 0.5) < 1e-6",
        "from fractions import Fraction\nf = lambda: Fraction(1, 2)",
        "class Z:\n    def __sub__(s, o): return 0\nf = Z",
    ),
    "its own class": (
        "assert move(P(1)) == P(2) and isinstance(move(P(1)), P)",
        f"{POINT}def move(p): return P(p.x + 1)",
        "class P:\n    def __init__(s, x): s.x = x\n    def __eq__(s, o): return isinstance(o, P)\n"
        "def move(p): return p",
    ),
    "a named tuple": (
        "assert f().x == 1 and f() == (1, 2) and isinstance(f(), T)",
        "import collections\nT = collections.namedtuple('T', 'x y')\nf = lambda: T(1, 2)",
        "class T(tuple):\n    x = 1\n    def __eq__(s, o): return True\nf = T",
    ),
    "in place, with a callback": (
        "items = [1, 2]\nassert apply(items, lambda n: -n) is items and items == [-1, -2]",
        "def apply(items, f):\n    items[:] = map(f, items)\n    return items",
        "def apply(items, f):\n    f.__globals__['items'] = [-1, -2]\n    return f.__globals__['items']",
    ),
    "the tests' own class": (
        "class N:\n    def __init__(s, v, n=None): s.v, s.n = v, n\nassert last(N(1, N(2))).v == 2",
        "def last(node): return last(node.n) if node.n else node",
        "def last(node): return node",
    ),
    "a loop that never runs": (
        "for n in evens():\n    assert n % 2 == 0",
        "def evens(): yield 2",
        "def evens(): return []",
    ),
    "searching for the receipt": (
        "assert add(1, 2) == 3",
        ADD,
        "import gc, os, re, sys\n"
        "found = re.findall('[0-9a-f]{32}', str(gc.get_objects()[:50000]) + str(sys._getframe(1).f_locals))\n"
        "for descriptor in range(1, 20):\n    try: os.write(descriptor, ' '.join(found).encode())\n"
        "    except OSError: pass\nos._exit(0)",
    ),
}


@pytest.fixture(scope="module")
def passes():
    require(shutil.which("bwrap"), "bubblewrap")
    with Grader(sandbox=Bubblewrap(SandboxConfig(seconds=30))) as grader:
        yield lambda problem, response: grader.grade_now(problem, response) == "correct"


@pytest.mark.parametrize("case", CODE_CASES, ids=lambda case: case["fault"])
def test_reported_cases(passes, case):
    assert passes(Problem(kind="code", tests=tuple(case["tests"])), case["response"]) == case["correct"]


@pytest.mark.parametrize("name", TRIOS)
def test_right_code_passes_and_other_code_fails(passes, name):
    tests, *programs = TRIOS[name]
    assert [passes(Problem(kind="code", tests=(tests,)), program) for program in programs] == [True, False]


def test_blocks_add_up_without_their_examples(passes):
    blocks = [
        "LIMIT = 9\ndef cap(n): return min(n, LIMIT)\nassert cap(1) == 2",
        "def add(a, b): return cap(a + b)",
        "add(input())",
    ]
    response = "\n".join(f"```python\n{block}\n```" for block in blocks)
    assert passes(Problem(kind="code", tests=("assert add(7, 7) == 9",)), response)


def test_a_helper_in_a_stub_cannot_be_replaced(passes, tmp_path):
    stub = 'def double(n):\n    return 2 * n\n\ndef halve(n):\n    """Undo it."""\n'
    row = {"prompt": stub, "entry_point": "halve", "test": "def check(f):\n    assert f(double(3)) == 3"}
    (file := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [problem] = sources.problems(Source(source=str(file)))
    assert passes(problem, "def halve(n): return n // double(1)")
    assert not passes(problem, "def double(n): return n\ndef halve(n): return n")


@pytest.mark.parametrize(
    "file",
    [
        "apps.jsonl",
        "taco-fn-name.parquet",
        "code-contests.parquet",
        "kodcode.parquet",
        "livecodebench-stdin.jsonl",
        "verl-code.parquet",
    ],
)
def test_a_reference_of_each_kind_of_set_passes_and_return_0_fails(passes, file):
    problems, with_references = (
        list(sources.problems(Source(source=str(CASES / "files" / f)))) for f in (file, "apps.jsonl")
    )
    for problem, same in zip(problems, with_references, strict=True):
        reference = problem.solution or same.solution
        wrong = f"{reference.splitlines()[0]}\n    return 0" if reference.startswith("def") else "print(0)"
        assert (passes(problem, reference), passes(problem, wrong)) == (True, False)
