"""Maps PyTensor's scalar ops to vectorised NumPy functions."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from importlib import import_module
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.elemwise import Elemwise

from vbrefine.arrays import Array
from vbrefine_pymc.compat import find_numpy_declaration
from vbrefine_pymc.graph.rule_table import RuleTable, executes_like
from vbrefine_pymc.graph.scalar_loops import run_scalar_loop

MAX_SCALAR_LOG_GAMMA_SIZE = 32  # values; above this, a Python loop costs more than SciPy's ufunc
# `math.lgamma` raises at a pole and on overflow, where SciPy returns inf. Neither occurs in this interval.
MIN_SCALAR_LOG_GAMMA_ARGUMENT, MAX_SCALAR_LOG_GAMMA_ARGUMENT = 1e-300, 1e300
FUNCTION_CACHE_SIZE = 1024  # combinations of a scalar op and dtypes; it only bounds the memory used

type ElementwiseFunction = Callable[..., Any]


def compute_log_gamma(values: Array) -> Array:
    """Return `scipy.special.gammaln(values)`, without importing SciPy for the few constants of a prior.

    That import takes a quarter of the run time of a small model.
    """
    values = np.asarray(values)
    if values.size <= MAX_SCALAR_LOG_GAMMA_SIZE and values.dtype == float:
        scalars = values.ravel().tolist()
        if all(MIN_SCALAR_LOG_GAMMA_ARGUMENT < x < MAX_SCALAR_LOG_GAMMA_ARGUMENT for x in scalars):
            return np.array([*map(math.lgamma, scalars)]).reshape(values.shape)
    return import_module("scipy.special").gammaln(values)


def _compute_softplus(x: Array) -> Array:
    result = np.asarray(np.copysign(x, -1.0))  # reused, as allocating costs as much as the arithmetic
    np.log1p(np.exp(result, out=result), out=result)
    result += np.maximum(x, 0)
    return result


def _compute_log1mexp(x: Array) -> Array:
    """Return log(1 - exp(x)), switching formulas at -log(2) as in Mächler (2012)."""
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _broadcast_second(first: Array, second: Array) -> Array:
    return np.broadcast_to(second, np.broadcast(first, second).shape)


def _raise_integer_to_power(base: Array, exponent: Array) -> Array:
    """For a negative exponent NumPy raises, whereas compiled PyTensor truncates the result towards zero."""
    is_negative = exponent < 0
    return np.power(base, np.where(is_negative, exponent % 2, exponent)) * (~is_negative | (abs(base) == 1))


def make_variadic_function(ufunc: np.ufunc, order: Sequence[int]) -> ElementwiseFunction:
    """Return a function that folds the binary `ufunc` over its operands, indexed in `order`."""
    return lambda *operands: reduce(ufunc, map(operands.__getitem__, order))


# The binary ufunc of each scalar op that takes any number of operands, or can be a reduction.
VARIADIC_UFUNCS: RuleTable[np.ufunc] = RuleTable("NumPy ufunc")
VARIADIC_UFUNCS.register(ps.Add)(np.add)
VARIADIC_UFUNCS.register(ps.Mul)(np.multiply)
VARIADIC_UFUNCS.register(ps.Maximum)(np.maximum)
VARIADIC_UFUNCS.register(ps.Minimum)(np.minimum)
VARIADIC_UFUNCS.register(ps.AND)(np.bitwise_and)
VARIADIC_UFUNCS.register(ps.OR)(np.bitwise_or)

# Ops that declare no NumPy function, or a slow one.
_FUNCTIONS: RuleTable[ElementwiseFunction] = RuleTable("NumPy function")
_FUNCTIONS.register(ps.Clip)(lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)))
_FUNCTIONS.register(ps.GammaLn)(compute_log_gamma)
_FUNCTIONS.register(ps.Identity)(np.asarray)
_FUNCTIONS.register(ps.Log1mexp)(_compute_log1mexp)
_FUNCTIONS.register(ps.Second)(_broadcast_second)
_FUNCTIONS.register(ps.Sigmoid)(lambda x: 1 / (1 + np.exp(-1.0 * x)))
_FUNCTIONS.register(ps.Softplus)(_compute_softplus)
_FUNCTIONS.register(ps.Switch)(np.where)


def get_elementwise_function(node: Apply) -> ElementwiseFunction | None:
    """Return the function for an Elemwise node, with the node's output dtype. None if NumPy has none.

    If the node has several outputs, the function returns a list.
    """
    if not executes_like(type(node.op), Elemwise):
        return None
    return _get_scalar_function(node.op.scalar_op, node)


def _get_scalar_function(scalar_op: Any, node: Apply) -> ElementwiseFunction | None:
    if executes_like(type(scalar_op), ScalarLoop):
        return _make_loop_function(scalar_op)
    return _make_typed_function(scalar_op, node.outputs[0].dtype, *(x.dtype for x in node.inputs))


def _make_loop_function(op: ScalarLoop) -> ElementwiseFunction | None:
    schedule = [(node, _get_scalar_function(node.op, node)) for node in toposort(op.outputs)]
    if any(function is None or len(node.outputs) > 1 for node, function in schedule):
        return None
    constants = {x: x.data for x in graph_inputs(op.outputs) if isinstance(x, Constant)}

    def run_body(*operands: Array) -> list[Array]:
        values = constants | dict(zip(op.inputs, operands, strict=True))
        for node, function in schedule:
            values[node.outputs[0]] = function(*map(values.__getitem__, node.inputs))  # type: ignore[misc]
        return [values[output] for output in op.outputs]

    run_loop = partial(run_scalar_loop, op, run_body)
    return run_loop if op.nout > 1 else lambda *inputs: run_loop(*inputs)[0]


@lru_cache(FUNCTION_CACHE_SIZE)
def _make_typed_function(scalar_op: Any, *dtype_names: str) -> ElementwiseFunction | None:
    """`dtype_names` are those of the output and then of the inputs."""
    output_dtype, *input_dtypes = map(np.dtype, dtype_names)
    if executes_like(type(scalar_op), ps.Cast):
        return lambda x: np.asarray(x).astype(output_dtype)
    function = _find_untyped_function(scalar_op, len(input_dtypes))
    if function is None:
        return None
    if function is np.power and output_dtype.kind == "i":
        function = _raise_integer_to_power
    has_output_dtype = (
        (output_dtype.kind == "b" and function is not _broadcast_second)
        or all(dtype == output_dtype for dtype in input_dtypes)
        or (function is np.where and np.result_type(*input_dtypes[1:]) == output_dtype)
    )
    if has_output_dtype:
        return function
    # Promote narrow inputs: NumPy takes an int8's log in float16, and lets its square overflow.
    promoted = [np.promote_types(dtype, output_dtype) for dtype in input_dtypes]
    return lambda *inputs: np.asarray(function(*map(np.asarray, inputs, promoted, strict=True)), output_dtype)


def _find_untyped_function(scalar_op: Any, input_count: int) -> ElementwiseFunction | None:
    if (ufunc := VARIADIC_UFUNCS.find_rule(scalar_op)) is not None:
        return ufunc if input_count == 2 else make_variadic_function(ufunc, range(input_count))
    if (function := _FUNCTIONS.find_rule(scalar_op)) is not None:
        return function
    if (declaration := find_numpy_declaration(type(scalar_op))) is None:
        return None
    declaring_type, import_path, declared_input_count = declaration
    # An inherited declaration does not describe a subclass that overrides `impl`.
    if declared_input_count != input_count or not executes_like(type(scalar_op), declaring_type):
        return None
    module_name, _, function_name = import_path.rpartition(".")
    return getattr(import_module(module_name), function_name, None)
