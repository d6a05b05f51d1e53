"""Replaces the attribute `pymc.sample`, which Bambi, HSSM and pymc-marketing look up at call time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import pymc as pm

_LOCK = threading.Lock()
_originals: list[Callable[..., Any]] = []  # PyMC's function, once for each context that is open


@contextmanager
def replace_sampler(handler: Callable[..., Any]) -> Iterator[None]:
    """Make `pm.sample(...)` call `handler(original, ...)`, until the last such context has exited.

    Contexts in several threads can exit in any order, so only the first one's `handler` is installed.
    """
    with _LOCK:
        original = _originals[0] if _originals else pm.sample
        if not _originals:
            # pymc-marketing reads the signature, which `wraps` keeps.
            pm.sample = wraps(original)(lambda *args, **kwargs: handler(original, *args, **kwargs))
        _originals.append(original)
    try:
        yield
    finally:
        with _LOCK:
            _originals.pop()
            if not _originals:
                pm.sample = original
