"""`data show`, `data build` and `grade`."""

import asyncio
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

from cyclopts import App

from flows.cli.arguments import Settings
from flows.recipes.configuring import load_config
from infra.data import sources
from infra.grading import open_grader
from infra.workbench import Workbench
from mcts_core.config import TINY_MODEL, Config, FlowConfig, GradingConfig, Source, apply_overrides, flatten, validate
from mcts_core.config.data import Kind
from mcts_core.config.practice import PracticeConfig
from mcts_core.config.secrets import refuse_secrets
from mcts_core.config.section import Section
from mcts_core.engine import together
from mcts_core.environment import Ended
from mcts_core.grading.grader import Grader
from mcts_core.grading.verdict import Grade, Written
from mcts_core.learning import preferences
from mcts_core.problems import gym
from mcts_core.problems.files import Row, column_key
from mcts_core.problems.files.rows import make_row
from mcts_core.problems.generators import GENERATORS
from mcts_core.problems.parsing import columns_used, to_problem
from mcts_core.problems.types import LETTERS, Problem, SkippedRow
from mcts_core.text.prompts import BREAK, Prompter, messages_for

log = logging.getLogger("mcts_dpo")
SURVEYED_ROWS = 100  # for the columns that are named, since rows of JSON may differ in theirs
GROUPS_AT_ONCE = 1024
RESULTS = ("correct", "verdict", "reward", "parts", "unscoredbecause")  # the columns that `grade` writes
ALWAYS_SHOWN = ("id", "kind", "question", "answer", "choices", "solution")


app = App("data")


@app.command
def show(source: str, /, *, limit: int | None = None, recipe: str | None = None, settings: Settings) -> None:
    """Print a source's problems or pairs as they are understood, as JSON Lines, and say which columns were used.

    Args:
        source: A name such as gsm8k, a file, s3://..., hf:OWNER/SET or file.py:name.
        limit: Print only this many.
        recipe: Print each `prompt` as the exact text that this recipe's model gets, and not as messages.
    """
    of_run = [setting for setting in settings if setting.startswith(("grading.", "prompt.", "environment.", "model="))]
    own = [setting for setting in settings if setting not in of_run]
    has_model = recipe or any(setting.startswith("model=") for setting in of_run)
    config = load_config(recipe, of_run if has_model else [f"model={TINY_MODEL}", *of_run])
    prompter = _prompter(config) if has_model else None
    wanted = validate(Source, apply_overrides({"source": source}, own))
    most = None if limit is None else max(0, limit)
    members = sources.expand([wanted])
    surveyed = (
        0
        if members[0].source in GENERATORS or source.startswith(gym.PREFIX)
        else min(most or SURVEYED_ROWS, SURVEYED_ROWS)
    )
    rows = list(islice(sources.rows(members[0], reader=config.row_reader), surveyed))
    if rows and preferences.holds_pairs(rows[0]) and not wanted.kind:
        _say_what_was_read(rows, preferences.ROLES | {column_key(n): "prompt" for n in wanted.columns.values()})
        for pair in islice(_pairs(members), most):
            fields = {name: value for name, value in asdict(pair).items() if value or name not in ("tools", "turns")}
            print(json.dumps({"kind": "pair"} | fields, ensure_ascii=False))
        return
    problems = (p for member in members for p in sources.problems(member, reader=config.row_reader))
    with Workbench(config) as bench:
        for place, problem in enumerate(islice(problems, most)):
            if rows and not place:
                roles = {
                    key: role for row in rows for key, role in columns_used(row, wanted, config.keeps_rows).items()
                }
                _say_what_was_read(rows, roles, config.keeps_rows)
            fields = {
                name: value
                for name, value in asdict(problem).items()
                if name in ALWAYS_SHOWN or (value and name not in ("origin", "instruction"))
            }
            if prompter and config.environment.agent:
                fields["prompt"] = prompter.decode(bench.begun(problem, prompter).prompt(), special=True)
            elif prompter:
                fields["prompt"] = prompter.prompt_text(bench.begun(problem, prompter).question).replace(BREAK, "")
            elif not config.environment.agent:  # which writes its own
                fields["prompt"] = messages_for(problem.without_labels(), config.prompt)
            print(json.dumps(fields, ensure_ascii=False))


def _prompter(config: Config) -> Prompter:
    from infra import models
    from infra.runs.resolving import resolve_model

    if config.model != TINY_MODEL:
        return models.load_prompter(resolve_model(config.model), config.prompt)
    with tempfile.TemporaryDirectory() as folder:
        models.build_tiny_model(Path(folder), config.tiny, config.seed)
        return models.load_prompter(Path(folder), config.prompt)


def _pairs(members: list[Source]) -> Iterator[preferences.TextPair]:
    skipped = Counter[str]()
    for member in members:
        for row in preferences.with_or_without_prompts(sources.rows(member)):
            try:
                yield from preferences.read_pairs(row, member)
            except SkippedRow as reason:
                skipped[str(reason)] += 1
    for cause, count in skipped.items():
        log.warning("Left out %d rows in which %s", count, cause)


def _say_what_was_read(rows: list[Row], roles: dict[str, str], keeps_rows: bool = False) -> None:
    found: dict[str, list[str]] = {str(name): [] for row in rows for name in row.original}
    for name, played in found.items():
        played += dict.fromkeys(role for key, role in roles.items() if key.partition(".")[0] == column_key(name))
    used = [f"`{name}` as {' and '.join(played)}" for name, played in found.items() if played]
    if used:
        log.info("Used: %s", ", ".join(used))
    ignored = [f"`{name}`" for name, played in found.items() if not played]
    if ignored and keeps_rows:
        log.info("Only your own code reads: %s", ", ".join(ignored))
    elif ignored:
        log.info("Ignored: %s. To use one, map it, as in columns.solution=NAME", ", ".join(ignored))


