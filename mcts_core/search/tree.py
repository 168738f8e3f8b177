"""A search tree as it is stored. Pairs, advantages and traces are all views of it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from mcts_core.engine import Alternative, Tokens
from mcts_core.environment import Call
from mcts_core.grading.verdict import Verdict
from mcts_core.stretches import NEW_STRETCH

# How a path ends: with EOS, at a new question, at the limit on tokens or that on turns, because its rollouts all
# agreed, because an environment did not come back to the state that it had there, or because one failed.
Ending = Literal["eos", "stop", "length", "turns", "settled", "diverged", "lost"]
_IF_ANY = Field(exclude_if=lambda value: not value)


@dataclass(slots=True)
class Node:
    """A piece of a response: one reasoning step, the tokens between two forks, or what tools answered."""

    tokens: Tokens = field(default_factory=list)
    """Its token ids, exactly as they were sampled. The root has none."""
    logprobs: list[float] = field(default_factory=list)
    """The log-probability of each token, under the model that searched and at a temperature of 1."""
    text: str = ""
    """The tokens decoded, for people."""
    ending: Ending | None = None
    """How the response ends here, or None if it goes on."""
    temperature: float | None = None
    """The temperature that it was sampled at; 0 is greedy."""
    injected: bool = False
    """Whether it was copied from the reference solution."""
    count: int = 1
    """How many candidates this node stands for, merged duplicates included."""
    score: float | None = None
    """The judge's score; None if it has none to give."""
    unjudged: bool = False
    """Whether the judge should have scored this step and could not."""
    verdict: Verdict | None = None
    """The grader's verdict on the answer that ends here."""
    rollouts: list[bool] = field(default_factory=list)
    """Right or wrong, for each time that the `rollout` judge finished the answer from here."""
    value: float = 0.0
    """What the step is worth by itself: the judge's confidence, plus the outcome if it ends an answer."""
    prior: float = 1.0
    """P in PUCT: how likely the model was to take this step."""
    visits: int = 0
    """N in PUCT: how often the search passed through it, or how many answers do."""
    q: float = 0.0
    """Q in PUCT: what taking this step gains over its parent. Pairs are ranked by it."""
    v: float = 0.0
    """V in PUCT: the value backed up from the nodes below it."""
    id: int = 0
    """Its place in `Tree.nodes`."""
    parent: int | None = None
    """The parent's id. It is None for the root, and for a node that is not yet attached."""
    depth: int = 0
    """How many nodes lie between the root and its end, itself included."""
    children: list[int] = field(default_factory=list)
    """The children's ids, in the order that they were attached."""
    forced: bool = False
    """Whether its first token was chosen by the search, and not drawn from the model."""
    promise: float | None = None
    """For a forced node: the expected likelihood of its answer, as a share of the first answer's."""
    reward: float | None = None
    """The number that a user's grader gave the answer that ends here."""
    offshoots: list["Node"] = field(default_factory=list)
    """What else was sampled from its end, and is no child: rollouts, and samples that were cut short or merged."""
    alternatives: Annotated[list[list[Alternative]], Field(exclude=True)] = field(default_factory=list, compare=False)
    """The likeliest tokens at each position, if the strategy asked for them. They are not stored."""
    parts: Annotated[dict[str, float], Field(exclude_if=lambda parts: not parts)] = field(default_factory=dict)
    """The parts of its reward, by name."""
    observed: Annotated[bool, _IF_ANY] = False
    """Whether it holds what tools or an agent answered. The model did not write that, and is never trained on it."""
    calls: Annotated[list[Call], _IF_ANY] = field(default_factory=list)
    """For an observed node: the calls of the turn before it, each with its result."""
    lead: Annotated[list["Node"], _IF_ANY] = field(default_factory=list)
    """For a rollout that calls tools: its turns and results before this last one."""
    forced_text: Annotated[str, _IF_ANY] = ""
    """For a forced node: its first token decoded, for people."""
    state: Annotated[Any, Field(exclude=True)] = field(default=None, compare=False, repr=False)
    """For an observed node: what its episodes need to go on from here. It is not stored."""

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
        """Whether the token limit fell in the middle of what the model wrote. Such an answer is never imitated."""
        return self.ending == "length" and (not self.observed or self.is_agents_end)

    @property
    def is_agents_end(self) -> bool:
        """Whether this is an agent's outcome. That has no text, so two of them may differ though their tokens agree."""
        return self.tokens == [NEW_STRETCH]

    @property
    def earned(self) -> float:
        """The reward of the answer that ends here. Where the grader gave only a verdict, it is 1 or 0."""
        return float(self.verdict == "correct") if self.reward is None else self.reward


