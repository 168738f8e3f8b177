"""Practice problems: picking fresh candidates, and accepting the tests that a model writes for them."""

import ast
import bisect
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mcts_core.problems.python_code import canonical_code, parse, single_function
from mcts_core.problems.types import Problem, normalise
from mcts_core.seeds import derive_seed, fingerprint

INSTRUCTION = (
    "Write {count} different tests for each Python function described below, from its description alone. Each test "
    "is one line: an assert statement that calls the function exactly once, with literal arguments, and compares "
    "the result with a literal. Do not repeat the example. Reply with JSON: "
    '{{"problems": [{{"id": "...", "tests": ["assert ..."]}}]}}, with every id once.'
)
_FENCE = re.compile(r"^```\w*\s*(\{.*\})\s*^```", re.DOTALL | re.MULTILINE)
_HELPERS = {"abs", "round", "len", "sorted", "set", "list", "tuple"}
_SWAPS: list[tuple[type[ast.AST], type[ast.AST]]] = [
    *((ast.Add, ast.Sub), (ast.Mult, ast.FloorDiv), (ast.Div, ast.Mod), (ast.And, ast.Or), (ast.In, ast.NotIn)),
    *((ast.Lt, ast.GtE), (ast.Gt, ast.LtE), (ast.Eq, ast.NotEq), (ast.BitAnd, ast.BitOr)),
]
_OPPOSITE = dict(_SWAPS) | {second: first for first, second in _SWAPS}


def identities(problem: Problem) -> set[str]:
    """Two problems that share any of these are the same problem, as far as practice goes."""
    question = normalise(re.split("\nYour code (?:must pass|will be called)", problem.question)[0])
    code = canonical_code(problem.solution) if problem.kind == "code" and problem.solution else ""
    return {
        fingerprint(*part) for part in (("group", problem.group), ("question", question), ("code", code)) if part[1]
    }


def select_candidates(
    pool: Iterable[Problem], taken: set[str], count: int, seed: int, fits: Callable[[str], bool], tally: Counter[str]
) -> list[Problem]:
    """The `count` usable problems of lowest hash rank, in one pass that holds no more than `count` at a time."""
    ranks: list[int] = []
    picked: dict[int, tuple[Problem, set[str]]] = {}
    owner: dict[str, int] = {}

    def drop(rank: int, reason: str) -> None:
        ranks.remove(rank)
        for mark in picked.pop(rank)[1]:
            del owner[mark]
        tally[reason] += 1

    for problem in pool:
        rank = derive_seed(seed, problem.key, problem.solution)
        marks = identities(problem)
        rivals = {owner[mark] for mark in marks & owner.keys()}
        if problem.kind != "code" or not single_function(problem.solution):
            tally["not a single function"] += 1
        elif not fits(problem.solution):
            tally["reference too long"] += 1
        elif marks & taken:
            tally["in the existing set"] += 1
        elif min(rivals, default=rank + 1) <= rank:
            tally["duplicate"] += 1
        else:
            for rival in rivals:
                drop(rival, "duplicate")
            bisect.insort(ranks, rank)
            picked[rank] = (problem, marks)
            owner |= dict.fromkeys(marks, rank)
            if len(ranks) > count:
                drop(ranks[-1], "not drawn")
    return [picked[rank][0] for rank in ranks]


def request_for(problems: Sequence[Problem], tests: int) -> tuple[str, dict[str, Any]]:
    """The prompt, and the JSON schema of its reply. The reference is left out, so that the tests are independent."""
    listed = [{"id": p.key, "function": single_function(p.solution), "description": p.question} for p in problems]

    def strict(**properties: Any) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    entry = strict(
        id={"type": "string", "enum": [p.key for p in problems]}, tests={"type": "array", "items": {"type": "string"}}
    )
    return f"{INSTRUCTION.format(count=tests)}\n\n{json.dumps(listed)}", strict(
        problems={"type": "array", "items": entry}
    )


class RefusedReply(Exception):
    """The message says why."""


def read_reply(content: str, expected: Sequence[str]) -> dict[str, list[str]]:
    """Each problem's proposed tests."""
    try:
        fenced = _FENCE.search(content)
        entries = json.loads(fenced[1] if fenced else content)["problems"]
        tests = {entry["id"]: entry["tests"] for entry in entries}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise RefusedReply("malformed") from None
    if not all(isinstance(lines, list) and all(isinstance(line, str) for line in lines) for lines in tests.values()):
        raise RefusedReply("malformed")
    if tests.keys() - set(expected) or len(tests) < len(entries):
        raise RefusedReply("unknown or repeated id")
    if len(tests) < len(expected):
        raise RefusedReply("missing id")
    return tests


def _pins_result(test: ast.expr) -> bool:
    """Nearly any result passes `f(1) != 5` or `f(1) > 0`, so such a test says nothing of the function."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return isinstance(test.operand, ast.Call)
    if not isinstance(test, ast.Compare):
        return isinstance(test, ast.Call)
    within_tolerance = isinstance(test.ops[0], ast.Lt | ast.LtE) and ast.unparse(test.left).startswith("abs(")
    return len(test.ops) == 1 and (isinstance(test.ops[0], ast.Eq | ast.Is) or within_tolerance)


def _tested_call(test: str, function: str) -> str | None:
    """The call that a valid test makes; None if it is not a valid test."""
    tree = parse(test.strip())
    statement = tree.body[0] if tree and len(tree.body) == 1 else None
    if not isinstance(statement, ast.Assert) or statement.msg:
        return None
    nodes = list(ast.walk(statement.test))
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    calls = [n for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name) and n.func.id == function]
    roundabout = ast.BoolOp | ast.IfExp | ast.Attribute | ast.Lambda | ast.comprehension | ast.NamedExpr
    if len(calls) != 1 or names.count(function) != 1 or {*names} - _HELPERS - {function}:
        return None
    if any(isinstance(node, roundabout) for node in nodes) or not _pins_result(statement.test):
        return None
    try:
        for argument in [*calls[0].args, *(keyword.value for keyword in calls[0].keywords)]:
            ast.literal_eval(argument)
    except (ValueError, TypeError, RecursionError):
        return None
    return ast.dump(calls[0])


def valid_tests(proposed: Sequence[str], problem: Problem) -> list[str]:
    """Single asserts that call the function once with literals, each on an input that no other test has."""
    function = single_function(problem.solution) or ""
    seen, kept = {None, *(_tested_call(test, function) for test in problem.tests)}, []
    for test in proposed:
        if (call := _tested_call(test, function)) not in seen:
            seen.add(call)
            kept.append(test.strip())
    return kept


def mutants(source: str, count: int, seed: int) -> Iterator[str]:
    """Copies of the source, each with one operator reversed or one whole number raised by one."""
    tree = parse(source)
    sites: list[tuple[ast.AST, str, Any]] = []
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in _OPPOSITE:
            sites.append((node, "op", _OPPOSITE[type(node.op)]()))
        elif isinstance(node, ast.Compare) and type(node.ops[0]) in _OPPOSITE:
            sites.append((node, "ops", [_OPPOSITE[type(node.ops[0])](), *node.ops[1:]]))
        elif isinstance(node, ast.Constant) and isinstance(node.value, int):
            sites.append((node, "value", not node.value if isinstance(node.value, bool) else node.value + 1))
    for node, attribute, changed in random.Random(seed).sample(sites, min(count, len(sites))):
        original = getattr(node, attribute)
        setattr(node, attribute, changed)
        assert tree is not None
        yield ast.unparse(tree)
        setattr(node, attribute, original)
