"""The one gate that keeps held-out problems out of whatever a model is trained on or shown.

A run's own training problems pass the same `HeldOut` index when they are frozen, and so do the warm start's.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from mcts_core.learning.examples import ExampleGroup
from mcts_core.problems.overlap import BATCH, HeldOut
from mcts_core.problems.types import Problem, Question, normalise
from mcts_core.text.prompts import Prompter, with_choices

REASON = "held_out_problem"
_SLOT = "\ue000"  # stands in for the question, to show what the template puts around it
_CLAUSE_END = re.compile(r"(?<=[:.?!]) ")
MOST_CLAUSES = 12  # of a line that are tried as a question; a longer question is found by its words


class Gate:
    """Finds the examples and texts that ask a validation or test question.

    It reads what the model would read, so it needs to know nothing of the form that the text came in.
    """

    def __init__(self, held_out: Sequence[Problem], prompter: Prompter, near_match: float) -> None:
        self.prompter = prompter
        self._index = HeldOut(held_out, near_match)
        self._questions = {normalise(with_choices(problem.without_labels())) for problem in held_out} - {""}
        blanks = {Question("", problem.kind, _SLOT, instruction=problem.instruction) for problem in held_out}
        frames = (prompter.decode(prompter.prompt(blank)) for blank in blanks)
        self._frame = {line.strip() for frame in frames for line in frame.splitlines()}
        self._around = next((line.split(_SLOT) for line in self._frame if _SLOT in line), ["", ""])

    def admitted(self, groups: Iterable[ExampleGroup], dropped: Counter[str]) -> Iterator[ExampleGroup]:
        """The groups that ask no held-out question. The examples of the others are counted in `dropped`."""
        remaining = iter(groups)
        while batch := list(islice(remaining, BATCH)):
            for group, held in zip(batch, self.holds_out(list(map(self._asked, batch))), strict=True):
                if held:
                    dropped[REASON] += group.size
                else:
                    yield group

    def holds_out(self, texts: Sequence[str]) -> list[bool]:
        """For each text, whether it is a held-out question, is nearly one, or has one inside it."""
        matches = self._index.matches([Problem(question=text) for text in texts])
        return [
            bool(match) or not self._questions.isdisjoint(map(normalise, _parts(text)))
            for text, match in zip(texts, matches, strict=True)
        ]

    def _asked(self, group: ExampleGroup) -> str:
        """What comes before the group's last reply, without the run's own template, instruction and examples."""
        context = group.prompt + max((trace.prefix for trace in group.traces), key=len, default=[])
        lines = (line.strip() for line in self.prompter.decode(context).splitlines())
        before, after = self._around
        return "\n".join(line.removeprefix(before).removesuffix(after) for line in lines if line not in self._frame)


def _parts(text: str) -> Iterator[str]:
    """The parts of a text that could be a whole question: the text itself, and each run of clauses in a line.

    A question that is too short to be known by its words is looked for among these.
    """
    yield text
    for line in text.splitlines():
        clauses = _CLAUSE_END.split(line)
        for start in range(len(clauses)):
            for end in range(start + 1, min(start + MOST_CLAUSES, len(clauses)) + 1):
                part = " ".join(clauses[start:end])
                yield part
                yield part.rstrip(".?!= ")
