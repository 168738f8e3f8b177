"""Keeping the C allocator and Python's collector from doing work for nothing."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands each layer's activations back to the kernel, and the next layer pays for their page faults again."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)  # never, until `return_freed_memory`


def keep_no_freed_tensors() -> None:
    """ZeRO-3 gathers and frees every layer in turn. On the heap, their holes would add up to more than the model."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def return_freed_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes millions of objects and no cycles, which the collector would search again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For imports: no later collection looks at what exists by the end, in this process or in a fork of it."""
    with collector_paused():
        yield
        gc.freeze()


def collect_rarely() -> None:
    """Replies hold millions of small tuples and no cycles. At Python's usual pace, collecting takes half of the CPU."""
    gc.set_threshold(1_000_000)
