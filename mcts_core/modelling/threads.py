"""Keeping PyTorch work away from threads that stay.

OpenMP gives each thread that has run a PyTorch operation a team of workers, for as long as that thread lives. Once
there are more workers than cores, all of them sleep between operations, and decoding on a CPU takes half as long again.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def on_passing_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """Call `work` on a thread that ends with it, and takes its team along."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *arguments).result()
