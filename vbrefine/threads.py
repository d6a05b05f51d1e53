"""Runs independent items on the threads that a call's `cores` argument allows."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import numpy as np

# The thread count of `map_on_cores`, set from the `cores` argument for the duration of a call.
CORES: ContextVar[int] = ContextVar("cores", default=1)


def map_on_cores[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to `items` on `CORES` threads, and return the results in order.

    NumPy and XLA release the global interpreter lock, so large items run in parallel.
    """
    items = list(items)
    if len(items) < 2 or CORES.get() < 2:
        return [function(item) for item in items]

    def call_ignoring_float_errors(item: T) -> R:
        with np.errstate(all="ignore"):  # a worker thread does not inherit the caller's error state
            return function(item)

    with ThreadPoolExecutor(CORES.get()) as pool:
        return list(pool.map(call_ignoring_float_errors, items))
