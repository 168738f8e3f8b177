"""What each setting changes. A setting says so where it is defined, and fingerprints, forks, sweeps and docs follow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

# The stages, and parts of them. Growing a `tree` is part of a round's `search`, and of an evaluation by search. Every
# evaluation does the work of `evaluate`; some also `sample`, and some `judge`.
Work = Literal["prepare", "warm_start", "search", "tree", "pairs", "train", "evaluate", "sample", "judge"]
Value = TypeVar("Value")


@dataclass(frozen=True)
class When:
    """A condition on the whole config, and the words that complete "is read only ...".

    Standing by itself on a setting, it holds for all of that setting's marks.
    """

    words: str
    holds: Callable[[Any], object]


class Changes:
    """Marks a setting with the work that it changes. A setting may have several marks, each with its own condition.

    `how` it does so:
    - `result`: work that is finished pins the setting.
    - `rounding`: a run may change it midway, but no fork, sweep or `eval` reuses work done with another value.
    - `speed`: it may change at any time. Only a sweep that varies it does the work again, since it compares speeds.

    With `for_good`, later rounds build on the value, so not even a fork can change it.
    """

    def __init__(
        self,
        *work: Work,
        when: When | None = None,
        how: Literal["result", "rounding", "speed"] = "result",
        for_good: bool = False,
    ) -> None:
        self.work, self.when, self.how, self.for_good = work, when, how, for_good


AS_ITS_SECTION = Changes()  # for a section that stands in two places, each of which has its own mark
WITH_WARM_START = When("with a warm start", lambda config: config.warm_start.problems)
_WITH_GOAL = When(
    "with a goal",
    lambda config: (
        config.warm_start.problems and (config.warm_start.stop_accuracy is not None or config.warm_start.seeks_best)
    ),
)

Free = Annotated[Value, Changes()]
Prepares = Annotated[Value, Changes("prepare", for_good=True)]
WarmStarts = Annotated[Value, Changes("warm_start", when=WITH_WARM_START, for_good=True)]
Searches = Annotated[Value, Changes("search")]
Grows = Annotated[Value, Changes("tree")]
Judges = Annotated[Value, AS_ITS_SECTION]
Selects = Annotated[Value, Changes("pairs")]
Trains = Annotated[Value, Changes("train")]
Optimizes = Annotated[Value, Changes("train"), Changes("warm_start", when=WITH_WARM_START)]
Grades = Annotated[Value, Changes("search", "evaluate"), Changes("warm_start", when=_WITH_GOAL)]
