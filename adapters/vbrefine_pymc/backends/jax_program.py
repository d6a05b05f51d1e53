"""Converts a graph into a JAX function of a batch of points, without changing JAX's global settings."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.graph import FunctionGraph, Variable

from vbrefine.deadline import check_deadline
from vbrefine.errors import DeadlineExceededError
from vbrefine.target.jax_batches import JaxBatches
from vbrefine.target.layout import Layout
from vbrefine_pymc.backends.jax_rules import register_rules, rewrite_for_jax
from vbrefine_pymc.backends.jax_tiles import prefers_wide_chunks
from vbrefine_pymc.compat import import_jax_dispatch
from vbrefine_pymc.graph.extraction import Graph
from vbrefine_pymc.graph.gradients import build_gradients, guard_graph

logger = logging.getLogger(__name__)


def compile_graph(graph: Graph, layout: Layout, with_gradient: bool, guarded: bool = False) -> JaxBatches:
    """Return the JAX function of `graph`. With `with_gradient`, the flat gradient follows the first output.

    The gradient is that of `build_gradients`, which takes `guarded`, as on the other back ends. JAX's
    gradient differs at ties and ignores an op's override, so it is only the fallback.
    """
    continuous_inputs = [
        x for x, block in zip(graph.inputs, layout.blocks, strict=True) if not block.is_discrete
    ]
    with import_jax_dispatch() as dispatch, jax.enable_x64(True):  # rewriting and tracing may import it too
        register_rules(dispatch)

        def convert_graph(outputs: Sequence[Variable]) -> Callable[..., Sequence[Any]]:
            function = dispatch.jax_funcify(FunctionGraph([*graph.inputs, *graph.data], outputs, clone=False))
            check_deadline()
            return lambda values, data: function(*values.values(), *data)

        make_batches = partial(
            JaxBatches,
            layout=layout,
            data=graph.get_data_values(),
            wide_chunks=prefers_wide_chunks(graph.outputs),
        )
        if not with_gradient:
            return make_batches(convert_graph(rewrite_for_jax(graph.outputs)), with_gradient=False)
        try:
            gradients = build_gradients(graph.outputs[0], continuous_inputs, guarded)
            function = convert_graph(rewrite_for_jax([*gradients, *graph.outputs]))
            return make_batches(partial(_join_gradients, function, len(gradients)), with_gradient=False)
        except DeadlineExceededError:
            raise
        except Exception as error:
            logger.debug("Differentiating with JAX: PyTensor's gradient has no JAX form: %s", error)
            function = convert_graph(guard_graph(rewrite_for_jax(graph.outputs), continuous_inputs))
            return make_batches(function, with_gradient=True)


def _join_gradients(
    function: Callable[..., Sequence[Any]], block_count: int, *arguments: Any
) -> Sequence[Any]:
    """Reorder (*gradients, log_density, *statuses) into (log_density, flat_gradient, *statuses)."""
    outputs = function(*arguments)
    return (
        outputs[block_count],
        jnp.concatenate([jnp.ravel(x) for x in outputs[:block_count]]),
        *outputs[block_count + 1 :],
    )
