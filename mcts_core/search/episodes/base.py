"""What the search needs to know of any episode, and the simplest one: a question with a single answer.

A place in an episode is given as `steps`, the nodes from the root down to it. What the model did not write stands in
observed nodes, whose `state` holds what is needed to come back to that place.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mcts_core.engine import Tokens
from mcts_core.errors import UserError
from mcts_core.grading.verdict import Written
from mcts_core.problems.types import Question
from mcts_core.search.tree import Ending, Node, tokens_of
from mcts_core.text.prompts import Prompter

Steps = Sequence[Node]


@dataclass
class Rollout:
    """One way from a place in a tree to an episode's end."""

    process: Any = None
    """What plays the other side, from when that is first needed. It has the state of the rollout's last step."""

    def leave(self) -> None:
        if self.process:
            self.process.close()
        self.process = None


def exchanges_in(steps: Steps) -> list[tuple[Tokens, Node]]:
    """Each finished turn of the model, with the observed node that answers it."""
    found, turn = list[tuple[Tokens, Node]](), list[int]()
    for step in steps:
        if not step.observed:
            turn += step.tokens
        elif step.state is not None:
            found.append((turn, step))
            turn = []
    return found


def open_turn(steps: Steps) -> Tokens:
    """What the model has written since anything answered it."""
    start = len(steps)
    while start and not steps[start - 1].observed:
        start -= 1
    return tokens_of(steps[start:])


class Episodes:
    """One problem's episodes. Here each is a single turn; subclasses have a program answer the model's turns."""

    repeats = True
    """Whether all episodes have one task and one prompt. Only then can one tree hold them."""
    gives_rewards = False
    """Whether an episode may come with a reward of its own."""
    takes_solutions = True
    """Whether a worked solution can be put into the prompt as a hint, or into the tree."""

    def __init__(self, prompter: Prompter, question: Question) -> None:
        self.prompter = prompter
        self.question = question
        """What the model is asked, with any tools, and whatever an environment adds."""
        self.counts = Counter[str]()
        """Turns, calls, replayed calls, and failures by kind."""

    @property
    def tool_use(self) -> dict[str, int]:
        """The counts that a tree stores."""
        return {}

    def prompt(self, hint: str = "") -> Tokens:
        """The ids that the model's first turn follows."""
        return self.prompter.prompt(self.question, hint)

    def room(self, steps: Steps, limit: int) -> int:
        """How many more tokens the model may write in its turn. `limit` is the room that the prompt leaves."""
        return limit - sum(len(step.tokens) for step in steps)

    def stop(self, steps: Steps) -> tuple[str, ...]:
        """The strings that end the model's turn."""
        return tuple(self.prompter.config.stop)

    def ending(self, steps: Steps, limit: int) -> Ending | None:
        """How the episode ends with the last of these steps, which the model has written. None if it goes on."""
        if self.prompter.is_finished(steps[-1].tokens):
            return "eos"
        return "length" if self.room(steps, limit) <= 0 else None

    def is_waiting(self, steps: Steps) -> bool:
        """Whether the model's turn is over, and has to be answered."""
        return False

    def goes_on(self, steps: Steps) -> bool:
        """Whether the episode goes on, where the engine has stopped at something that is no `ending`."""
        return self.is_waiting(steps)

    def can_branch_after(self, steps: Steps) -> bool:
        return True

    @contextmanager
    def rollout(self, steps: Steps) -> Iterator[Rollout]:
        """A context in which to go on from `steps`."""
        if not self.can_branch_after(steps):
            raise UserError("the environment forbids branching, and this search needs it; use `repair` or `sample`")
        rollout = Rollout()
        try:
            yield rollout
        finally:
            rollout.leave()

    async def answer(self, rollout: Rollout, steps: Steps, limit: int) -> Node:
        """The observed node that answers the turn which `steps` end with."""
        raise AssertionError("a plain question never waits for an answer")

    async def conclude(self, rollout: Rollout, steps: Steps, scored: bool) -> None:
        """Take from a finished rollout what `written` will need. `scored` says whether that is sure to be called."""

    async def written(self, steps: Steps) -> Written:
        """A finished episode, as a grader gets it."""
        response = tokens_of(steps)
        return Written(self.prompter.text(response), steps[-1].is_cut_off, response, steps[-1].count)

    async def apart(self, number: int) -> "Episodes":
        """The episodes for the rollout of this number. If they do not repeat, each has a start of its own."""
        return self

    def give_way(self) -> None:
        """Close the process that waits for the first rollout, where none will come."""

    async def erase(self) -> None:
        """End all processes, and remove their folders."""
