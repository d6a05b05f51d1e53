"""Batched NumPy rules for reading and writing by index. The last axis is the batch, as in `numpy_rules`.

An index out of range raises IndexError if it is the same for all points. Otherwise only its point fails.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from pytensor.graph import Apply
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    indices_from_subtensor,
)

from vbrefine.arrays import Array
from vbrefine_pymc.backends.numpy_rules import RULES, Step, fill_invalid, make_reshape_step

# The last two concern only the reuse of memory, and no step writes to its inputs.
SCATTER_PROPS = (
    "idx_list",
    "set_instead_of_inc",
    "ignore_duplicates",
    "inplace",
    "destroyhandler_tolerate_aliased",
)


def _compute_flat_indices(op: Any, shape: tuple[int, ...], indices: list[Array]) -> Array:
    """Return the flat index of each element that the point-independent `indices` select."""
    index_table = np.arange(math.prod(shape)).reshape(shape)
    return np.asarray(index_table[indices_from_subtensor([index[..., 0] for index in indices], op.idx_list)])


def _make_index_lookup(
    op: Any, shape: tuple[int, ...], examples: list[Array], is_varying: list[bool]
) -> Callable[..., tuple[Array, Array | None]]:
    """Return a function of indices that vary between points. They must be integers, on the leading axes.

    The function returns the flat index of each selected element, and a mask of those whose index is out of
    range, or None if there are none.
    """
    index_count = len(examples)
    if list(op.idx_list[:index_count]) != list(range(index_count)) or any(
        index.dtype == bool for index in examples
    ):
        raise NotImplementedError(f"{op} has a slice or a mask that varies from point to point")
    index_table, trailing_ndim = np.arange(math.prod(shape)).reshape(shape), len(shape) - index_count

    def move_batch_last(flat_indices: Array) -> Array:
        return np.moveaxis(flat_indices, -1 - trailing_ndim, -1) if trailing_ndim else flat_indices

    def look_up_flat_indices(*indices: Array) -> tuple[Array, Array | None]:
        try:
            return move_batch_last(index_table[indices]), None
        except IndexError:
            masks = [(i < -length) | (i >= length) for i, length in zip(indices, shape, strict=False)]
        # An index that does not vary is left as it is, so that it raises again.
        valid_indices = tuple(
            np.where(mask, 0, index) if index_varies else index
            for index, mask, index_varies in zip(indices, masks, is_varying, strict=True)
        )
        is_invalid = np.expand_dims(reduce(np.logical_or, masks), tuple(range(-1 - trailing_ndim, -1)))
        return move_batch_last(index_table[valid_indices]), is_invalid

    return look_up_flat_indices


def _find_failed_points(is_invalid: Array | None) -> Array | None:
    return None if is_invalid is None else is_invalid.any(axis=tuple(range(is_invalid.ndim - 1)))


@RULES.register(Subtensor, AdvancedSubtensor, props=("idx_list",))
def _make_gather_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    shape = examples[0].shape[:-1]
    if any(is_varying[1:]):
        look_up_flat_indices = _make_index_lookup(op, shape, examples[1:], is_varying[1:])

        def gather_varying(x: Array, *indices: Array) -> list[Array | None]:
            flat_indices, is_invalid = look_up_flat_indices(*indices)
            values = x.take(flat_indices * x.shape[-1] + np.arange(x.shape[-1]))
            if is_invalid is None:
                return [values, None]
            return [fill_invalid(values, is_invalid), _find_failed_points(is_invalid)]

        return gather_varying
    if isinstance(op, Subtensor):
        index = indices_from_subtensor([index.item() for index in examples[1:]], op.idx_list)
        return lambda x, *_: x[index]
    fixed_indices, size = _compute_flat_indices(op, shape, examples[1:]), math.prod(shape)
    return lambda x, *_: x.reshape(size, x.shape[-1]).take(fixed_indices, axis=0)


@RULES.register(IncSubtensor, AdvancedIncSubtensor, props=SCATTER_PROPS)
def _make_scatter_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    shape, dtype = examples[0].shape[:-1], node.outputs[0].dtype
    size = math.prod(shape)
    accumulates = not (
        op.set_instead_of_inc or (isinstance(op, AdvancedIncSubtensor) and op.ignore_duplicates)
    )
    if any(is_varying[2:]):
        if not accumulates or np.dtype(dtype).kind == "c":
            raise NotImplementedError(f"{op} has an index that varies from point to point")
        look_up_flat_indices = _make_index_lookup(op, shape, examples[2:], is_varying[2:])

        def add_varying(x: Array, y: Array, *indices: Array) -> list[Array | None]:
            flat_indices, is_invalid = look_up_flat_indices(*indices)
            flat_indices, y = np.broadcast_arrays(flat_indices, y)
            point_count = y.shape[-1]
            sums = np.bincount(
                (flat_indices * point_count + np.arange(point_count)).ravel(), y.ravel(), size * point_count
            )
            return [(x + sums.reshape(*shape, point_count)).astype(dtype), _find_failed_points(is_invalid)]

        return add_varying

    flat_indices = _compute_flat_indices(op, shape, examples[2:])
    row_indices, restore_shape = flat_indices.ravel(), make_reshape_step(shape)

    def flatten_update(y: Array) -> Array:
        if y.shape[:-1] != flat_indices.shape:
            y = np.broadcast_to(y, (*flat_indices.shape, y.shape[-1]))
        return y.reshape(flat_indices.size, y.shape[-1])

    if accumulates and len(np.unique(flat_indices)) < flat_indices.size:
        from scipy import sparse

        # A sparse matrix product sums the updates at duplicate indices.
        summation_matrix = sparse.csc_array(
            (np.ones(flat_indices.size, dtype), row_indices, np.arange(flat_indices.size + 1)),
            (size, flat_indices.size),
        )
        return lambda x, y, *_: (x + restore_shape(summation_matrix @ flatten_update(y))).astype(
            dtype, copy=False
        )

    def write_update(x: Array, y: Array, *_: Array) -> Array:
        result, update = np.empty((size, max(x.shape[-1], y.shape[-1])), dtype), flatten_update(y)
        result[:] = x.reshape(size, x.shape[-1])
        result[row_indices] = update if op.set_instead_of_inc else result[row_indices] + update
        return restore_shape(result)

    return write_update
