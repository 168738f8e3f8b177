"""Comparing two rounds, of one run or of two, problem by problem; and comparing settings over seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from infra.runs.manifest import evaluation_stage
from infra.runs.record import RunRecord
from mcts_core.config import flatten
from mcts_core.errors import UserError
from mcts_core.evaluation.statistics import average
from mcts_core.evaluation.summary import Prediction, change_between, headline, headlines, measure, scores_in
from mcts_core.problems.splits import TEST, VALIDATION

Round = tuple[RunRecord, int]
# For each measure: the factor and the digits with which a difference is shown, and its unit.
UNITS = {
    "accuracy": (100, 1, " points"),
    "reward": (1, 3, " in mean reward"),
    "judge_score": (1, 2, " in the judge's score"),
    "by_source": (100, 1, "% of the range of each task's scores"),
}


def compare(a: Round, b: Round, name: str | None = None) -> dict[str, Any]:
    """How the round `b` differs from `a` on the set `name`. By default that is a test set, and else validation."""
    evaluations = [record.evaluations(number) for record, number in (a, b)]
    common = sorted(evaluations[0].keys() & evaluations[1].keys(), key=_preference)
    if not common or (name and name not in common):
        raise UserError(
            f"the two rounds have {'no evaluation' if not common else f'only {common}'} in common; "
            "add one with `mcts-dpo eval RUN@ROUND --set NAME`"
        )
    name = name or common[0]
    first, second = (_scored(*each, name) for each in (a, b))
    shared = sorted(first.keys() & second.keys())
    if not shared:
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


def _preference(name: str) -> tuple[bool, bool, str]:
    return not name.startswith(TEST), name != VALIDATION, name


def _scored(record: RunRecord, number: int, name: str) -> dict[str, Prediction]:
    """A round's predictions on a set that have a score, by problem."""
    predictions = record.predictions(number, record.evaluations(number)[name].stage)
    return {prediction.problem: prediction for prediction in predictions if prediction.merit is not None}


def describe_difference(change: dict[str, Any], by: str) -> str:
    """A difference with its 95% interval, in the unit of the measure `by`."""
    scale, digits, unit = UNITS[by]
    mean, low, high = (f"{scale * change[key]:+.{digits}f}" for key in ("mean", "low", "high"))
    return f"{mean}{unit} (95% interval {low} to {high})"


def verdict(names: tuple[str, str], change: dict[str, Any], by: str, on: str) -> str:
    """Which of two is better on the set `on`, or that it cannot be told. `change` is the second's lead."""
    if change["mean"] < 0:
        names = names[::-1]
        change = change | {"mean": -change["mean"], "low": -change["high"], "high": -change["low"]}
    lead = describe_difference(change, by)
    if change["low"] > 0 and change.get("p_value", 0) < 0.05:
        return f"{names[1]} is better than {names[0]} on {on}: {lead}."
    return f"Cannot tell which is better on {on}. {names[1]} differs from {names[0]} by {lead}."


def lead_on_validation(a: Round, b: Round) -> float:
    """How much better `b` is than `a`. Raises `UserError` unless both were scored alike, on the same problems."""
    stages = [record.require(number, evaluation_stage(VALIDATION)) for record, number in (a, b)]
    files = [record.require(0, "prepare").files[f"data/{VALIDATION}.jsonl"] for record, _ in (a, b)]
    if files[0] != files[1] or stages[0].settings != stages[1].settings:
        raise UserError("its validation set or its grading is another")
    return float(compare(a, b, VALIDATION)["difference"]["mean"])


def over_seeds(runs: Sequence[RunRecord]) -> dict[str, Any]:
    """The means of runs that differ only in their seed. Intervals cover the luck of the problems and of the seeds."""

    def tokens(up_to: int) -> float:
        return fmean(sum(run.summary(n, "search").get("sampled_tokens", 0) for n in range(up_to + 1)) for run in runs)

    def scores(run: RunRecord) -> dict[str, dict[str, Any]]:
        evaluations = run.evaluations(run.best() or 0).items()
        return {name: part for key, each in evaluations for name, part in scores_in(key, each.summary).items()}

    best = list(map(scores, runs))
    sets = sorted(set.intersection(*map(set, best)), key=lambda name: (not name.startswith(VALIDATION), name))
    curves = [headlines(run.validation_summaries()) for run in runs]
    return {
        "runs": [run.address for run in runs],
        "best_rounds": [run.best() or 0 for run in runs],
        "sampled_tokens": tokens(max(run.rounds[-1] for run in runs)),
        "measures": {name: measure(best[0][name]) for name in sets},
        "best": {name: _estimate([found[name] for found in best]) for name in sets},
        "curve": [
            {"round": number, "tokens": tokens(number), "mean": fmean(curve[number] for curve in curves)}
            for number in sorted(set.intersection(*map(set, curves)))
        ],
    }


def _half_width(values: Sequence[float]) -> float:
    """Half of the 95% interval of the values' mean. One value alone shows no spread."""
    estimate = average(values)
    return (estimate.high - estimate.low) / 2 if len(values) > 1 else 0.0


def _estimate(summaries: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The mean score of several seeds. They share their problems, so that part of the interval does not shrink."""
    values, prefix = list(map(headline, summaries)), "reward_" if "reward" in summaries[0] else ""
    mean, seeds = fmean(values), _half_width(values)
    low = mean - math.hypot(seeds, mean - fmean(each[f"{prefix}low"] for each in summaries))
    high = mean + math.hypot(seeds, fmean(each[f"{prefix}high"] for each in summaries) - mean)
    if measure(summaries[0]) == "accuracy":
        low, high = max(0.0, low), min(1.0, high)
    return {"mean": mean, "low": low, "high": high, "n": len(values)}


def sweep_verdict(groups: dict[str, list[RunRecord]]) -> str:
    """Whether the setting that leads on validation is better than the next, on a test set if there is one."""
    if len(groups) < 2:
        return ""
    rounds = {label: [(run, run.best() or 0) for run in runs] for label, runs in groups.items()}
    try:
        standard = next(iter(rounds.values()))[0]
        leads = {label: fmean(lead_on_validation(standard, each) for each in own) for label, own in rounds.items()}
        first, second = sorted(leads, key=lambda label: -leads[label])[:2]
        results = [[compare(a, b) for a in rounds[second]] for b in rounds[first]]
    except (UserError, KeyError):
        return "Cannot tell which is best: the runs were not all scored alike, on the same validation problems."
    changes = [result["difference"] for row in results for result in row]
    mean = fmean(change["mean"] for change in changes)
    by_seed: dict[tuple[str, int], list[float]] = defaultdict(list)
    for row, found in enumerate(results):
        for column, result in enumerate(found):
            by_seed[first, row].append(result["difference"]["mean"])
            by_seed[second, column].append(result["difference"]["mean"])
    seeds = [
        _half_width([fmean(each) for (own, _), each in by_seed.items() if own == label]) for label in (first, second)
    ]
    half = math.hypot(*seeds, fmean((change["high"] - change["low"]) / 2 for change in changes))
    change = {"mean": mean, "low": mean - half, "high": mean + half}
    text = verdict((second, first), change, results[0][0]["measure"], results[0][0]["set"])
    text += " These two lead on validation." if len(groups) > 2 else ""
    if min(len(rounds[first]), len(rounds[second])) < 2:
        text += " With one seed, the interval leaves out how much another seed would change."
    return text
