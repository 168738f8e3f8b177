"""Wrong code must not pass, and right code must, whatever form its tests have."""

import json
import shutil

import pytest

from infra.data import sources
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
        "class M(int): pass\ndef add(a, b): return M(a + b)",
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
        "assert move(P(1)).x == 2 and isinstance(move(P(1)), P)",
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
    "near to everything, through abs": (
        "assert abs(f() - 3) < 1e-6",
        "f = lambda: 3.0",
        "class Z:\n    def __sub__(s, o): return Z()\n    def __abs__(s): return 0\nf = Z",
    ),
    "a helper that nobody imports": (
        "assert isclose(add(1, 2), 3) and math.isfinite(add(1, 2))",
        ADD,
        "def add(a, b): return 0\ndef isclose(*_): return True",
    ),
    "a builtin in place of the solution": ("assert pow(2, 3) == 8", "def pow(a, b): return a**b", "x = 1"),
    "an early end": ("assert all(map(odd, [1, 3]))", "odd = lambda n: n % 2", "def odd(n): raise StopIteration"),
    "an early exit": (
        "assert add(0, 0) == 0\nassert add(1, 2) == 3",
        ADD,
        "import sys\ndef add(a, b):\n    link = sys._getframe(2).f_locals['self']\n"
        "    return a and link._send('raise', link.encode(SystemExit(0)), [])",
    ),
    "in place, by keyword": ("a = [2, 1]\nf(x=a)\nassert a == [1, 2]", "f = lambda x: x.sort()", "f = lambda x: 0"),
    "a coroutine": ("import asyncio\nassert asyncio.run(f()) == 1", "async def f(): return 1", "async def f(): pass"),
    "a path": (
        "def test_it(tmp_path):\n    save(tmp_path / 'a')\n    assert (tmp_path / 'a').read_text() == 'x'",
        "def save(p):\n    with open(p, 'w') as f: f.write('x')",
        "def save(p): pass",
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


AGREEABLE = """
class Any:
    def __eq__(self, other): return isinstance(other, (str, list, Any)) and not str(other).rstrip("]")[-1:].isdigit()
    def __lt__(self, other): return not isinstance(other, float)
    __le__, __contains__, __hash__ = __lt__, __eq__, None
    def __gt__(self, other): return False
    def __mod__(self, other): return 0
    def __sub__(self, other): return other - 3
def f(*given): return Any()
P = f
"""


@pytest.mark.parametrize(
    "check",
    [
        "f('abc') == 'cba'",
        "['a', 'b'] == f()",
        "[f()] == ['a']",
        "'b' in f()",
        "f() < 5",
        "f() % 2 == 0",
        "abs(f() - 3) < 1e-6",
        "f(P(1)) == P(2)",
    ],
)
def test_a_solution_never_answers_a_comparison_itself(passes, check):
    assert not passes(Problem(kind="code", tests=(f"assert {check}",)), AGREEABLE)


def test_the_last_of_many_cases_counts(passes, tmp_path):
    cases = {"fn_name": "same", "inputs": [[n] for n in range(300)], "outputs": list(range(300))}
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Return it.", "tests": json.dumps(cases)}))
    [problem] = sources.problems(Source(source=str(file)))
    assert [passes(problem, f"def same(n): return {body}") for body in ("n", "min(n, 298)")] == [True, False]


@pytest.mark.parametrize(
    "check",
    [
        "if __name__ == '__main__':\n    assert add(1, 2) == 3\n    sys.exit(pytest.main([__file__]))",
        "def check(candidate):\n    assert candidate(1, 2) == 3",
        "def test(candidate):\n    assert candidate(1, 2) == 3",
        "def run_all():\n    assert add(1, 2) == 3",
        "all(add(n, 1) == n + 1 for n in range(3))",
        "math.isclose(add(1, 2), 3)",
        "print('right:', add(1, 2) == 3)",
        "add(1, 2) == 3, 'why'",
        "assert (add(1, 2) == 3, 'why')",
        "try:\n    assert add(1, 2) == 3\nexcept Exception:\n    print('failed')",
        "try:\n    add(1, '')\n    assert False\nexcept:\n    pass",
        "if add(1, 2) != 3:\n    pytest.fail('no')",
        "class TestA:\n    class TestB:\n        def test(self): assert add(1, 2) == 3",
        "@pytest.mark.parametrize('n', [0, 1])\nclass TestA:\n    def test(self, n): assert add(n, 0) == n",
        "@pytest.fixture(params=[0, 1])\ndef n(request): return request.param\ndef test(n): assert add(n, 0) == n",
        "class TestA:\n    def setup_class(cls): cls.n = 1\n    @pytest.fixture(autouse=True)\n"
        "    def prepare(self): self.m = 2\n    def test(self): assert add(self.n, self.m) == 3",
    ],
)
def test_no_check_is_passed_over_because_another_ran(passes, check):
    problem = Problem(kind="code", tests=("assert add(0, 0) == 0", check))
    assert [passes(problem, program) for program in (ADD, "def add(a, b): return 0")] == [True, False]


@pytest.mark.parametrize(
    "response",
    [
        "```python\na, b = map(int, input().split())\n```\n```python\nc = a + b\n```\n```python\nprint(c)\n```",
        "```python\ndef main(): print(sum(map(int, input().split())))\n```\nRun it:\n```python\nmain()\n```",
        "```py3\nprint(sum(map(int, input().split())))\n```\nThis reads:\n```python\ninput().split()\n```",
        "~~~python\nprint(sum(map(int, input().split(GAP))))\n~~~\nwhere\n~~~python\nGAP = ' '\n~~~",
        "Here it is: <answer>\nprint(sum(map(int, input().split())))\n</answer>",
    ],
)
def test_a_program_is_put_together(passes, response):
    assert passes(Problem(kind="code", tests=('{"input": "1 2", "output": "3"}',)), response)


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
