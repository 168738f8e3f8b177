"""What the report says of a run as a whole, cut to a budget so that its size does not depend on the run's."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

from infra.runs.manifest import Manifest
from infra.runs.record import RunRecord
from infra.runs.views.compare import compare, verdict
from infra.runs.views.history import notes_by_round, state_of
from infra.runs.views.status import round_status
from mcts_core.config import flatten
from mcts_core.errors import UserError
from mcts_core.evaluation.summary import Prediction, main_figure, scores_in
from mcts_core.problems.splits import VALIDATION

Item = TypeVar("Item")
MAX_ROUNDS, MAX_POINTS, MAX_FLIPS = 200, 500, 20
ROUND_BYTES, FLIP_BYTES, SETTING_CHARS, TEXT_CHARS = 1 << 20, 1 << 19, 500, 12_000
_SCORE = ("accuracy", "judge_score", "low", "high", "n")


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most `most` items, evenly spaced, the first and last among them."""
    return list(items) if len(items) <= most else [items[round(i * (len(items) - 1) / (most - 1))] for i in range(most)]


def within(items: Iterable[Item], budget: int) -> Iterator[Item]:
    """The first items that together take at most `budget` bytes of the page."""
    for item in items:
        budget -= len(json.dumps(item).replace("<", "\\u003c"))
        if budget < 0:
            return
        yield item


def clipped(text: str) -> str:
    """The text as it was written. One that is very long loses its middle, and says so."""
    left_out = len(text) - TEXT_CHARS
    if left_out <= 0:
        return text
    return f"{text[: TEXT_CHARS // 2]}\n[{left_out:,} characters are not shown]\n{text[-TEXT_CHARS // 2 :]}"


