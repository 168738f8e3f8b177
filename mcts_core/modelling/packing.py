"""Packing: sequences that share prefixes become one row, in which each shared token stands once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mcts_core.engine import Tokens, shared_length
from mcts_core.learning.examples import ExampleGroup
from mcts_core.stretches import NEW_STRETCH, stretches_of


@dataclass(frozen=True, slots=True)
class Completion:
    """A sequence to run through the model, and which of its tokens are scored."""

    tokens: Tokens
    start: int
    """The place of the first token after the context. Tokens from there on are scored."""
    observed: Sequence[int] = ()
    """The places, counted from `start`, of what tools answered. Those tokens are not scored."""
    temperature: float = 1.0
    """What its logits are divided by."""

    @property
    def scored(self) -> Sequence[int]:
        """The places of the scored tokens."""
        skipped = set(self.observed)
        places = range(self.start, len(self.tokens))
        return [place for place in places if place - self.start not in skipped] if skipped else places

    def stretches(self) -> list["Completion"]:
        """The sequences that the model has to run: each stretch that has scored tokens, up to the last of them."""
        if NEW_STRETCH not in self.tokens:
            return [self]
        scored, found, offset = set(self.scored), list[Completion](), 0
        for tokens in stretches_of(self.tokens):
            if own := [place for place in range(len(tokens)) if offset + place in scored]:
                observed = [place - own[0] for place in range(own[0], own[-1]) if offset + place not in scored]
                found.append(Completion(tokens[: own[-1] + 1], own[0], observed, self.temperature))
            offset += len(tokens) + 1
        return found


def completions(groups: Sequence[ExampleGroup], temperature: float = 1.0) -> list[Completion]:
    """The sequences to score for the groups' examples, in the order that `Batch` expects.

    That is all chosen sides, then all rejected sides, then the traces, then the PTX traces. `temperature` applies to
    the traces alone.
    """

    def after(context: Tokens, tokens: Tokens, observed: Sequence[int], temperature: float = 1.0) -> Completion:
        return Completion(context + tokens, len(context), observed, temperature)

    return [
        *(after(g.prompt + p.prefix, p.chosen, p.chosen_observed) for g in groups for p in g.pairs),
        *(after(g.prompt + p.prefix, p.rejected, p.rejected_observed) for g in groups for p in g.pairs),
        *(after(g.prompt + t.prefix, t.tokens, t.observed, temperature) for g in groups for t in g.traces),
        *(after(g.prompt + t.prefix, t.tokens, t.observed) for g in groups for t in g.lessons),
    ]


@dataclass(frozen=True, slots=True)
class Packed:
    """Several sequences as one row, which holds their prefix tree in depth-first order.

    Token `i` sees token `j` exactly when `j <= i < ends[j]`.
    """

    tokens: Tokens
    positions: list[int]
    """Each token's position in its own sequences."""
    ends: list[int]
    """For each token, the place in the row just past its last descendant."""
    places: list[list[int]]
    """For each sequence, where its tokens stand in the row."""


def pack(sequences: Sequence[Tokens]) -> Packed:
    """Pack sequences into one row, in which each shared prefix stands once.

    Sorted sequences visit their prefix tree depth first, so each need only be compared with the one before.
    """
    row = Packed([], [], [], [[] for _ in sequences])
    previous: Tokens = []
    path: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        for place in path[shared:]:
            row.ends[place] = len(row.tokens)
        added = len(sequence) - shared
        path = path[:shared] + list(range(len(row.tokens), len(row.tokens) + added))
        row.tokens.extend(sequence[shared:])
        row.positions.extend(range(shared, len(sequence)))
        row.ends.extend([0] * added)
        row.places[index] = path
        previous = sequence
    for place in path:
        row.ends[place] = len(row.tokens)
    return row


def cost(group: ExampleGroup, packed: bool = True) -> int:
    """How many positions a group takes in a forward pass, packed or padded."""
    sequences = sorted(part.tokens for completion in completions([group]) for part in completion.stretches())
    if not packed:
        return len(sequences) * max(map(len, sequences), default=0)
    return sum(len(b) - shared_length(a, b) for a, b in zip([[], *sequences], sequences, strict=False))


def split(group: ExampleGroup, budget: int, packed: bool = True) -> list[ExampleGroup]:
    """Split a group into parts that each fit `budget` positions, or hold one example.

    The parts' losses add up to the whole's. Text that they share runs once for each part.
    """
    kind = next((name for name in ("traces", "pairs") if getattr(group, name)), "lessons")
    examples = getattr(group, kind)
    if len(examples) < 2 or cost(group, packed) <= budget:
        return [group]
    first = replace(group, **{kind: examples[: len(examples) // 2]})
    rest = ExampleGroup(group.problem, group.prompt, **{kind: examples[len(examples) // 2 :]})
    return split(first, budget, packed) + split(rest, budget, packed)


def plan_rows(costs: Sequence[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """Share items of the given costs among rows of `budget` positions, and the rows among the ranks.

    Returns each rank's rows, as lists of indices into `costs`. Every rank gets the same number of rows, some perhaps
    empty, because ranks wait for each other in every pass.
    """
    largest_first = sorted(range(len(costs)), key=lambda index: -costs[index])
    per_rank = max(1, -(-sum(min(cost, budget) for cost in costs) // (budget * ranks)))
    rows: list[list[int]] = [[] for _ in range(per_rank * ranks)]
    loads = [0] * len(rows)
    for index in largest_first:
        lightest = loads.index(min(loads))
        if rows[lightest] and loads[lightest] + costs[index] > budget:
            lightest = len(rows)
            rows += [[] for _ in range(ranks)]
            loads += [0] * ranks
        rows[lightest].append(index)
        loads[lightest] += costs[index]
    # Rows that run at the same moment should take about as long.
    ordered = [rows[i] for i in sorted(range(len(rows)), key=lambda i: -loads[i])]
    return [ordered[rank::ranks] for rank in range(ranks)]
