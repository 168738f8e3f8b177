"""A run's answers, one at a time, with what became of each in training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from infra.runs.manifest import EXAMPLES
from infra.runs.record import RunRecord
from mcts_core.learning.examples import ExampleGroup
from mcts_core.search.tree import Node, Tree

SEARCH = "search"  # stands in place of a set's name, for the answers of a round's search
# What training did with a stretch of an answer: made it likelier or less likely, or set it against another.
Use = Literal["reinforced", "discouraged", "chosen", "rejected"]


@dataclass(frozen=True)
class Answer:
    """One whole answer of the model."""

    round: int
    set: str
    """`search`, or the name of the set that it was evaluated on."""
    source: str
    problem: str
    """The problem's key."""
    question: str
    text: str
    verdict: str | None
    reward: float | None
    parts: dict[str, float]
    """The parts of the reward, by name."""
    cut_off: bool
    first: bool
    """Whether it was the model's first answer to the problem in that round."""
    trained: Use | None


def examples_of(record: RunRecord, number: int) -> dict[str, ExampleGroup]:
    """What a round trains on, by problem. It is empty until the round has made its examples."""
    made = record.get(number, "pairs")
    return {group.problem: group for group in record.read(ExampleGroup, made, EXAMPLES)} if made else {}


def uses_of(tree: Tree, group: ExampleGroup | None) -> dict[int, Use]:
    """What training did with each of a tree's nodes, by id. It goes by the stored examples, and runs no one's rule."""
    stretches: list[tuple[list[int], list[int], Use]] = []
    for pair in group.pairs if group else ():
        stretches += [(pair.prefix, pair.chosen, "chosen"), (pair.prefix, pair.rejected, "rejected")]
    for trace in group.traces if group else ():
        if trace.weight:
            stretches.append((trace.prefix, trace.tokens, "reinforced" if trace.weight > 0 else "discouraged"))
    uses: dict[int, Use] = {}
    for node in tree.nodes[1:] if stretches else ():
        response = tree.response(node)
        for prefix, tokens, use in stretches:
            if _overlaps(node, response, len(prefix), prefix + tokens):
                uses[node.id] = use
    return uses


def _overlaps(node: Node, response: list[int], start: int, example: list[int]) -> bool:
    """Whether a node, with which `response` ends, holds any of an example's scored tokens. Those begin at `start`."""
    length = min(len(response), len(example))
    is_on_the_way = response[:length] == example[:length] and not (node.ending and len(example) > len(response))
    return is_on_the_way and not node.observed and max(start, len(response) - len(node.tokens)) < length


def searched_answers(record: RunRecord, number: int) -> Iterator[Answer]:
    """The answers in a round's trees."""
    examples = examples_of(record, number)
    for tree in record.trees(number):
        uses, first = uses_of(tree, examples.get(tree.problem)), tree.first_answer
        for leaf in tree.leaves():
            written = next((step for step in reversed(tree.path(leaf)) if not step.observed), leaf)
            yield Answer(
                *(number, SEARCH, tree.origin, tree.problem, tree.question, tree.text(leaf)),
                *(leaf.verdict, leaf.reward, leaf.parts, leaf.is_cut_off, leaf is first, uses.get(written.id)),
            )


def evaluated_answers(record: RunRecord, number: int, name: str, stage: str) -> Iterator[Answer]:
    """The answers that a round's model gave on the set `name`, as the stage `stage` has stored them."""
    for each in record.predictions(number, stage):
        yield Answer(
            *(number, name, each.origin, each.problem, each.question, each.response.text),
            *(each.verdict, each.reward, each.parts, each.response.cut_off, True, None),
        )
