"""`patch_pymc`, for libraries that call `pm.sample` themselves."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vbrefine.dropin.arguments import UnsupportedArgumentError, remove_refine_options
from vbrefine.dropin.sampling import sample
from vbrefine.errors import ModelError, SamplerFallbackWarning
from vbrefine.storage.root_attrs import back_up_root_attrs
from vbrefine.target.adapters import load_adapter


@contextmanager
def patch_pymc() -> Iterator[None]:
    """Route `pm.sample` to `sample` inside the `with` block, in every thread, and restore it on any exit.

    If `sample` rejects the model or an argument, PyMC's own function runs, after a `SamplerFallbackWarning`.
    A name bound earlier by `from pymc import sample` is not affected.
    """
    with load_adapter("pymc").replace_sampler(_sample_with_fallback):
        yield


def _sample_with_fallback(pymc_sample: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        tree = sample(*args, **kwargs)
    except (ModelError, UnsupportedArgumentError) as error:
        if any(kwargs.get(name) is not None for name in ("start", "store", "max_time")):
            raise  # PyMC would silently drop a file or a time limit that the caller relies on
        warnings.warn(
            f"Running PyMC's own sampler, so the result will have no verdict. {error}",
            SamplerFallbackWarning,
            stacklevel=3,  # the caller of `pm.sample`
        )
    else:
        back_up_root_attrs(tree)
        return tree
    return pymc_sample(*args, **remove_refine_options(kwargs))
