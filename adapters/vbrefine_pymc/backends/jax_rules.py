"""JAX functions for the ops that PyTensor's dispatch lacks. Each rule takes the dispatch module first."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.scalar.loop import ScalarLoop

from vbrefine_pymc.backends.jax_tiles import tune_summands
from vbrefine_pymc.graph.extraction import inline_graphs
from vbrefine_pymc.graph.gradients import GuardedElemwise
from vbrefine_pymc.graph.reduction.tiles import TiledSum
from vbrefine_pymc.graph.rewriting import apply_rewrites
from vbrefine_pymc.graph.scalar_loops import count_states, find_running_elements


def register_rules(dispatch: ModuleType) -> None:
    dispatch.jax_funcify.register(GuardedElemwise, partial(_convert_guarded, dispatch))
    dispatch.jax_funcify.register(ScalarLoop, partial(_convert_scalar_loop, dispatch))
    dispatch.jax_funcify.register(TiledSum, partial(_convert_tiled_sum, dispatch))


def rewrite_for_jax(outputs: Sequence[Variable]) -> list[Variable]:
    # JAX needs every shape as a constant.
    outputs = apply_rewrites(inline_graphs(outputs), ("ShapeOpt", "canonicalize"))
    return apply_rewrites(outputs, ("jax",), exclude=("fast_run",))


def _convert_tiled_sum(dispatch: ModuleType, op: TiledSum, **_: Any) -> Callable[..., Any]:
    inputs, shared_count = [*op.shared_inputs, *op.tile_inputs], len(op.shared_inputs)
    summands = tune_summands(op, rewrite_for_jax(op.summands))
    function = dispatch.jax_funcify(FunctionGraph(inputs, summands, clone=False))

    def sum_tiles(*arguments: Any) -> Any:
        shared, tiles = arguments[:shared_count], arguments[shared_count:]
        if jax.default_backend() != "cpu":  # an accelerator runs all tiles at once
            totals = [summands.sum(axis=0) for summands in jax.vmap(partial(function, *shared))(*tiles)]
            return totals if len(totals) > 1 else totals[0]

        def add_tile(totals: Any, tile: Any) -> Any:
            pairs = zip(totals, function(*shared, *tile), strict=True)
            return [total + summand for total, summand in pairs], None

        shapes = jax.eval_shape(function, *shared, *(array[0] for array in tiles))
        totals, _ = jax.lax.scan(add_tile, [jnp.zeros(x.shape, x.dtype) for x in shapes], tiles)
        return totals if len(totals) > 1 else totals[0]

    return sum_tiles


def _convert_scalar_loop(dispatch: ModuleType, op: ScalarLoop, **_: Any) -> Callable[..., Any]:
    """All elements step together, and those that have finished keep their values."""
    body, state_count = dispatch.jax_funcify(op.fgraph.unfreeze()), count_states(op)

    def run_loop(*inputs: Any) -> Any:
        step_limits, *operands = jnp.broadcast_arrays(*inputs)
        operands = [x.astype(inner.dtype) for x, inner in zip(operands, op.inputs, strict=True)]

        def take_step(carry: Any) -> Any:
            step_count, is_running, outputs = carry
            pairs = zip(body(*outputs[:state_count], *operands[state_count:]), outputs, strict=True)
            outputs = [jnp.where(is_running, new, old).astype(old.dtype) for new, old in pairs]
            return step_count + 1, find_running_elements(op, step_count + 1, step_limits, outputs), outputs

        initial = [*operands[:state_count], *[jnp.zeros(step_limits.shape, bool)] * op.is_while]
        initial_carry = (0, step_limits > 0, initial)
        _, _, outputs = jax.lax.while_loop(lambda carry: carry[1].any(), take_step, initial_carry)
        return outputs if op.nout > 1 else outputs[0]

    return run_loop


def _convert_guarded(dispatch: ModuleType, op: GuardedElemwise, node: Apply, **kwargs: Any) -> Any:
    """Return the JAX function for `op`, with the guard of `GuardedElemwise` as a custom VJP."""
    function = dispatch.jax_funcify(op.scalar_op, node=node, **kwargs)

    def run_forward(*primals: Any) -> tuple[Any, Any]:
        inputs = [primal.value for primal in primals]

        def apply_to_perturbed(perturbed: dict[int, Any]) -> Any:
            return function(*(perturbed.get(index, x) for index, x in enumerate(inputs)))

        # Only the perturbed inputs are differentiated: JAX may have no derivative for the others.
        perturbed = {index: primal.value for index, primal in enumerate(primals) if primal.perturbed}
        output, pullback = jax.vjp(apply_to_perturbed, perturbed)
        return output, (pullback, inputs)

    def run_backward(residuals: Any, cotangent: Any) -> tuple[Any, ...]:
        pullback, inputs = residuals
        is_zero = isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
        terms = {} if is_zero else pullback(cotangent)[0]
        for index, term in terms.items():
            factors = [cotangent, *(inputs[i] for i in op.absorbing_indices if i != index)]
            terms[index] = jnp.where(reduce(or_, (factor == 0 for factor in factors)), 0, term)
        return tuple(terms.get(index) for index in range(len(inputs)))

    guarded = jax.custom_vjp(lambda *inputs: function(*inputs))
    guarded.defvjp(run_forward, run_backward, symbolic_zeros=True)
    dtype = node.outputs[0].dtype
    return lambda *inputs: guarded(*jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in inputs)))
