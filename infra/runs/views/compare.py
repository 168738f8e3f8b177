"""Comparing two rounds, of one run or of two, problem by problem; and summing up runs over seeds."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from infra.runs.record import RunRecord
from mcts_core.config import flatten
from mcts_core.errors import UserError
from mcts_core.evaluation.statistics import average
from mcts_core.evaluation.summary import change_between, headline, headlines, measure
from mcts_core.problems.splits import TEST, VALIDATION

Round = tuple[RunRecord, int]


def compare(a: Round, b: Round, name: str | None = None) -> dict[str, Any]:
    evaluations = [record.evaluations(number) for record, number in (a, b)]
    common = sorted(
        evaluations[0].keys() & evaluations[1].keys(), key=lambda n: (not n.startswith(TEST), n != VALIDATION, n)
    )
    if not common or (name and name not in common):
        raise UserError(
            f"the two rounds have {'no evaluation' if not common else f'only {common}'} in common; "
            "add one with `mcts-dpo eval RUN@ROUND --set NAME`"
        )
    name = name or common[0]
    first, second = (
        {p.problem: p for p in record.predictions(number, found[name].stage) if p.merit is not None}
        for (record, number), found in zip((a, b), evaluations, strict=True)
    )
    if not (shared := sorted(first.keys() & second.keys())):
        raise UserError(f"the two {name} sets share no problem; evaluate both rounds with `mcts-dpo eval --set SOURCE`")
    sides = [[side[key] for key in shared] for side in (first, second)]
    measures = {measure(found[name].summary) for found in evaluations}
    if len(measures) > 1:  # a reward cannot be set against an accuracy
        if any(prediction.verdict == "scored" for side in sides for prediction in side):
            raise UserError("one round has an accuracy, and the other only a reward; evaluate both with one grader")
        sides = [[replace(prediction, reward=None) for prediction in side] for side in sides]
    before, after = (flatten(record.shown_config) for record, _ in (a, b))
    result: dict[str, Any] = {
        "set": name,
        "measure": min(measures),
        "difference": asdict(change_between(*sides)),
        "settings": {
            key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)
        },
    }
    for side, (record, number), found in zip("ab", (a, b), evaluations, strict=True):
        spent = sum(record.summary(each, "search").get("sampled_tokens", 0) for each in range(number + 1))
        result[side] = {"run": record.address, "round": number, "eval": found[name].summary, "search_tokens": spent}
    return result


def over_seeds(runs: Sequence[RunRecord]) -> dict[str, Any]:
    """Means over runs that differ only in their seed, with 95% intervals where there are several."""

    def estimate(values: list[float]) -> dict[str, float]:
        return asdict(average(values)) if len(values) > 1 else {"mean": values[0], "n": 1}

    def tokens(up_to: int) -> float:
        return fmean(sum(run.summary(n, "search").get("sampled_tokens", 0) for n in range(up_to + 1)) for run in runs)

    best = [run.evaluations(run.best() or 0) for run in runs]
    sets = sorted(set.intersection(*(set(found) for found in best)), key=lambda name: (name != VALIDATION, name))
    scores = [headlines(run.validation_summaries()) for run in runs]
    return {
        "runs": [run.address for run in runs],
        "sampled_tokens": tokens(max(run.rounds[-1] for run in runs)),
        "measures": {name: measure(best[0][name].summary) for name in sets},
        "best": {name: estimate([headline(found[name].summary) for found in best]) for name in sets},
        "curve": [
            {"round": number, "tokens": tokens(number)} | estimate([found[number] for found in scores])
            for number in sorted(set.intersection(*map(set, scores)))
        ],
    }