@app.command
def build(pool: str, /, *, base: str, out: str, endpoint: str, model: str, count: int, settings: Settings) -> None:
    """Add verified practice problems to a frozen set.

    Args:
        pool: A source of code problems with reference solutions.
        base: The frozen set to add to: a run, or an earlier build.
        out: Where the new set goes. Use it as data.frozen.
        endpoint: An OpenAI-compatible API, as http://HOST/v1. Its key is $OPENAI_API_KEY.
        model: The model that writes the tests.
        count: How many problems to add.
    """
    from flows.scheduling.local import prefect_server
    from tasks.practice import check_build

    given: dict[str, Any] = {"pool": pool, "base": base, "endpoint": endpoint, "model": model, "count": count}
    config = validate(PracticeConfig, apply_overrides(given, settings))
    refuse_secrets(flatten(config.model_dump(mode="json")), {})
    check_build(config, out)
    with prefect_server():
        from flows.practice import build_practice_set

        print(json.dumps(build_practice_set(**given, out=out, overrides=settings), indent=1))


class _GradeSettings(Section):
    grading: GradingConfig = GradingConfig()
    flow: FlowConfig = FlowConfig()


class Case(NamedTuple):
    row: Row
    problem: Problem
    response: Written


def _case(row: Row) -> tuple[Problem, Written]:
    values = row.values
    if "response" not in values or isinstance(values["response"], list | dict):
        raise row.error("a row needs a `response` that is text")
    kind = str(values.get("kind") or "").strip().lower()
    if kind and kind not in set(get_args(Kind)) - {"open", "custom", "gym"}:
        raise row.error(f"the kind `{kind}` is not one of math, choice, code, program and text")
    response, answer = (
        str(values["response"] or ""),
        str("" if values.get("answer") is None else values["answer"]).strip(),
    )
    if kind in ("math", "program", "text") and answer and "####" not in answer:
        return Problem("", cast(Kind, kind), str(values.get("question", "")), answer), Written(response)
    if kind == "choice" and not values.get("choices") and answer.upper() in set(LETTERS):
        return Problem("", "choice", "", answer.upper()), Written(response)
    rest = {name: value for name, value in values.items() if name not in ("response", "correct", "verdict")}
    asked = rest if rest.keys() & {"question", "problem", "prompt", "text"} else rest | {"question": "(not given)"}
    try:
        return to_problem(Row(row.place, asked, row.original), Source(source=row.place)), Written(response)
    except SkippedRow as reason:
        raise row.error(str(reason)) from None


def _for_own_grader(row: Row) -> tuple[Problem, Written]:
    """Such a grader needs no answer, and sees every column."""
    names = {column_key(name): name for name in row.original}
    response = row.values.get("response", row.values.get("completion"))
    episode = None
    if isinstance(response, list) and response and all(isinstance(turn, dict) and "role" in turn for turn in response):
        texts = [turn.get("content") or "" for turn in response]
        messages = row.original[names["response" if "response" in names else "completion"]]
        response, episode = texts[-1], Ended(messages, transcript="\n".join(map(str, texts)))
    if not isinstance(response, str):
        raise row.error("a row needs a `response` that is text")
    its_own = ("response", "completion", "completionids", *(RESULTS if "verdict" in names else ()))
    rest = {name: row.original[name] for key, name in names.items() if key not in its_own}
    asked = {} if names.keys() & {"question", "problem", "prompt", "text"} else {"question": "(not given)"}
    problem = to_problem(make_row(row.place, rest | asked), Source(source=row.place), reader="grader")
    return problem, Written(response, tokens=row.original.get("completion_ids"), episode=episode)


def _grade_rows(grader: Grader, cases: Iterable[Case]) -> Iterator[tuple[Row, Grade]]:
    """Neighbouring rows that differ only in their response are a group."""
    groups = (list(group) for _, group in groupby(cases, lambda case: case.problem))
    while batch := list(islice(groups, GROUPS_AT_ONCE)):
        work = (grader.grade_group(group[0].problem, [case.response for case in group]) for group in batch)
        for group, grades in zip(batch, asyncio.run(together(work)), strict=True):
            yield from zip((case.row for case in group), grades, strict=True)


def grade(file: str, /, *, settings: Settings) -> None:
    """
    Args:
        file: Rows of kind (math, choice, code, program, text), response, answer, and choices or tests.
    """
    config = validate(_GradeSettings, apply_overrides({}, settings))
    workers, counts = config.flow.grading_workers, Counter[str]()
    refuse_secrets(flatten(config.model_dump(mode="json")), {})
    rows, read = sources.rows(Source(source=file)), _for_own_grader if config.grading.function else _case
    with open_grader(config.grading, workers) as grader:
        for row, (verdict, reward, parts, cause) in _grade_rows(grader, (Case(row, *read(row)) for row in rows)):
            found: dict[str, Any] = {} if verdict in ("scored", "unscored") else {"correct": verdict == "correct"}
            found |= {"verdict": verdict} | ({"unscored_because": cause} if cause else {})
            found |= ({} if reward is None else {"reward": reward}) | ({"parts": parts} if parts else {})
            replaced = RESULTS if grader.gives_rewards else found
            kept = {name: value for name, value in row.original.items() if column_key(name) not in replaced}
            print(json.dumps(kept | found, ensure_ascii=False, default=str))
            counts[verdict] += 1
    log.info(
        "Graded %d: %s", counts.total(), ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    )
