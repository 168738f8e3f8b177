"""`data show`, `data build` and `grade`."""

import json
import logging
from argparse import Namespace
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import islice
from typing import Any, get_args

from infra import sources
from infra.sandbox import Bubblewrap
from mcts_core.config import FlowConfig, GradingConfig, Source, apply_overrides, validate
from mcts_core.config.data import Kind
from mcts_core.config.practice import PracticeConfig
from mcts_core.config.section import Section
from mcts_core.grading.grader import Grader
from mcts_core.problems.files import Row, column_key
from mcts_core.problems.parsing import to_problem
from mcts_core.problems.types import LETTERS, Problem

log = logging.getLogger("mcts_dpo")
ALWAYS_SHOWN = ("id", "kind", "question", "answer", "choices", "solution")


def show(arguments: Namespace) -> None:
    wanted = validate(Source, apply_overrides({"source": arguments.source}, arguments.overrides))
    problems = (problem for source in sources.expand([wanted]) for problem in sources.problems(source))
    for problem in islice(problems, None if arguments.limit is None else max(0, arguments.limit)):
        fields = {
            name: value
            for name, value in asdict(problem).items()
            if name in ALWAYS_SHOWN or (value and name != "origin")
        }
        print(json.dumps(fields, ensure_ascii=False))


def build(arguments: Namespace) -> None:
    from flows.local import prefect_server
    from tasks.practice import check_build

    given = {name: getattr(arguments, name) for name in ("pool", "base", "endpoint", "model", "count")}
    config = validate(PracticeConfig, apply_overrides(given, arguments.overrides))
    check_build(config, arguments.out)
    with prefect_server():
        from flows.practice import build_practice_set

        print(json.dumps(build_practice_set(**given, out=arguments.out, overrides=arguments.overrides), indent=1))


class _GradeSettings(Section):
    grading: GradingConfig = GradingConfig()
    flow: FlowConfig = FlowConfig()


def _case(row: Row) -> tuple[Problem, str]:
    values = row.values
    if "response" not in values or isinstance(values["response"], list | dict):
        raise row.error("a row needs a `response` that is text")
    kind = str(values.get("kind") or "").strip().lower()
    if kind and kind not in set(get_args(Kind)) - {"open"}:
        raise row.error(f"the kind `{kind}` is not one of math, choice, code and program")
    response, answer = str(values["response"] or ""), str(values.get("answer") or "").strip()
    if kind in ("math", "program") and answer and "####" not in answer:
        return Problem("", "math" if kind == "math" else "program", str(values.get("question", "")), answer), response
    if kind == "choice" and not values.get("choices") and answer.upper() in set(LETTERS):
        return Problem("", "choice", "", answer.upper()), response
    rest = {name: value for name, value in values.items() if name not in ("response", "correct", "verdict")}
    asked = rest if rest.keys() & {"question", "problem", "prompt", "text"} else rest | {"question": "(not given)"}
    return to_problem(Row(row.place, asked), Source(source=row.place)), response


def grade(arguments: Namespace) -> None:
    settings = validate(_GradeSettings, apply_overrides({}, arguments.overrides))
    workers, counts = settings.flow.grading_workers, Counter[str]()
    rows = sources.rows(Source(source=arguments.file))
    with (
        Grader(settings.grading, workers, Bubblewrap(settings.grading.sandbox)) as grader,
        ThreadPoolExecutor(workers) as threads,
    ):
        while batch := list(islice(rows, 1024)):
            verdicts = threads.map(lambda case: grader.grade_now(*case), [_case(row) for row in batch])
            for row, verdict in zip(batch, verdicts, strict=True):
                kept: dict[str, Any] = {
                    k: v for k, v in row.original.items() if column_key(k) not in ("correct", "verdict")
                }
                print(
                    json.dumps(
                        kept | {"correct": verdict == "correct", "verdict": verdict}, ensure_ascii=False, default=str
                    )
                )
                counts[verdict] += 1
    log.info(
        "Graded %d: %s", counts.total(), ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    )
