"""Batching rules: how each PyTensor op acts on a batch of points in NumPy.

Every array has an additional last axis: the batch, or length one if it is the same for all points. Axis
arguments and indices then mean what they do for one point, and a gather copies contiguous rows.

A rule takes the op, its node, example values of the inputs, and whether each input varies between points. It
returns a step, which is a function of those inputs, or raises NotImplementedError. If the op would raise at
every point, as for shapes that do not match, so does the rule. If it would raise at some, the step returns a
list of the outputs and one more item: a boolean mask of those points, or None if there are none.

A step whose cost does not follow from the shapes of its inputs is a `StepWithCost`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import starmap
from operator import methodcaller
from typing import Any

import numpy as np
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Pow, Second, Switch
from pytensor.tensor.basic import (
    Alloc,
    ExtractDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import MulWithoutZeros, NonZeroDimsCAReduce
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape, SpecifyShape

from vbrefine.arrays import Array, Rng
from vbrefine_pymc.graph.elementwise import VARIADIC_UFUNCS, get_elementwise_function, make_variadic_function
from vbrefine_pymc.graph.gradients import GuardedElemwise
from vbrefine_pymc.graph.rule_table import RuleTable

type Step = Callable[..., Any]
type Rule = Callable[[Any, Apply, list[Array], list[bool]], Step]


@dataclass(frozen=True)
class StepWithCost:
    run: Step
    cost_ns: float  # estimated nanoseconds per point
    max_array_size: int = 1  # elements per point of its largest intermediate array

    def __call__(self, *inputs: Array) -> Any:
        return self.run(*inputs)


RULES: RuleTable[Rule] = RuleTable("batched NumPy form")
# `upcast_discrete_output` only sets the output's dtype, and `no_zeros_in_input` only affects the gradient.
REDUCTION_PROPS = ("scalar_op", "axis", "acc_dtype", "dtype", "upcast_discrete_output", "no_zeros_in_input")

# Elements; empirical. Up to this size, copying takes less time than `np.broadcast_to` takes to make a view.
MAX_BROADCAST_COPY_SIZE = 2048

# By exponent. Each is faster than `np.power`.
_POWER_FUNCTIONS: dict[float, Callable[[Array], Array]] = {
    2: np.square,
    1: np.asarray,
    0.5: np.sqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    -0.5: lambda x: 1 / np.sqrt(x),
    3: lambda x: x * x * x,
}


def make_batched_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    """Apply the rule for `op`. Raises NotImplementedError if there is none."""
    return RULES.get_rule(op)(op, node, examples, is_varying)


def make_reshape_step(shape: tuple[int, ...]) -> Callable[[Array], Array]:
    """Return a step that reshapes each point to `shape`."""
    # NumPy cannot infer the batch size if `shape` has a zero.
    return methodcaller("reshape", (*shape, -1)) if all(shape) else lambda x: x.reshape(*shape, x.shape[-1])


def make_pointwise_step(function: Callable[..., list[Array]]) -> Step:
    """Return a step that calls `function` at each point. It suits work that outweighs a Python call."""

    def run_each_point(*inputs: Array) -> Array | list[Array]:
        points = zip(*(np.moveaxis(x, -1, 0) for x in _broadcast_batches(inputs)), strict=True)
        outputs = [np.stack(values, axis=-1) for values in zip(*starmap(function, points), strict=True)]
        return outputs if len(outputs) > 1 else outputs[0]

    return run_each_point


def require_fixed(node: Apply, is_varying: list[bool]) -> None:
    if any(is_varying):
        raise NotImplementedError(f"{node.op} has a shape or an index that varies from point to point")


def _get_first_point(example: Array) -> Array:
    return example[..., 0]


def _broadcast_batches(arrays: tuple[Array, ...]) -> list[Array]:
    point_count = max(array.shape[-1] for array in arrays)
    return [x if x.shape[-1] == point_count else x.repeat(point_count, axis=-1) for x in arrays]


def _validate_broadcasting(node: Apply, operands: list[Any], examples: list[Array], shape: tuple) -> None:
    """PyTensor broadcasts only axes whose static length is 1. Its gradient sums over no others."""
    for operand, example in zip(operands, examples, strict=True):
        lengths = example.shape[:-1] or (1,) * operand.type.ndim  # a single value may be 0-d
        for static, actual, expected in zip(
            operand.type.shape[::-1], lengths[::-1], shape[::-1], strict=False
        ):
            if static is None and actual == 1 != expected:
                raise ValueError(
                    f"{node.op} would broadcast shape {lengths} to {shape}, "
                    "but PyTensor broadcasts only axes that are declared to have length 1."
                )


def _make_broadcast_step(shape: tuple[int, ...], input_index: int) -> Step:
    """Return a step that broadcasts each point of its input `input_index` to `shape`."""
    size = math.prod(shape)

    def broadcast_input(*inputs: Array) -> Array:
        x = inputs[input_index]
        if size * x.shape[-1] > MAX_BROADCAST_COPY_SIZE:
            return np.broadcast_to(x, (*shape, x.shape[-1]))
        result = np.empty((*shape, x.shape[-1]), x.dtype)
        result[...] = x
        return result

    return broadcast_input


@RULES.register(Elemwise, props=("scalar_op", "inplace_pattern"))
@RULES.register(GuardedElemwise, props=GuardedElemwise.__props__)  # it differs only in its gradient
def _make_elementwise_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    function, dtype = get_elementwise_function(node), node.outputs[0].dtype
    if function is None:
        raise NotImplementedError(f"{op} has no NumPy function")
    if any(None in operand.type.shape for operand in node.inputs):
        shape = np.broadcast_shapes(*(example.shape[:-1] for example in examples))
        _validate_broadcasting(node, node.inputs, examples, shape)
    if isinstance(op.scalar_op, Pow) and not is_varying[1] and examples[1].size == 1:
        power = _POWER_FUNCTIONS.get(examples[1].item())
        if power is not None and examples[0].dtype == dtype and examples[0].dtype.kind == "f":
            return lambda base, _: power(base)
    ufunc = VARIADIC_UFUNCS.find_rule(op.scalar_op)
    if ufunc is not None and len(examples) > 2 and all(example.dtype == dtype for example in examples):
        # Small operands first, so that few intermediate results have the full size.
        order = sorted(range(len(examples)), key=lambda index: (examples[index].size, is_varying[index]))
        return make_variadic_function(ufunc, order)
    if (
        isinstance(op.scalar_op, Switch)
        and not is_varying[0]
        and (examples[0].all() or not examples[0].any())
    ):
        # The condition selects the same branch everywhere, which can be returned without a copy.
        branch_index = 1 if examples[0].any() else 2
        branch = examples[branch_index]
        if is_varying[branch_index] and (branch.shape, branch.dtype) == (function(*examples).shape, dtype):
            return lambda *inputs: inputs[branch_index]
    if isinstance(op.scalar_op, Second) and is_varying[1] and examples[1].dtype == dtype:
        return _make_broadcast_step(function(*examples).shape[:-1], input_index=1)
    return function


@RULES.register(DimShuffle, props=("input_ndim", "new_order"))
def _make_dimshuffle_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    order, shape = (*op.shuffle, *op.drop, op.input_ndim), examples[0].shape
    if any(shape[axis] != 1 for axis in op.drop):
        raise ValueError(f"{op} drops an axis of shape {shape[:-1]} whose length is not 1.")
    reshape = make_reshape_step(tuple(1 if axis == "x" else shape[axis] for axis in op.new_order))
    if list(op.shuffle) == sorted(op.shuffle):
        return reshape
    return lambda x: reshape(x.transpose(order))


@RULES.register(CAReduce, props=REDUCTION_PROPS)
@RULES.register(NonZeroDimsCAReduce, props=(*REDUCTION_PROPS, "initial"))
def _make_reduction_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    shape, dtype = examples[0].shape[:-1], node.outputs[0].dtype
    axes = tuple(range(len(shape)) if op.axis is None else op.axis)
    accumulator_dtype = op.acc_dtype or dtype
    if type(op.scalar_op) is MulWithoutZeros:  # in a product's gradient
        return lambda x: (
            np.multiply.reduce(np.where(x == 0, 1, x), axes, accumulator_dtype) * x.any(axes)
        ).astype(dtype)
    ufunc = VARIADIC_UFUNCS.get_rule(op.scalar_op)
    if isinstance(op, NonZeroDimsCAReduce) and op.initial:
        return lambda x: ufunc.reduce(x, axes, dtype, initial=op.initial_value(dtype))
    # A wider accumulator can change only a sum or a product.
    if accumulator_dtype != dtype and (ufunc in (np.add, np.multiply) or examples[0].dtype != dtype):
        return lambda x: ufunc.reduce(x, axes, accumulator_dtype).astype(dtype)
    is_float64_sum = ufunc is np.add and examples[0].dtype == dtype == "float64"
    if is_float64_sum and axes == tuple(range(len(axes))) and all(shape):
        ones, output_shape = np.ones(math.prod(shape[: len(axes)])), (*shape[len(axes) :], -1)
        if len(shape) == len(axes) == 1:
            return ones.dot  # for short rows, BLAS is far faster than `np.add.reduce`
        return lambda x: ones.dot(x.reshape(len(ones), -1)).reshape(output_shape)
    return lambda x: ufunc.reduce(x, axes, dtype)


@RULES.register(CumOp, props=("axis", "mode"))
def _make_cumulative_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    ufunc = {"add": np.add, "mul": np.multiply}[op.mode]
    return lambda x: ufunc.accumulate(x, op.axis)


@RULES.register(DeepCopyOp, ScalarFromTensor, TensorFromScalar, TypeCastingOp)
@RULES.register(SpecifyAssumptions, props=("assumptions",))
def _make_identity_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    return lambda x, *_: x


@RULES.register(SpecifyShape)
def _make_specify_shape_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    require_fixed(node, is_varying[1:])
    actual, expected = examples[0].shape[:-1], tuple(length.item() for length in examples[1:])
    if any(specified not in (None, length) for length, specified in zip(actual, expected, strict=True)):
        raise ValueError(f"A value has shape {actual}, but the model specifies {expected}.")
    return _make_identity_step(op, node, examples, is_varying)


@RULES.register(CheckAndRaise, props=("msg", "exc_type", "can_be_replaced_by_ninf"))
def _make_assertion_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    def check_conditions(x: Array, *conditions: Array) -> list[Array | None]:
        is_valid = reduce(np.logical_and, conditions, np.ones(1, bool))
        return [x, None] if is_valid.all() else [fill_invalid(x, ~is_valid), ~is_valid]

    return check_conditions


def fill_invalid(values: Array, is_invalid: Array) -> Array:
    """Put NaN where `is_invalid`, if the dtype has one."""
    return np.where(is_invalid, np.nan, values) if values.dtype.kind in "fc" else values


@RULES.register(RandomVariable, props=None)  # `op.rng_fn` handles the properties
def _make_random_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    """The batch of the generator input repeats one generator, which draws for all points in one call."""
    require_fixed(node, is_varying[1:2])
    size = _get_first_point(examples[1]).tolist()
    if size is None:
        size = np.broadcast_shapes(*(example.shape[: op.batch_ndim(node)] for example in examples[2:]))

    sampler: Step = _sample_categorical if type(op) is CategoricalRV else op.rng_fn

    def draw_batch(generators: Array, _: Array, *parameters: Array) -> list[Array]:
        batch_first = (x.transpose(-1, *range(x.ndim - 1)) for x in parameters)
        draws = sampler(generators[0], *batch_first, (len(generators), *size))
        return [generators, np.asarray(draws, op.dtype).transpose(*range(1, np.ndim(draws)), 0)]

    return draw_batch


def _sample_categorical(rng: Rng, probabilities: Array, size: tuple[int, ...]) -> Array:
    """Inverse transform sampling, vectorised. PyTensor's sampler makes one Python call per draw."""
    return np.sum(probabilities.cumsum(axis=-1)[..., :-1] <= rng.random((*size, 1)), axis=-1)


