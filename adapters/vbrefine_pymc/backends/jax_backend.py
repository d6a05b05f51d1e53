"""The JAX back end: compiles on first use, and again only when the shape signatures of the data change."""

import logging
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph import Variable

from vbrefine_pymc.backends.specification import BatchFunction, FunctionSpecification
from vbrefine_pymc.graph.assertions import CheckedGraph, lift_checks
from vbrefine_pymc.graph.extraction import get_shape_signature
from vbrefine_pymc.graph.precomputation import compute_values, find_precomputed_variables, replace_by_data

logger = logging.getLogger(__name__)


class _Preparation(NamedTuple):
    """A graph for data with `shape_signatures`, and its variables that are computed before JAX runs."""

    shape_signatures: list[Any]
    checked: CheckedGraph
    precomputed: list[Variable]


class JaxBackend:
    def __init__(self, specification: FunctionSpecification) -> None:
        self._specification = specification
        self._preparation: _Preparation | None = None
        self._function: Any = None  # a `JaxBatches`, whose module imports JAX
        self._shapes: list[tuple[int, ...]] | None = None  # of the arrays that it was compiled for

    def make_function(self) -> BatchFunction:
        """Return a function of the current data. JAX's errors for an unsupported graph propagate."""
        specification, graph = self._specification, self._specification.graph
        signatures = [get_shape_signature(source) for source in graph.data.values()]
        if self._preparation is None or self._preparation.shape_signatures != signatures:
            checked = lift_checks(graph.with_static_shapes(), all_checks=True)
            self._preparation = _Preparation(signatures, checked, find_precomputed_variables(checked.graph))
            self._shapes = None
        _, checked, precomputed = self._preparation
        with np.errstate(all="ignore"):
            values = compute_values(precomputed, checked.graph.get_data_by_input())
        shapes = [np.shape(value) for value in values]
        if shapes == self._shapes:
            return specification.add_status_handling(self._function.with_data(values), checked)

        from vbrefine_pymc.backends.jax_program import compile_graph  # importing JAX is slow

        logger.debug("Compiling with JAX for data shapes %s", shapes)
        self._function = compile_graph(
            replace_by_data(checked.graph, dict(zip(precomputed, values, strict=True))),
            specification.layout,
            specification.with_gradient,
            specification.guarded,
        )
        self._shapes = shapes
        return specification.add_status_handling(self._function, checked)
