"""What a grader can say. Only `correct` counts as right; the others say why not."""

from typing import Literal, NamedTuple

Verdict = Literal["correct", "wrong", "no_answer", "cut_off", "timeout"]
UNGRADED = ("no_answer", "cut_off", "timeout")


def verdict_of(right: bool) -> Verdict:
    return "correct" if right else "wrong"


class Grade(NamedTuple):
    verdict: Verdict
    reward: float | None = None
    """From a user's grader, which may rank answers more finely than right and wrong."""
