"""Graded predictions, and the figures drawn from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from mcts_core.evaluation.decoding import Decoded, Response
from mcts_core.evaluation.health import is_looping
from mcts_core.evaluation.statistics import Difference, auc, average, paired_difference, pass_at_k, proportion
from mcts_core.grading.verdict import GRADED, UNGRADED, Verdict

_IF_ANY = Field(exclude_if=lambda value: not value)


@dataclass(frozen=True, slots=True)
class Prediction:
    """One problem's responses under evaluation, with their grades."""

    problem: str
    """The problem's key."""
    question: str
    answer: str
    """The right answer, for people."""
    decoded: Decoded
    verdicts: list[Verdict]
    """The grader's verdict on each response. An open-ended prompt has none."""
    subject: str = ""
    level: str = ""
    reward: float | None = None
    """What a user's grader gave the picked response, if it gave a number."""
    parts: Annotated[dict[str, float], _IF_ANY] = field(default_factory=dict)
    """The parts of that reward, by name."""
    cause: Annotated[str, _IF_ANY] = ""
    """Why the picked response is unscored."""
    rewards: Annotated[list[float | None], _IF_ANY] = field(default_factory=list)
    """The reward of each response, where there are several and a grader gave numbers."""
    origin: Annotated[str, _IF_ANY] = ""
    """The name of the problem's source."""
    task: Annotated[str, _IF_ANY] = ""
    """The same, if that source has settings of its own. Rewards can be compared only within one task."""

    @property
    def response(self) -> Response:
        """The response that was picked as the prediction."""
        return self.decoded.responses[self.decoded.pick]

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on the picked response, or None for an open-ended prompt."""
        return self.verdicts[self.decoded.pick] if self.verdicts else None

    @property
    def merit(self) -> float | None:
        """1 if the picked response is right, and else 0; for an open-ended prompt, the judge's score.

        It is None if there is no score.
        """
        if self.verdict == "unscored":
            return None
        return float(self.verdict == "correct") if self.verdicts else self.response.score

    @property
    def earned(self) -> float:
        """The reward if there is one, and else the merit."""
        return (self.merit or 0.0) if self.reward is None else self.reward


def _accuracy(values: Sequence[float]) -> dict[str, Any]:
    estimate = proportion(values)
    return {"accuracy": estimate.mean, "low": estimate.low, "high": estimate.high, "n": estimate.n}


def summarise(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """The figures of one evaluation, as they are stored and reported.

    The main one is `accuracy` with its 95% interval, or the mean `reward`, or both. Open-ended prompts have a
    `judge_score` instead. A set of several sources has all figures `by_source` too; one of several tasks has its
    scores only there.
    """
    verdicts = Counter(prediction.verdict for prediction in predictions if prediction.verdicts)
    if len({prediction.task for prediction in predictions}) > 1:
        summary: dict[str, Any] = {"n": len(predictions) - verdicts["unscored"], "verdicts": dict(verdicts)}
    elif verdicts:
        graded = [prediction for prediction in predictions if prediction.verdict not in (None, "unscored")]
        summary = {"n": len(graded), "verdicts": dict(verdicts)} | _rewards(graded) | _by_facet(graded)
        summary |= {} if verdicts["scored"] else _right_answers(graded)
        causes = Counter(prediction.cause for prediction in predictions if prediction.cause)
        if causes:
            summary["unscored"] = dict(causes)
    else:
        score = average([p.merit for p in predictions if p.merit is not None])
        summary = {"judge_score": score.mean, "low": score.low, "high": score.high, "n": score.n}
    by_source = grouped_by(predictions, "origin")
    if len(by_source) > 1:
        summary["by_source"] = {name: summarise(group) for name, group in by_source.items()}
    count = max(1, len(predictions))
    return summary | {
        "tokens": sum(prediction.decoded.spent for prediction in predictions),
        "length": sum(prediction.response.length for prediction in predictions) / count,
        "cut_off_rate": sum(prediction.response.cut_off for prediction in predictions) / count,
        "looping_rate": sum(is_looping(p.response.text, p.response.cut_off) for p in predictions) / count,
    }


def grouped_by(predictions: Iterable[Prediction], field_name: str) -> dict[str, list[Prediction]]:
    """The predictions under each value of one of their fields, with the values in alphabetical order."""
    groups = defaultdict(list)
    for prediction in predictions:
        groups[getattr(prediction, field_name)].append(prediction)
    return dict(sorted(groups.items()))


def _rewards(graded: list[Prediction]) -> dict[str, Any]:
    """The mean reward with its interval, and the same for each of its parts, where a grader gave numbers."""
    details: dict[str, Any] = {}
    if any(prediction.reward is not None for prediction in graded):
        details["lowest_reward"] = _lowest(graded)
        details["highest_reward"] = max(prediction.earned for prediction in graded)
        reward = average(_earnings(graded, details["lowest_reward"]))
        details |= {"reward": reward.mean, "reward_low": reward.low, "reward_high": reward.high}
    for name in sorted({name for prediction in graded for name in prediction.parts}):
        part = average([prediction.parts[name] for prediction in graded if name in prediction.parts])
        details.setdefault("parts", {})[name] = asdict(part)
    return details


def _right_answers(graded: list[Prediction]) -> dict[str, Any]:
    """The figures that need each answer to be right or wrong."""
    details = _accuracy([prediction.verdict == "correct" for prediction in graded])
    samples = max((len(prediction.verdicts) for prediction in graded), default=0)
    if samples > 1:
        ks = sorted({2**power for power in range(samples.bit_length())} | {samples})
        counts = [(samples - p.verdicts.count("unscored"), p.verdicts.count("correct")) for p in graded]
        details["pass_at"] = {str(k): _accuracy([pass_at_k(n, right, min(k, n)) for n, right in counts]) for k in ks}
    judged = [
        (response.score, verdict == "correct")
        for prediction in graded
        for response, verdict in zip(prediction.decoded.responses, prediction.verdicts, strict=True)
        if response.score is not None and verdict != "unscored"
    ]
    area = auc([score for score, _ in judged], [right for _, right in judged])
    if area:
        details["judge_auc"] = asdict(area)
    return details


def _by_facet(graded: list[Prediction]) -> dict[str, Any]:
    """The accuracy or mean reward for each subject and each level, where there are several."""
    has_accuracy = all(prediction.verdict != "scored" for prediction in graded)

    def score(group: list[Prediction]) -> dict[str, Any]:
        if has_accuracy:
            return _accuracy([prediction.verdict == "correct" for prediction in group])
        reward = average(_earnings(group, _lowest(graded)))
        return {"reward": reward.mean, "reward_low": reward.low, "reward_high": reward.high, "n": reward.n}

    details = {}
    for facet in ("subject", "level"):
        groups = grouped_by(graded, facet)
        if len(groups) > 1:
            details[f"by_{facet}"] = {name or "(none)": score(group) for name, group in groups.items()}
    return details


def _lowest(predictions: Iterable[Prediction]) -> float:
    return min((prediction.earned for prediction in predictions), default=0.0)


def _earnings(predictions: Sequence[Prediction], floor: float) -> list[float]:
    """What each prediction earned, with `floor` for one that was not graded.

    An answer that was not graded earns no more than any that was, or a model would gain by never finishing.
    """
    return [floor if prediction.verdict in UNGRADED else prediction.earned for prediction in predictions]


def change_between(before: Sequence[Prediction], after: Sequence[Prediction]) -> Difference:
    """How much better `after` did than `before`. Both must hold the same problems, in the same order.

    A problem that is unscored in either is left out. With several tasks, each one's rewards count as shares of the
    range that they have here, so that none outweighs another by its scale.
    """
    scored = [place for place, p in enumerate(before) if "unscored" not in (p.verdict, after[place].verdict)]
    tasks = sorted({before[place].task for place in scored})
    earnings: tuple[list[float], list[float]] = [], []
    for task in tasks:
        sides = [[side[place] for place in scored if before[place].task == task] for side in (before, after)]
        both = [*sides[0], *sides[1]]
        floor, top = _lowest(both), max(prediction.earned for prediction in both)
        is_rescaled = len(tasks) > 1 and any(prediction.reward is not None for prediction in both)
        for found, side in zip(earnings, sides, strict=True):
            found += [_share(each, floor, top) if is_rescaled else each for each in _earnings(side, floor)]
    return paired_difference(*earnings)


def _share(reward: float, lowest: float, highest: float) -> float:
    return (reward - lowest) / ((highest - lowest) or 1)


def measure(summary: dict[str, Any]) -> str:
    """The name of the figure by which an evaluation counts. One of several tasks has only figures `by_source`."""
    return next(name for name in ("reward", "accuracy", "judge_score", "by_source") if name in summary)


def scores_in(name: str, summary: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The summaries that have a score, of the set `name` as a whole and of each of its sources as `NAME/SOURCE`."""
    parts = {f"{name}/{source}": part for source, part in summary.get("by_source", {}).items()}
    return parts if measure(summary) == "by_source" else {name: summary} | parts