def tokens_of(steps: Iterable[Node]) -> Tokens:
    """The steps' tokens in one list."""
    tokens: Tokens = []
    for step in steps:
        tokens += step.tokens
    return tokens


@dataclass(frozen=True, slots=True)
class Commit:
    """One decision of a search: the child that it chose to go on from, and how all children stood then."""

    node: int
    """The id of the node whose children were compared."""
    child: int
    """The id of the chosen child."""
    visits: list[int]
    """Each child's N."""
    q: list[float]
    """Each child's Q."""
    v: list[float]
    """Each child's V."""
    probabilities: list[float]
    """The chance that each child had of being chosen."""


@dataclass(slots=True)
class Tree:
    """All that was sampled for one problem. Each path from the root to a leaf is one answer."""

    problem: str
    """The problem's key."""
    prompt: Tokens
    """The token ids that every response follows."""
    question: str = ""
    """The question as text, for people."""
    answer: str = ""
    """The right answer, for people. A search for evaluation has none."""
    hint: str = ""
    """The beginning of the reference solution, if the prompt holds it."""
    sampled_tokens: int = 0
    """How many tokens were sampled for this tree, rollouts and discarded text included."""
    nodes: list[Node] = field(default_factory=lambda: [Node()])
    """All nodes, by id. The first is the root."""
    commits: list[Commit] = field(default_factory=list)
    """The decisions that lead from the root to the answer that the search settled on."""
    unhinted: "Tree | None" = None
    """The search that failed before this one was given its hint."""
    tool_use: Annotated[dict[str, int], _IF_ANY] = field(default_factory=dict)
    """Counts of turns, calls, replayed calls, and failures by kind."""
    origin: Annotated[str, _IF_ANY] = ""
    """The name of the problem's source."""
    task: Annotated[str, _IF_ANY] = ""
    """The same, if that source has settings of its own. Rewards can be compared only within one task."""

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
        """Add `child` to the tree below `parent`, and return it."""
        child.id = len(self.nodes)
        child.parent = parent.id
        child.depth = parent.depth + 1
        parent.children.append(child.id)
        self.nodes.append(child)
        return child

    def split(self, node: Node, length: int, decode: Callable[[Tokens], str]) -> Node:
        """The node that ends `length` tokens into the response through `node`.

        If that place lies inside a node, the node is cut in two there, so that a branch can be attached.
        """
        steps = [self.root, *self.path(node)]
        while length > len(steps[0].tokens):
            length -= len(steps.pop(0).tokens)
        tail = steps[0]
        if length == len(tail.tokens):
            return tail
        # The tail stays the same node, so that whoever holds a leaf still holds it.
        assert tail.parent is not None
        head = Node(tail.tokens[:length], tail.logprobs[:length], decode(tail.tokens[:length]))
        head.temperature = tail.temperature
        head.injected = tail.injected
        head.count = tail.count
        head.observed = tail.observed
        head.forced_text, tail.forced_text = tail.forced_text, ""
        head.forced = tail.forced
        head.promise = tail.promise
        head.alternatives = tail.alternatives[:length]
        head.id = len(self.nodes)
        head.parent = tail.parent
        head.depth = tail.depth
        head.children = [tail.id]
        siblings = self.nodes[tail.parent].children
        siblings[siblings.index(tail.id)] = head.id
        self.nodes.append(head)
        tail.tokens, tail.logprobs = tail.tokens[length:], tail.logprobs[length:]
        tail.alternatives = tail.alternatives[length:]
        tail.text = decode(tail.tokens)
        tail.parent = head.id
        tail.forced = False
        tail.promise = None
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
        """The tokens from the root to the end of `node`, without the prompt."""
        return tokens_of(self.path(node))

    def copied(self, node: Node) -> bool:
        """Whether a step on the way to `node` was injected, and not also sampled."""
        return any(step.injected and step.count == 1 for step in self.path(node))

    def subtree(self, node: Node) -> Iterator[Node]:
        """`node` and all nodes below it, each before its children."""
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
        """The reward of every answer reached through `node`. Where the grader gives only a verdict, it is 1 or 0."""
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

    @property
    def first_answer(self) -> Node | None:
        """The leaf of the answer that the model gave first, before the search had any say."""
        return next((leaf for leaf in self.leaves() if not self.copied(leaf)), None)

    def text(self, node: Node) -> str:
        """The response up to the end of `node`."""
        return "".join(step.text for step in self.path(node))

    def leads_right(self, node: Node) -> bool | None:
        """Whether a right answer is known to follow `node`, or None if no scored answer follows it.

        A step from the reference solution always counts as leading right.
        """
        outcomes = self.outcomes(node)
        return node.injected or (any(outcomes) if outcomes else None)
