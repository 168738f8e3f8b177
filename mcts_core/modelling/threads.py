"""Keeping PyTorch work off long-lived threads.

OpenMP gives each thread that has run a PyTorch operation a team of workers, for as long as that thread lives. Once
there are more workers than cores, all of them sleep between operations, and decoding on a CPU takes half as long again.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def on_passing_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """Call `work` on a thread that ends when it returns, so that the thread's OpenMP workers end too."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *arguments).result()