def _shown_rounds(record: RunRecord) -> list[int]:
    """All rounds, or of a long run an even spread of them and of the evaluated ones, with the best."""
    evaluated = sorted({m.round for m in record.manifests.values() if m.is_evaluation})
    if len(record.rounds) <= MAX_ROUNDS:
        return record.rounds
    return sorted({*spread(record.rounds, MAX_ROUNDS // 2), *spread(evaluated, MAX_ROUNDS // 2), record.best() or 0})


def overview(record: RunRecord, name: str) -> dict[str, Any]:
    """What is shown of each run, when two stand side by side."""
    seconds, tokens = defaultdict[int, float](float), Counter[int]()
    for manifest in record.manifests.values():
        seconds[manifest.round] += manifest.seconds
        tokens[manifest.round] += manifest.summary["sampled_tokens"] if manifest.stage == "search" else 0
    so_far = dict(
        zip(seconds, zip(accumulate(tokens.values()), accumulate(seconds.values()), strict=True), strict=True)
    )
    rounds = (_round(record, number, *so_far[number]) for number in _shown_rounds(record))
    return {
        "name": name,
        "best": record.best() if len(record.validation_scores()) > 1 else None,
        "rounds": list(within(rounds, ROUND_BYTES)),
        "all_rounds": len(record.rounds),
        "changes": [[number, "; ".join(notes)[:SETTING_CHARS]] for number, notes in notes_by_round(record).items()],
        "settings": {key: json.dumps(value)[:SETTING_CHARS] for key, value in flatten(record.shown_config).items()},
    }


def details(record: RunRecord) -> dict[str, Any]:
    """What is shown of the first run alone."""
    return {
        "about": _about(record),
        "state": state_of(record),
        "findings": _findings(record),
        "time": _time(record.manifests.values()),
        "curve": _curve(record, _shown_rounds(record)),
        "problems": _problems(record, record.best() or max(record.validation_scores(), default=0)),
    }


def comparison(records: Sequence[RunRecord], names: Sequence[str]) -> str:
    """The verdict on two runs' best rounds."""
    first, second = ((record, record.best() or 0) for record in records)
    try:
        result = compare(first, second)
    except UserError as error:
        return f"Cannot tell which is better: {error}."
    labels = f"{names[0]} (round {first[1]})", f"{names[1]} (round {second[1]})"
    text = verdict(labels, result["difference"], result["measure"], result["set"])
    return f"{text} That is for these two models; another seed may give another result."


def _findings(record: RunRecord) -> list[str]:
    """What has been measured of the run's progress, in a sentence or three."""
    evaluated = sorted({m.round for m in record.manifests.values() if m.is_evaluation})
    if not evaluated:
        return ["No round has been evaluated."]
    best = record.best() or 0
    if evaluated == [0]:
        return ["Only round 0 has been evaluated, so no gain has been measured."]
    if not best:
        barred = " and passed the guard set" if not all(map(record.may_be_best, evaluated)) else ""
        return [f"No later round has beaten round 0 on validation{barred}. Evaluated so far: {len(evaluated) - 1}."]
    try:
        result = compare((record, 0), (record, best))
    except UserError:
        return [f"Round {best} has no evaluation in common with round 0."]
    before, after = (scores_in(result["set"], result[side]["eval"]) for side in "ab")
    role = "the best on validation" if record.validation_scores() else "the latest"
    names = [result["set"]] if result["set"] in after else list(after)
    changes = (f"on {name}, from {main_figure(before[name])} to {main_figure(after[name])}" for name in names)
    found = [f"From round 0 to round {best}, {role}: {'; '.join(changes)}."]
    found.append(verdict(("round 0", f"round {best}"), result["difference"], result["measure"], result["set"]))
    if result["set"] == VALIDATION:
        found.append("Validation chose that round, so it flatters it. No test set has confirmed this.")
    return [text[0].upper() + text[1:] for text in found]


def _about(record: RunRecord) -> str:
    config, origin = record.config, record.header.get("fork")
    sources = ", ".join(source.name or source.source for source in config.data.train + config.train.data)
    data = sources or config.data.frozen
    sizes = ", ".join(f"{size:,} {name}" for name, size in record.current_sets.items())
    search = "" if config.train.data else f"{config.search.strategy} search, "
    parts = (
        config.model,
        search + config.train.objective,
        data and f"{data} ({sizes or 'given'})",
        origin and f"forked from {origin['run']}@{origin['round']}",
    )
    return " · ".join(str(part)[:SETTING_CHARS] for part in parts if part)


def _time(manifests: Iterable[Manifest]) -> dict[str, float]:
    """The seconds of all finished stages, by kind."""
    seconds = defaultdict[str, float](float)
    for manifest in sorted(manifests, key=lambda each: each.place):
        kind = "warm start" if (manifest.round, manifest.stage) == (0, "train") else manifest.stage
        if manifest.files or manifest.round:
            seconds["evaluation" if manifest.is_evaluation else kind] += manifest.seconds
    return dict(seconds)


def _score(summary: dict[str, Any]) -> dict[str, Any]:
    """The figure by which an evaluation counts, with its own interval."""
    unscored = {"unscored": summary.get("verdicts", {}).get("unscored", 0)}
    if "reward" not in summary:
        return {key: summary[key] for key in _SCORE if key in summary} | unscored
    bounds = {key: summary.get(f"reward_{key}", summary["reward"]) for key in ("low", "high")}
    return {"reward": summary["reward"], "n": summary["n"], "parts": summary.get("parts", {})} | bounds | unscored


def _round(record: RunRecord, number: int, tokens: int, elapsed: float) -> dict[str, Any]:
    """One round's figures. `tokens` and `elapsed` count from the run's start to the round's end."""
    state = round_status(record, number)
    search, scored = state["search"], (found for found in state["eval"].items() if found[1]["n"])
    scores = {name: _score(part) for key, summary in scored for name, part in scores_in(key, summary).items()}
    first_tries = {
        source: {key: figures[key] for key in ("first_try", "first_reward") if key in figures}
        for source, figures in search.get("by_source", {"": search}).items()
    }
    kept = {key: state[key] for key in ("round", "trees", "examples", "warnings", "pace")}
    return kept | {
        "tokens": tokens,
        "elapsed": elapsed,
        "eval": scores,
        "solved": search.get("solved"),
        "first": first_tries,
    }


def _curve(record: RunRecord, rounds: list[int]) -> list[dict[str, float]]:
    """The trainer's figures, as means over runs of updates. A warm start's show only if no round has followed."""
    points = []
    trained = [m for m in (record.require(number, "train") for number in rounds) if m.files]
    for manifest in [m for m in trained if m.round] or trained:
        curve = json.loads(record.fetch(manifest, "curve.json").read_text())
        width = math.ceil(len(curve) * len(trained) / MAX_POINTS)
        for start in range(0, len(curve), width):
            window = curve[start : start + width]
            means = {name: sum(figures.get(name, 0) for figures in window) / len(window) for name in window[0]}
            points.append(means | {"update": manifest.details.get("first_update", 0) + start + 1})
    return points


def _problems(record: RunRecord, number: int) -> dict[str, Any] | None:
    """The validation problems, by how they fared between round 0 and this one."""
    stages = {m.round: m for m in record.manifests.values() if m.stage == f"eval-{VALIDATION}-greedy"}
    if not number or not {0, number} <= stages.keys():
        return None
    both = list(zip(*(record.predictions(each, stages[each].stage) for each in (0, number)), strict=True))
    both = [(a, b) for a, b in both if "unscored" not in (a.verdict, b.verdict)]
    if any(b.reward is not None for _, b in both):
        groups = {
            "Higher reward": [(a, b) for a, b in both if b.earned > a.earned],
            "Lower reward": [(a, b) for a, b in both if b.earned < a.earned],
        }
    else:
        groups = {
            "Newly solved": [(a, b) for a, b in both if b.verdict == "correct" != a.verdict],
            "Newly failed": [(a, b) for a, b in both if a.verdict == "correct" != b.verdict],
            "Solved by neither": [(a, b) for a, b in both if a.verdict and "correct" not in (a.verdict, b.verdict)],
        }

    def shown(found: list[tuple[Prediction, Prediction]]) -> list[Any]:
        texts = ((a.question, a.answer, a.response.text, b.response.text) for a, b in found[:MAX_FLIPS])
        return list(within(([*map(clipped, parts)] for parts in texts), FLIP_BYTES))

    return {
        "round": number,
        "groups": [{"name": name, "count": len(found), "shown": shown(found)} for name, found in groups.items()],
    }
