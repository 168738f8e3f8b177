"""A radix tree of token prefixes and their keys and values, under a memory budget."""

from collections import OrderedDict
from dataclasses import dataclass, field

from torch import Tensor

from mcts_core.engine import Tokens, shared_length


@dataclass(eq=False, slots=True)
class _Edge:
    tokens: Tokens
    states: Tensor
    parent: "_Edge | None"
    children: "dict[int, _Edge]" = field(default_factory=dict)


class PrefixCache:
    """States are tensors whose second-last axis runs over tokens. The least recently used go first."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes, self.used_bytes = budget_bytes, 0
        self._roots: dict[int, _Edge] = {}
        self._by_age: OrderedDict[_Edge, None] = OrderedDict()

    def _walk(self, tokens: Tokens) -> list[tuple[_Edge, int]]:
        """The edges that `tokens` follow, and how far along each."""
        path, children, done = [], self._roots, 0
        while done < len(tokens) and (edge := children.get(tokens[done])):
            length = shared_length(edge.tokens, tokens[done : done + len(edge.tokens)])
            path.append((edge, length))
            if length < len(edge.tokens):
                break
            children, done = edge.children, done + length
        return path

    def _touch(self, edge: _Edge | None) -> None:
        # Ancestors count as newer than their descendants, so the oldest edge is always a leaf.
        while edge is not None:
            self._by_age[edge] = None
            self._by_age.move_to_end(edge)
            edge = edge.parent

    def clear(self) -> None:
        """Free the memory now. Edges refer to each other, and would else wait for the collector."""
        for edge in self._by_age:
            edge.children.clear()
        self._roots, self._by_age, self.used_bytes = {}, OrderedDict(), 0

    def known(self, tokens: Tokens) -> int:
        return sum(length for _, length in self._walk(tokens))

    def restore(self, tokens: Tokens, into: Tensor) -> int:
        """Copy the states of the longest known prefix, and return its length."""
        path, done = self._walk(tokens), 0
        for edge, length in path:
            into[..., done : done + length, :] = edge.states[..., :length, :]
            done += length
        self._touch(path[-1][0] if path else None)
        return done

    def add(self, tokens: Tokens, states: Tensor) -> None:
        path = self._walk(tokens)
        done = sum(length for _, length in path)
        if done == len(tokens):
            return
        parent = self._split(*path[-1]) if path else None
        edge = _Edge(tokens[done:], states[..., done : len(tokens), :].clone(), parent)
        self._siblings(edge)[edge.tokens[0]] = edge
        self.used_bytes += edge.states.nbytes
        self._touch(edge)
        while self.used_bytes > self.budget_bytes:
            oldest, _ = self._by_age.popitem(last=False)
            del self._siblings(oldest)[oldest.tokens[0]]
            self.used_bytes -= oldest.states.nbytes

    def _siblings(self, edge: _Edge) -> dict[int, _Edge]:
        return edge.parent.children if edge.parent else self._roots

    def _split(self, edge: _Edge, length: int) -> _Edge:
        """The edge that ends `length` tokens along this one."""
        if length == len(edge.tokens):
            return edge
        head = _Edge(edge.tokens[:length], edge.states[..., :length, :].clone(), edge.parent)
        self._siblings(edge)[head.tokens[0]] = head
        edge.tokens, edge.states, edge.parent = edge.tokens[length:], edge.states[..., length:, :].clone(), head
        head.children[edge.tokens[0]] = edge
        return head