@RULES.register(Reshape, props=("ndim",))
def _make_fixed_reshape_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    require_fixed(node, is_varying[1:])
    shape = _get_first_point(examples[0]).reshape(_get_first_point(examples[1])).shape
    return lambda x, _: x.reshape(*shape, x.shape[-1])


@RULES.register(Alloc)
def _make_alloc_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    require_fixed(node, is_varying[1:])
    shape = tuple(length.item() for length in examples[1:])
    _validate_broadcasting(node, node.inputs[:1], examples[:1], shape)
    return _make_broadcast_step(shape, input_index=0)


@RULES.register(MakeVector, props=("dtype",))
def _make_vector_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    return lambda *items: np.array(_broadcast_batches(items), op.dtype)


@RULES.register(Join, props=("axis",))
def _make_join_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    return lambda *arrays: np.concatenate(_broadcast_batches(arrays), op.axis, dtype=node.outputs[0].dtype)


@RULES.register(Split, props=("len_splits", "axis"))
def _make_split_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    require_fixed(node, is_varying[1:])
    sizes, length = _get_first_point(examples[1]), examples[0].shape[op.axis]
    if len(sizes) != op.len_splits or sizes.sum() != length or (sizes < 0).any():
        raise ValueError(f"{op} cannot split an axis of length {length} into sizes {sizes.tolist()}.")
    split_indices = np.cumsum(sizes)[:-1]
    return lambda x, _: np.split(x, split_indices, op.axis)


@RULES.register(ExtractDiag, props=("offset", "axis1", "axis2", "view"))
def _make_diagonal_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    return lambda x: x.diagonal(op.offset, op.axis1, op.axis2).swapaxes(-1, -2)
