"""A strategy is one record."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from mcts_core.config.search import SearchSettings


@dataclass(frozen=True)
class Strategy:
    grow: Callable[..., Awaitable[None]]
    """Called as `await grow(tree, expander, **options)`."""
    settings: type[SearchSettings] = SearchSettings
    """Those that it reads, from `expander.config`."""
