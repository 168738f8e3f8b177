"""A grader process: reads one JSON request a line, and answers each with one JSON line.

Algebra and users' functions run here because only a process can be stopped at a time limit from any thread.
"""

import functools
import importlib
import importlib.util
import json
import logging
import os
import re
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcts_core import records
from mcts_core.problems.types import Problem

MEMORY_BYTES = 4 << 30
ROUNDING_ERROR = 1e-4  # relative; allowed only where a side is written as a decimal


def equivalent(answer: str, gold: str) -> bool:
    from math_verify import verify

    given, expected = _parse(answer), _parse(gold)
    if not verify(expected, given, timeout_seconds=None, allow_set_relation_comp=True):
        return False
    return "%" in answer + gold or _numerically_close(given[0], expected[0])


def _parse(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    text = re.sub(r"(?<![\\a-z])sqrt\(([^()]*)\)", r"\\sqrt{\1}", text.replace("**", "^"))
    text = re.sub(r"√\(?(\w+)\)?", r"\\sqrt{\1}", text)
    text = re.sub(r"(?<![\\a-z])pi\b|π", r"\\pi ", text).replace("∞", "\\infty ").replace("∪", "\\cup ")
    text = re.sub(r",? (?:or|and) ", ", ", text).replace("\n", " ")
    return list(parse(f"$\\boxed{{{text}}}$", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None))


def _numerically_close(given: Any, expected: Any) -> bool:
    """math-verify's tolerance is absolute, so to it any two tiny numbers are equal."""
    import sympy

    if not all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite for side in (given, expected)):
        return True
    decimal = given.has(sympy.Float) or expected.has(sympy.Float)
    first, second = given.evalf(60), expected.evalf(60)
    error, size = abs(first - second), max(abs(first), abs(second))
    if first == 0 or second == 0:
        return bool(error < 1e-55 and not (given.is_nonzero or expected.is_nonzero))
    return bool(error <= (ROUNDING_ERROR if decimal else 1e-50) * size)


@functools.cache
def load_function(address: str) -> Callable[[str, Problem], object]:
    place, _, name = address.rpartition(":")
    if not place:
        raise ValueError("write module:name or file.py:name")
    if place.endswith(".py") and (spec := importlib.util.spec_from_file_location(Path(place).stem, place)):
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(spec.name, module)
        assert spec.loader is not None
        spec.loader.exec_module(module)
    else:
        sys.path.append(str(Path.cwd()))
        module = importlib.import_module(place)
    function: Callable[[str, Problem], object] = getattr(module, name)
    return function


def answer_request(request: dict[str, Any], function: str | None) -> dict[str, Any]:
    if function is None:
        try:
            return {"right": equivalent(request["answer"], request["gold"])}
        except Exception:  # SymPy raises all kinds of error on nonsense, and nonsense is a wrong answer
            return {"right": False}
    problem = records.load(Problem, json.dumps(request["problem"]).encode())
    return {"right": bool(load_function(function)(request["response"], problem))}


def main() -> None:
    function = sys.argv[1] if len(sys.argv) > 1 else None
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # a stray print must not become a reply
    logging.disable(logging.WARNING)
    try:
        if function:
            load_function(function)
        else:
            equivalent("\\frac{x}{2}", "x/2")  # warm the parser before the clock runs
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        print("{}", file=replies)
        for line in sys.stdin:
            request = json.loads(line)
            signal.alarm(int(request["seconds"]) + 5)  # ends this process if its parent no longer can
            print(json.dumps(answer_request(request, function)), file=replies)
            signal.alarm(0)
    except Exception as error:
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=replies)


if __name__ == "__main__":
    main()
