"""Evaluating a judge by itself, on solutions that are labelled right or wrong."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from infra.data import sources
from infra.run import Run
from mcts_core.config import Source
from mcts_core.engine import for_each
from mcts_core.errors import UserError
from mcts_core.evaluation.statistics import auc
from mcts_core.problems.types import Question
from mcts_core.search.judges.judge import Attempt
from mcts_core.seeds import fingerprint

_LABELS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def _labelled(source: Source) -> Iterator[tuple[Question, str, bool]]:
    for row in sources.rows(source):
        question, response = row.values.get("question") or row.values.get("problem"), row.values.get("response")
        label = _LABELS.get(str(row.values.get("correct")).strip().lower())
        if not isinstance(question, str) or not isinstance(response, str) or label is None:
            raise row.error("a labelled solution needs a question, a response, and `correct` as true or false")
        found = row.values.get("choices")
        choices = tuple(map(str, found)) if isinstance(found, list) else ()
        yield Question(fingerprint(question), "choice" if choices else "math", question, choices), response, label


def judge_auc(run: Run, number: int, source: Source) -> dict[str, Any]:
    """The AUC of `eval.judge`, which sees no reference."""
    solutions, prompter = list(_labelled(source)), run.prompter
    judge = run.bench.searcher(run.engine(number), prompter, run.config.eval.judge).judge
    scored: list[tuple[float, bool]] = []

    async def assess(solution: tuple[Question, str, bool]) -> None:
        question, response, label = solution
        assessment = await judge.assess(Attempt(question, prompter.prompt(question), prompter.reply(response), True))
        if assessment and assessment.score is not None:
            scored.append((assessment.score, label))

    run.bench.wait(for_each(solutions, assess, run.bench.problems_in_flight))
    if not (area := auc([score for score, _ in scored], [label for _, label in scored])):
        raise UserError(
            f"an AUC needs both right and wrong solutions that fit prompt.max_tokens, and {source.source} lacks them"
        )
    return asdict(area) | {"unjudged": len(solutions) - len(scored)}
