"""Word problems with a calculator: the tool, and a copy of the problems whose worked solutions call it."""

import argparse
import json
import operator
import re
from fractions import Fraction
from pathlib import Path
from typing import Any

from mcts_core.environment import Call
from mcts_core.text.tools import answering, calling

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_SUM = re.compile(r" *(-?\d+(?:\.\d+)?) *([-+*/]) *(-?\d+(?:\.\d+)?) *")


def calculate(sum: str) -> str:
    """Works it out.

    Args:
        sum: two numbers
    """
    if not (found := _SUM.fullmatch(sum)):
        raise ValueError("give two numbers, with one of + - * / between them")
    return f"{float(_OPERATIONS[found[2]](Fraction(found[1]), Fraction(found[3]))):.10g}"


def with_calls(row: dict[str, Any]) -> dict[str, Any]:
    """Each line of the solution, such as `22 + 19 = 41.`, becomes a call and its result. The last stays as it is."""
    *steps, conclusion = row["solution"].splitlines()
    messages = [{"role": "user", "content": row["question"]}]
    for asked in (step.partition(" = ")[0] for step in steps):
        call = Call("calculate", {"sum": asked}, calculate(asked))
        messages += [calling([call]), *answering([call])]
    return {"messages": [*messages, calling([], conclusion)], "answer": row["answer"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl, validation.jsonl and test.jsonl")
    parser.add_argument("out", type=Path, help="a new folder")
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    for name in ("train.jsonl", "validation.jsonl", "test.jsonl"):
        rows = map(json.loads, (options.data / name).read_text().splitlines())
        copies = (with_calls(row) if row.get("solution") else row for row in rows)
        (options.out / name).write_text("".join(json.dumps(row) + "\n" for row in copies))


if __name__ == "__main__":
    main()
