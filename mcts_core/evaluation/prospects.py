"""Whether a model can learn from some problems, told from a few samples of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from mcts_core.evaluation.summary import Prediction

ENOUGH_MIXED = 0.1
LITTLE_LEFT = 0.9
MANY_CUT_OFF = 0.3


@dataclass(frozen=True)
class Prospects:
    """Shares of the problems. One is `mixed` if some of its samples are right and some are not."""

    problems: int
    samples: int
    pass_at_1: float
    pass_at_k: float
    mixed: float
    cut_off: float
    """The share of samples that reached the limit on length."""

    @property
    def promising(self) -> bool:
        return self.mixed >= ENOUGH_MIXED

    @property
    def advice(self) -> str:
        if self.promising:
            return "There is enough to learn from: the model gets many problems right only some of the time."
        if self.pass_at_1 > LITTLE_LEFT:
            return "There is too little to learn from: the model already solves these. Give it harder problems."
        if self.cut_off > MANY_CUT_OFF:
            return (
                f"There is too little to learn from: {self.cut_off:.0%} of the answers were cut off. Raise "
                "prompt.response_tokens, or show the form of an answer with prompt.examples or a warm start."
            )
        return (
            "There is too little to learn from: the model seldom finds a right answer that it does not always find. "
            "Warm-start it on worked solutions (warm_start.problems), add easier problems, or take a larger model."
        )


def prospects(predictions: Sequence[Prediction]) -> Prospects:
    shares = [fmean(verdict == "correct" for verdict in prediction.verdicts) for prediction in predictions]
    return Prospects(
        problems=len(predictions),
        samples=len(predictions[0].verdicts),
        pass_at_1=fmean(shares),
        pass_at_k=fmean(share > 0 for share in shares),
        mixed=fmean(0 < share < 1 for share in shares),
        cut_off=fmean(response.cut_off for prediction in predictions for response in prediction.decoded.responses),
    )
