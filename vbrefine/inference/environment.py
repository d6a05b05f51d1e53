"""The thread limits and floating-point settings that hold for the duration of a call."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral

import numpy as np
from threadpoolctl import ThreadpoolController

from vbrefine.threads import CORES
from vbrefine.validation import require_positive

MAX_DEFAULT_CORES = 8  # threads, so that a call does not occupy the whole of a large shared machine


@contextmanager
def configure_environment(cores: int | None, thread_pools: ThreadpoolController | None) -> Iterator[None]:
    """Limit vbrefine to `cores` threads and BLAS to one, and silence NumPy's floating-point warnings.

    Args:
        cores: The maximum number of threads, or None for the number of CPUs up to `MAX_DEFAULT_CORES`.
        thread_pools: The loaded BLAS libraries. If None they are searched for, which takes milliseconds.
    """
    require_positive(Integral, cores=cores)
    token = CORES.set(get_core_count(cores))
    try:
        with limit_blas_threads(thread_pools), np.errstate(all="ignore"):
            yield
    finally:
        CORES.reset(token)


def get_core_count(cores: int | None) -> int:
    return cores or min(os.process_cpu_count() or 1, MAX_DEFAULT_CORES)


def limit_blas_threads(thread_pools: ThreadpoolController | None = None) -> AbstractContextManager[object]:
    """Threads inside BLAS would make rounding, and so the draws, depend on the number of cores."""
    return (thread_pools or ThreadpoolController()).limit(limits=1, user_api="blas")
