"""Packing: sequences that share prefixes become one row, in which each shared token stands once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mcts_core.engine import Tokens, shared_length
from mcts_core.learning.examples import ExampleGroup


@dataclass(frozen=True, slots=True)
class Completion:
    """A sequence whose tokens from `start` on are scored, but for those at the `observed` places after `start`."""

    tokens: Tokens
    start: int
    observed: Sequence[int] = ()
    temperature: float = 1.0
    """What its logits are divided by."""

    @property
    def scored(self) -> Sequence[int]:
        """The places of the scored tokens."""
        skipped, places = set(self.observed), range(self.start, len(self.tokens))
        return [place for place in places if place - self.start not in skipped] if skipped else places


def completions(bundles: Sequence[ExampleGroup], temperature: float = 1.0) -> list[Completion]:
    """All chosen sides, then all rejected sides, then the traces, then the PTX traces. `temperature` is the traces'."""

    def after(context: Tokens, tokens: Tokens, observed: Sequence[int], temperature: float = 1.0) -> Completion:
        return Completion(context + tokens, len(context), observed, temperature)

    return [
        *(after(b.prompt + p.prefix, p.chosen, p.chosen_observed) for b in bundles for p in b.pairs),
        *(after(b.prompt + p.prefix, p.rejected, p.rejected_observed) for b in bundles for p in b.pairs),
        *(after(b.prompt + t.prefix, t.tokens, t.observed, temperature) for b in bundles for t in b.traces),
        *(after(b.prompt + t.prefix, t.tokens, t.observed) for b in bundles for t in b.ptx),
    ]


@dataclass(frozen=True, slots=True)
class Packed:
    """A prefix tree in depth-first order, so that token `i` sees token `j` exactly when `j <= i < ends[j]`."""

    tokens: Tokens
    positions: list[int]
    ends: list[int]
    places: list[list[int]]
    """For each sequence, where its tokens stand in the row."""


def pack(sequences: Sequence[Tokens]) -> Packed:
    """Sorted sequences visit their prefix tree depth first, so each need only be compared with the one before."""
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
        row.places[index], previous = path, sequence
    for place in path:
        row.ends[place] = len(row.tokens)
    return row


def cost(bundle: ExampleGroup, packed: bool = True) -> int:
    """The positions that a bundle takes in a forward pass."""
    sequences = sorted(completion.tokens for completion in completions([bundle]))
    if not packed:
        return len(sequences) * max(map(len, sequences), default=0)
    return sum(len(b) - shared_length(a, b) for a, b in zip([[], *sequences], sequences, strict=False))


def split(bundle: ExampleGroup, budget: int, packed: bool = True) -> list[ExampleGroup]:
    """Parts that fit the budget, or hold one example. Their losses add up to the whole's; shared text runs twice."""
    kind = next((name for name in ("traces", "pairs") if getattr(bundle, name)), "ptx")
    examples = getattr(bundle, kind)
    if len(examples) < 2 or cost(bundle, packed) <= budget:
        return [bundle]
    first = replace(bundle, **{kind: examples[: len(examples) // 2]})
    rest = ExampleGroup(bundle.problem, bundle.prompt, **{kind: examples[len(examples) // 2 :]})
    return split(first, budget, packed) + split(rest, budget, packed)


def plan_rows(costs: Sequence[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """For each rank, its rows as lists of indices into `costs`.

    Every rank gets the same number of rows, some perhaps empty, because ranks wait for each other in every pass.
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
