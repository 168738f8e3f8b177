"""The record that describes a search strategy."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from mcts_core.config.search import SearchSettings


@dataclass(frozen=True)
class Strategy:
    """One choice of `search.strategy`: the function that grows a tree, and the settings that it reads."""

    grow: Callable[..., Awaitable[None]]
    """Grows the tree in place, when called as `await grow(tree, expander, **options)`."""
    settings: type[SearchSettings] = SearchSettings
    """The class of the settings that it reads, from `expander.config`."""
