"""Whether a model can learn from some problems, told from a few samples of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from mcts_core.evaluation.summary import Prediction

ENOUGH_MIXED = 0.1
LITTLE_LEFT = 0.9
MANY_CUT_OFF = 0.3


@dataclass(frozen=True)
class Preview:
    """What a few samples of each problem show about how much a model could learn from those problems."""

    problems: int
    samples: int
    """How many samples each problem got."""
    pass_at_1: float | None
    """The mean share of a problem's samples that are right. It is None where rewards have no threshold."""
    pass_at_k: float | None
    """The share of problems with any right sample. It is None where `pass_at_1` is."""
    mixed: float
    """The share of problems whose samples differ: some are right and some not, or their rewards are unequal."""
    cut_off: float
    """The share of samples that reached the limit on length."""
    reward: float | None = None
    """The mean reward of a sample, where there are rewards."""
    best_reward: float | None = None
    """The mean reward of each problem's best sample."""
    unscored: int = 0
    """How many samples got no score, and are left out."""

    @property
    def promising(self) -> bool:
        """Whether enough problems are mixed for training to have something to learn from."""
        return self.mixed >= ENOUGH_MIXED

    @property
    def advice(self) -> str:
        """A message for the user: whether there is enough to learn from, and if not, what to change."""
        if self.promising:
            return "There is enough to learn from: the model gets many problems right only some of the time."
        if self.unscored == self.problems * self.samples:
            return "No answer got a score. Try the reward on a stored response, with `mcts-dpo grade`."
        if (self.pass_at_1 or 0) > LITTLE_LEFT:
            return "There is too little to learn from: the model already solves these. Give it harder problems."
        if self.cut_off > MANY_CUT_OFF:
            return (
                f"There is too little to learn from: {self.cut_off:.0%} of the answers were cut off. Raise "
                "prompt.response_tokens, or show the form of an answer with prompt.examples or a warm start."
            )
        if self.pass_at_1 is None:
            return (
                "There is too little to learn from: the answers to a problem seldom differ in reward. If that reward "
                "is high, give it harder problems; if it is low, a warm start (warm_start.problems) or partial credit."
            )
        return (
            "There is too little to learn from: the model seldom finds a right answer that it does not always find. "
            "Warm-start it on worked solutions (warm_start.problems), add easier problems, or take a larger model."
        )


def _scored(prediction: Prediction) -> list[tuple[bool, float]]:
    """For each sample that got a score, whether it is right, and what it earned."""
    rewards = prediction.rewards or [prediction.reward] * len(prediction.verdicts)
    return [
        (verdict == "correct", float(verdict == "correct") if reward is None else reward)
        for verdict, reward in zip(prediction.verdicts, rewards, strict=True)
        if verdict != "unscored"
    ]


def preview_of(predictions: Sequence[Prediction]) -> Preview:
    """Sum up graded samples, with one prediction for each problem."""
    scored = list(filter(None, map(_scored, predictions)))
    shares = [fmean(is_right for is_right, _ in samples) for samples in scored]
    earned = [[reward for _, reward in samples] for samples in scored]
    has_accuracy = scored and not any("scored" in prediction.verdicts for prediction in predictions)
    has_rewards = scored and any(p.rewards or p.reward is not None for p in predictions)
    return Preview(
        problems=len(predictions),
        samples=len(predictions[0].verdicts),
        pass_at_1=fmean(shares) if has_accuracy else None,
        pass_at_k=fmean(share > 0 for share in shares) if has_accuracy else None,
        mixed=sum(len(set(rewards)) > 1 for rewards in earned) / max(1, len(earned)),
        cut_off=fmean(response.cut_off for prediction in predictions for response in prediction.decoded.responses),
        reward=fmean(map(fmean, earned)) if has_rewards else None,
        best_reward=fmean(map(max, earned)) if has_rewards else None,
        unscored=sum(prediction.verdicts.count("unscored") for prediction in predictions),
    )
