"""Compiles a model with Numba for nutpie, as `pm.sample` does."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vbrefine.arrays import Array
from vbrefine_pymc.analysis.log_joint import build_angle_windows
from vbrefine_pymc.context import ModelContext

logger = logging.getLogger(__name__)


def compile_for_nutpie(context: ModelContext) -> Callable[[Array], Any] | None:
    def compile_model() -> Callable[[Array], Any] | None:
        import nutpie

        if any(True for _ in build_angle_windows(context.model)):  # PyMC's own density is periodic
            return None
        try:
            with warnings.catch_warnings(action="ignore"):  # of ops that Numba runs in object mode
                compiled = nutpie.compile_pymc_model(context.model, var_names=[])
        except Exception as error:  # PyTensor and Numba reject a graph with exceptions of many classes
            logger.debug("nutpie cannot compile the model: %r", error)
            return None
        return lambda start: replace(compiled, initial_point_func=lambda seed: start.copy())

    return context.data_cache.get_or_build("nutpie", compile_model)