def headline(summary: dict[str, Any]) -> float:
    """The value of the figure by which an evaluation of one task counts."""
    return float(summary[measure(summary)])


def headlines(summaries: Mapping[int, dict[str, Any]]) -> dict[int, float]:
    """The figures by which rounds are ranked. In all of them, an ungraded answer counts as the worst of any round."""
    if any(measure(summary) == "by_source" for summary in summaries.values()):
        return _over_sources({number: summary["by_source"] for number, summary in summaries.items()})
    floor = min((summary.get("lowest_reward", 0) for summary in summaries.values()), default=0)

    def lowered(summary: dict[str, Any]) -> float:
        ungraded = sum(summary.get("verdicts", {}).get(verdict, 0) for verdict in UNGRADED) / max(1, summary["n"])
        return float(headline(summary) + ungraded * (floor - summary.get("lowest_reward", 0)))

    return {number: lowered(summary) for number, summary in summaries.items() if summary["n"]}


def _over_sources(rounds: Mapping[int, dict[str, dict[str, Any]]]) -> dict[int, float]:
    """Each round's mean over the sources: of accuracy, or of reward as a share of its range over all these rounds."""
    shares = defaultdict(list)
    for source in sorted({name for sources in rounds.values() for name in sources}):
        own = {number: sources[source] for number, sources in rounds.items() if source in sources}
        rewarded = [summary for summary in own.values() if "reward" in summary]
        lowest = min((summary["lowest_reward"] for summary in rewarded), default=0)
        highest = max((summary["highest_reward"] for summary in rewarded), default=1)
        for number, figure in headlines(own).items():
            shares[number].append(_share(figure, lowest, highest))
    return {number: fmean(shares[number]) for number in rounds if number in shares}


