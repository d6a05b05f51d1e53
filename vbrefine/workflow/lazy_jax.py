"""Keeps ArviZ's statistics from importing JAX, which takes twice as long as a small cross-validation.

ArviZ may put a lazy JAX in `sys.modules`, and SciPy loads it to ask whether a NumPy array is a JAX array.
"""

import sys

import numpy as np
from scipy.special import logsumexp


def cache_array_type_checks() -> None:
    """Have SciPy ask while the lazy module is hidden. It caches the answer for each type."""
    if "jaxlib" in sys.modules or (lazy_module := sys.modules.pop("jax", None)) is None:
        return
    try:
        for values in (np.zeros(2), np.zeros((2, 2))):
            logsumexp(values, axis=0)
    finally:
        sys.modules.setdefault("jax", lazy_module)
