"""A search tree as it is stored. Pairs, advantages and traces are all views of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from mcts_core.engine import Alternative, Tokens
from mcts_core.environment import Call
from mcts_core.grading.verdict import Verdict

# How a path ends: with EOS, at a new question, at the limit on tokens or that on turns, because its rollouts all
# agreed, because an environment did not come back to the state that it had there, or because one failed.
Ending = Literal["eos", "stop", "length", "turns", "settled", "diverged", "lost"]
_IF_ANY = Field(exclude_if=lambda value: not value)


@dataclass(slots=True)
class Node:
    """One step, or the tokens between two forks. `visits`, `q` and `v` are N, Q and V when the search ended."""

    tokens: Tokens = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    ending: Ending | None = None
    temperature: float | None = None
    injected: bool = False
    count: int = 1
    """How many candidates this node stands for, merged duplicates included."""
    score: float | None = None
    """The judge's score; None if it has none to give."""
    unjudged: bool = False
    """The judge should have scored this step and could not."""
    verdict: Verdict | None = None
    rollouts: list[bool] = field(default_factory=list)
    value: float = 0.0
    prior: float = 1.0
    visits: int = 0
    q: float = 0.0
    v: float = 0.0
    id: int = 0
    parent: int | None = None
    depth: int = 0
    children: list[int] = field(default_factory=list)
    forced: bool = False
    """Its first token was chosen by the search, and not drawn from the model."""
    promise: float | None = None
    """Why it was: the estimated likelihood of the answer that it would begin, as a share of the first answer's."""
    reward: float | None = None
    """The number that a user's grader gave the answer that ends here."""
    offshoots: list["Node"] = field(default_factory=list)
    """What else was sampled from its end, and is no child: rollouts, and samples that were cut short or merged."""
    alternatives: Annotated[list[list[Alternative]], Field(exclude=True)] = field(default_factory=list, compare=False)
    """The likeliest tokens at each position, if the strategy asked for them. They are not stored."""
    parts: Annotated[dict[str, float], Field(exclude_if=lambda parts: not parts)] = field(default_factory=dict)
    """The parts of its reward, by name."""
    observed: Annotated[bool, _IF_ANY] = False
    """It holds what tools answered. The model did not write it, and is never trained on it."""
    calls: Annotated[list[Call], _IF_ANY] = field(default_factory=list)
    """Those of the turn before it, each with its result."""
    lead: Annotated[list["Node"], _IF_ANY] = field(default_factory=list)
    """For a rollout that calls tools: its turns and results before this last one."""

    @property
    def is_scored(self) -> bool:
        """Whether an answer ends here that counts for or against the model."""
        return self.verdict not in (None, "unscored")

    @property
    def is_cut_off(self) -> bool:
        """Whether a limit on tokens or turns has ended the answer here."""
        return self.ending in ("length", "turns")

    @property
    def is_broken_off(self) -> bool:
        """Whether that was in the middle of what the model wrote. Such an answer is never imitated."""
        return self.ending == "length" and not self.observed

    @property
    def earned(self) -> float:
        return float(self.verdict == "correct") if self.reward is None else self.reward


@dataclass(frozen=True, slots=True)
class Commit:
    """A node's children as they stood when one of them was committed."""

    node: int
    child: int
    visits: list[int]
    q: list[float]
    v: list[float]
    probabilities: list[float]


