"""Graded predictions, and the figures drawn from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from pydantic import Field

from mcts_core.evaluation.decoding import Decoded, Response
from mcts_core.evaluation.health import is_looping
from mcts_core.evaluation.statistics import Difference, auc, average, paired_difference, pass_at_k, proportion
from mcts_core.grading.verdict import UNGRADED, Verdict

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
    `judge_score` instead.
    """
    verdicts = Counter(prediction.verdict for prediction in predictions if prediction.verdicts)
    if verdicts:
        graded = [prediction for prediction in predictions if prediction.verdict not in (None, "unscored")]
        summary = {"n": len(graded), "verdicts": dict(verdicts)} | _rewards(graded) | _by_facet(graded)
        summary |= {} if verdicts["scored"] else _right_answers(graded)
        causes = Counter(prediction.cause for prediction in predictions if prediction.cause)
        if causes:
            summary["unscored"] = dict(causes)
    else:
        score = average([p.merit for p in predictions if p.merit is not None])
        summary = {"judge_score": score.mean, "low": score.low, "high": score.high, "n": score.n}
    count = max(1, len(predictions))
    return summary | {
        "tokens": sum(prediction.decoded.spent for prediction in predictions),
        "length": sum(prediction.response.length for prediction in predictions) / count,
        "cut_off_rate": sum(prediction.response.cut_off for prediction in predictions) / count,
        "looping_rate": sum(is_looping(p.response.text, p.response.cut_off) for p in predictions) / count,
    }


def _rewards(graded: list[Prediction]) -> dict[str, Any]:
    """The mean reward with its interval, and the same for each of its parts, where a grader gave numbers."""
    details: dict[str, Any] = {}
    if any(prediction.reward is not None for prediction in graded):
        details["lowest_reward"] = _lowest(graded)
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
        groups = defaultdict(list)
        for prediction in graded:
            groups[getattr(prediction, facet)].append(prediction)
        if len(groups) > 1:
            details[f"by_{facet}"] = {name or "(none)": score(group) for name, group in sorted(groups.items())}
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

    A problem that is unscored in either is left out.
    """
    scored = [place for place, p in enumerate(before) if "unscored" not in (p.verdict, after[place].verdict)]
    before, after = [before[place] for place in scored], [after[place] for place in scored]
    floor = _lowest([*before, *after])
    return paired_difference(_earnings(before, floor), _earnings(after, floor))


def measure(summary: dict[str, Any]) -> str:
    """The name of the figure by which an evaluation counts."""
    return next(name for name in ("reward", "accuracy", "judge_score") if name in summary)


def headline(summary: dict[str, Any]) -> float:
    """The value of the figure by which an evaluation counts."""
    return float(summary[measure(summary)])


def headlines(summaries: Mapping[int, dict[str, Any]]) -> dict[int, float]:
    """The figures by which rounds are ranked. In all of them, an ungraded answer counts as the worst of any round."""
    floor = min((summary.get("lowest_reward", 0) for summary in summaries.values()), default=0)

    def lowered(summary: dict[str, Any]) -> float:
        ungraded = sum(summary.get("verdicts", {}).get(verdict, 0) for verdict in UNGRADED) / max(1, summary["n"])
        return float(headline(summary) + ungraded * (floor - summary.get("lowest_reward", 0)))

    return {number: lowered(summary) for number, summary in summaries.items() if summary["n"]}