def describe_score(summary: dict[str, Any]) -> str:
    """An evaluation's summary in one line: its score, its parts, and what got no score."""
    if "by_source" in summary and not {"reward", "accuracy", "judge_score"} & summary.keys():
        return "; ".join(f"{name}: {describe_score(part)}" for name, part in summary["by_source"].items())
    notes = [f"{name} {part['mean']:.3f}" for name, part in summary.get("parts", {}).items()]
    verdicts = summary.get("verdicts", {})
    # The means of parts leave out what is ungraded. Where all is, a score of 0 says nothing of the answers.
    named = UNGRADED if notes or verdicts.keys().isdisjoint(GRADED) else ()
    notes += [f"{count} {name.replace('_', ' ')}" for name, count in verdicts.items() if name in named]
    if unscored := verdicts.get("unscored"):
        notes.append(f"{unscored} unscored" + (f": {'; '.join(summary['unscored'])}" if "unscored" in summary else ""))
    return main_figure(summary) + (f" [{', '.join(notes)}]" if notes else "")


def main_figure(summary: dict[str, Any]) -> str:
    """The score of an evaluation of one task, with its interval, in words."""
    if summary.get("n") == 0:
        return "no score"
    if "reward" in summary:
        interval = " ({reward_low:.3f} to {reward_high:.3f})".format(**summary) if "reward_low" in summary else ""
        return f"mean reward {summary['reward']:.3f}{interval}"
    if "accuracy" in summary:
        return f"{summary['accuracy']:.1%} ({100 * summary['low']:.1f} to {100 * summary['high']:.1f})"
    return "judge's mean score {judge_score:.2f} ({low:.2f} to {high:.2f}), not an accuracy".format(**summary)