@dataclass(slots=True)
class Tree:
    problem: str
    prompt: Tokens
    question: str = ""
    answer: str = ""
    hint: str = ""
    sampled_tokens: int = 0
    """All that was sampled for this tree, rollouts and discarded text included."""
    nodes: list[Node] = field(default_factory=lambda: [Node()])
    commits: list[Commit] = field(default_factory=list)
    unhinted: "Tree | None" = None
    """The search that failed before this one was given its hint."""
    tool_use: Annotated[dict[str, int], _IF_ANY] = field(default_factory=dict)
    """Counts of turns, calls, replayed calls, and failures by kind."""

    @property
    def root(self) -> Node:
        return self.nodes[0]

    @property
    def final(self) -> Node:
        """The end of the committed path."""
        return self.nodes[self.commits[-1].child] if self.commits else self.root

    @property
    def solved(self) -> bool:
        """Whether the model itself reached a right answer anywhere."""
        right = (node for node in self.nodes if node.verdict == "correct" and not node.is_broken_off)
        return any(any(node.rollouts) for node in self.nodes) or not all(map(self.copied, right))

    @property
    def open_rewards(self) -> list[float]:
        """The rewards of its answers that no threshold has made right or wrong."""
        return [each.earned for node in self.nodes for each in (node, *node.offshoots) if each.verdict == "scored"]

    def attach(self, parent: Node, child: Node) -> Node:
        child.id, child.parent, child.depth = len(self.nodes), parent.id, parent.depth + 1
        parent.children.append(child.id)
        self.nodes.append(child)
        return child

    def split(self, node: Node, length: int, decode: Callable[[Tokens], str]) -> Node:
        """The node that ends after `length` tokens of the response through `node`, made by a cut if there is none."""
        steps = [self.root, *self.path(node)]
        while length > len(steps[0].tokens):
            length -= len(steps.pop(0).tokens)
        tail = steps[0]
        if length == len(tail.tokens):
            return tail
        # The tail stays the same node, so that whoever holds a leaf still holds it.
        assert tail.parent is not None
        head = Node(tail.tokens[:length], tail.logprobs[:length], decode(tail.tokens[:length]))
        head.temperature, head.injected, head.count = tail.temperature, tail.injected, tail.count
        head.observed = tail.observed
        head.forced, head.promise, head.alternatives = tail.forced, tail.promise, tail.alternatives[:length]
        head.id, head.parent, head.depth, head.children = len(self.nodes), tail.parent, tail.depth, [tail.id]
        siblings = self.nodes[tail.parent].children
        siblings[siblings.index(tail.id)] = head.id
        self.nodes.append(head)
        tail.tokens, tail.logprobs = tail.tokens[length:], tail.logprobs[length:]
        tail.alternatives = tail.alternatives[length:]
        tail.text, tail.parent, tail.forced, tail.promise = decode(tail.tokens), head.id, False, None
        for below in self.subtree(tail):
            below.depth += 1
        return head

    def children(self, node: Node) -> list[Node]:
        return [self.nodes[child] for child in node.children]

    def path(self, node: Node) -> list[Node]:
        """The steps from the root's child down to `node`."""
        steps = []
        while node.parent is not None:
            steps.append(node)
            node = self.nodes[node.parent]
        return steps[::-1]

    def response(self, node: Node) -> Tokens:
        return [token for step in self.path(node) for token in step.tokens]

    def copied(self, node: Node) -> bool:
        """Whether a step on the way to `node` was injected, and not also sampled."""
        return any(step.injected and step.count == 1 for step in self.path(node))

    def subtree(self, node: Node) -> Iterator[Node]:
        stack = [node]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(self.children(node))

    def outcomes(self, node: Node) -> list[bool]:
        """Right or wrong, for every answer reached through `node`, by search or by rollout."""
        results: list[bool] = []
        for step in self.subtree(node):
            results += [step.verdict == "correct"] * step.count if step.is_scored else step.rollouts
        return results

    def rewards(self, node: Node) -> list[float]:
        """The reward of each of those answers. Where the grader gives only a verdict, it is 1 or 0."""
        results: list[float] = []
        for step in self.subtree(node):
            if step.is_scored:
                results += [step.earned] * step.count
            else:
                results += [rollout.earned for rollout in step.offshoots if rollout.is_scored] or step.rollouts
        return results

    def is_unscored(self, node: Node) -> bool:
        """Whether answers follow `node`, and none of them counts for or against it."""
        verdicts = {each.verdict for step in self.subtree(node) for each in (step, *step.offshoots)}
        return verdicts - {None} == {"unscored"}

    def leaves(self) -> list[Node]:
        """The nodes that end an answer."""
        return [node for node in self.nodes[1:] if node.ending not in (None, "settled")]

    def text(self, node: Node) -> str:
        """The response up to the end of `node`."""
        return "".join(step.text for step in self.path(node))

    def leads_right(self, node: Node) -> bool | None:
        """Whether a right answer is known to follow `node`; None if no answer is."""
        outcomes = self.outcomes(node)
        return node.injected or (any(outcomes) if outcomes else None)
