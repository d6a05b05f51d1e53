"""Finds the part of a graph that treats rows independently, and copies it onto other rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import SymbolicOp
from pytensor.graph import Apply, Variable
from pytensor.graph.basic import Constant
from pytensor.tensor.basic import Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from vbrefine.arrays import Array
from vbrefine_pymc.graph.costs import estimate_node_cost_ns
from vbrefine_pymc.graph.extraction import Graph
from vbrefine_pymc.graph.inner_graphs import apply_op, has_inner_graph
from vbrefine_pymc.graph.precomputation import compute_values
from vbrefine_pymc.graph.rewriting import iterate_nodes

type RowVariable = tuple[Variable, int]  # a variable, and its axis of rows
type OperandAxes = list[int | None]  # each input's axis of rows, or None if all rows share the input


class DataGraph:
    """A graph with static data shapes. It computes the values that depend only on the data, and adds data."""

    def __init__(self, graph: Graph) -> None:
        self.sources = dict(graph.data)
        self._values: dict[Variable, Any] = graph.get_data_by_input()
        self._zeros = {x: np.zeros(x.type.shape, x.dtype) for x in graph.inputs}
        self._is_varying = dict.fromkeys(graph.inputs, True)

    def is_varying(self, variable: Variable) -> bool:
        """Return whether `variable` depends on the point."""
        if variable not in self._is_varying:
            for node in iterate_nodes([variable], self._is_varying):
                is_varying = any(self._is_varying.get(x, False) for x in node.inputs)
                self._is_varying |= dict.fromkeys(node.outputs, is_varying)
        return self._is_varying.get(variable, False)

    def get_value(self, variable: Variable) -> Array:
        if variable not in self._values:
            (self._values[variable],) = compute_values([variable], self._values)
        return np.asarray(self._values[variable])

    def get_shape(self, variable: Variable) -> tuple[int, ...]:
        if None not in variable.type.shape:
            return variable.type.shape
        return np.shape(compute_values([variable], self._values | self._zeros)[0])

    def add_data(self, value: Array) -> Variable:
        """Return a new data input that has `value`, which is not copied."""
        variable = pt.tensor(dtype=value.dtype.name, shape=value.shape)
        self.sources[variable], self._values[variable] = pytensor.shared(value, borrow=True), value
        return variable


class RowTracer:
    """Traces variables with `row_count` rows back to their leaves.

    A leaf is either data, or a varying array that is not computed row by row, such as a latent for each row.

    Raises:
        NotImplementedError: From any method, if a leaf has another length or an index is out of range.
    """

    def __init__(self, graph: DataGraph, row_count: int) -> None:
        self.graph, self.row_count = graph, row_count
        self._operand_axes: dict[RowVariable, OperandAxes | None] = {}  # None for a leaf

    def find_leaves(self, variables: Iterable[Variable]) -> list[RowVariable]:
        return [key for key in self._sort_ancestors(variables) if self._operand_axes[key] is None]

    def estimate_cost_ns(self, variables: Iterable[Variable]) -> float:
        """Estimate the time per row to compute `variables` from their leaves."""
        nodes = (key[0].owner for key in self._sort_ancestors(variables) if self._operand_axes[key])
        return sum(estimate_node_cost_ns(node, unknown_length=1) for node in nodes) / self.row_count

    def find_shared_operands(self, variables: Iterable[Variable]) -> set[Variable]:
        """Return the varying operands that all rows of `variables` share."""
        operands = (
            variable.owner.inputs[index]
            for variable, axis in self._sort_ancestors(variables)
            for index, operand_axis in enumerate(self._operand_axes[variable, axis] or ())
            if operand_axis is None
        )
        return set(filter(self.graph.is_varying, operands))

    def rebuild(
        self, variables: Sequence[Variable], leaves: Mapping[RowVariable, Variable]
    ) -> list[Variable]:
        """Copy `variables`, whose rows are their first axis, onto other values of their leaves."""
        copies = dict(leaves)
        for variable, axis in self._sort_ancestors(variables):
            if (axes := self._operand_axes[variable, axis]) is not None:
                op, pairs = variable.owner.op, zip(variable.owner.inputs, axes, strict=True)
                inputs = [x if x_axis is None else copies[x, x_axis] for x, x_axis in pairs]
                # Calling a SymbolicOp builds its inner graph for the new shapes.
                copies[variable, axis] = (
                    op(*inputs) if isinstance(op, SymbolicOp) else apply_op(op, inputs)[0]
                )
        return [copies.get((variable, 0), variable) for variable in variables]

    def select_rows(
        self, variables: Sequence[Variable], rows: Array | None, add_rows: Callable[[Array, int], Variable]
    ) -> list[Variable]:
        """Copy `variables` onto `rows`, or onto all rows for None.

        `add_rows` maps a data leaf's value on all rows, and its axis of rows, to its replacement.
        """
        leaves = {}
        for variable, axis in self.find_leaves(variables):
            if not self.graph.is_varying(variable):
                leaves[variable, axis] = add_rows(self.graph.get_value(variable), axis)
            else:
                leaves[variable, axis] = (
                    variable if rows is None else variable.take(self.graph.add_data(rows), axis)
                )
        return self.rebuild(variables, leaves)

    def _sort_ancestors(self, variables: Iterable[Variable]) -> list[RowVariable]:
        """Return the ancestors that have rows, in topological order."""
        ordered: dict[RowVariable, None] = {}
        stack = [(variable, 0) for variable in variables if has_rows(variable)]
        while stack:
            key = variable, _ = stack[-1]
            if key not in self._operand_axes:
                self._operand_axes[key] = self._find_operand_axes(*key)
            axes = self._operand_axes[key]
            pairs = zip(variable.owner.inputs, axes, strict=True) if axes else ()
            pending = [(x, axis) for x, axis in pairs if axis is not None and (x, axis) not in ordered]
            stack += pending
            if not pending:
                ordered[stack.pop()] = None
        return list(ordered)

    def _find_operand_axes(self, variable: Variable, axis: int) -> OperandAxes | None:
        node, is_varying = variable.owner, self.graph.is_varying(variable)
        if is_varying and node is not None and len(node.outputs) == 1:
            is_gather = type(node.op) is AdvancedSubtensor
            axes = self._trace_gather(node, axis) if is_gather else _trace_op(node, axis)
            if axes is not None:
                pairs = zip(node.inputs, axes, strict=True)
                return [index if index is not None and has_rows(x, index) else None for x, index in pairs]
        # The length of a varying array may itself vary, unless it is static.
        length = variable.type.shape[axis] if is_varying else self.graph.get_value(variable).shape[axis]
        if length != self.row_count:
            raise NotImplementedError(f"{variable} has {length} rows, and the sum has {self.row_count}")
        return None

    def _trace_gather(self, node: Apply, axis: int) -> OperandAxes | None:
        """Handle `x[:, ..., indices, ...]`, where the indices are adjacent integer arrays of data."""
        entries, (source, *indices) = node.op.idx_list, node.inputs
        positions = [position for position, entry in enumerate(entries) if not isinstance(entry, slice)]
        if (
            any(isinstance(entry, slice) and entry != slice(None) for entry in entries)
            or positions != list(range(positions[0], positions[0] + len(indices)))
            or any(index.dtype == "bool" or self.graph.is_varying(index) for index in indices)
        ):
            return None
        axes_from_end = positions[0] + max(index.ndim for index in indices) - axis
        if axis < positions[0] or axes_from_end < 1:
            return None
        for index, length in zip(indices, self.graph.get_shape(source)[positions[0] :], strict=False):
            values = self.graph.get_value(index)
            if values.min() < -length or values.max() >= length:
                raise NotImplementedError(f"{index} is out of range for an axis of length {length}")
        return [None, *(x.ndim - axes_from_end if x.ndim >= axes_from_end else None for x in indices)]


def has_rows(variable: Variable, axis: int = 0) -> bool:
    return variable.ndim > axis and not variable.type.broadcastable[axis]


def _trace_op(node: Apply, axis: int) -> OperandAxes | None:
    """Return None unless each row of the output, along `axis`, depends only on that row of the inputs."""
    op, op_type, input_count = node.op, type(node.op), len(node.inputs)
    if op_type in (Elemwise, LogAddExp, XLogY, XLog1PY):
        offsets = (node.outputs[0].ndim - x.ndim for x in node.inputs)
        return [axis - offset if axis >= offset else None for offset in offsets]
    if op_type is DimShuffle:
        return [op.new_order[axis]]
    if op_type is Dot:
        return [0, None] if axis == 0 else [None, 1]
    if isinstance(op, CAReduce | LogSumExp):
        return [[index for index in range(node.inputs[0].ndim) if index not in op.axis][axis]]
    if op_type in (Softmax, LogSoftmax, CumOp, Join):
        is_mixed = op.axis is None or axis in np.atleast_1d(op.axis) % node.outputs[0].ndim
        return None if is_mixed else [axis] * input_count
    if op_type is Subtensor and all(isinstance(index, Constant) for index in node.inputs[1:]):
        entries = [*op.idx_list, *[slice(None)] * (node.inputs[0].ndim - len(op.idx_list))]
        source_axis = [index for index, entry in enumerate(entries) if isinstance(entry, slice)][axis]
        return [source_axis, *[None] * (input_count - 1)] if entries[source_axis] == slice(None) else None
    if op_type is Blockwise and not has_inner_graph(op):
        if axis < op.batch_ndim(node):
            return [axis] * input_count if type(op.core_op) in (Dot, SolveTriangular) else None
        if type(op.core_op) is SolveTriangular and axis == op.batch_ndim(node) + 1:
            return [None, axis]
    return None
