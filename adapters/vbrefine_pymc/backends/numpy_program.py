"""Translates a graph into a sequence of NumPy calls on a batch of points. It needs no compiler.

This is partial evaluation: nodes that depend only on the data are computed once, when the data are bound. The
others become steps that read and write a list of slots, and a slot is freed after its last use.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from pytensor.graph import Apply, Variable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scalar import Second
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i

import vbrefine_pymc.backends.numpy_indexing_rules
import vbrefine_pymc.backends.numpy_linalg_rules
import vbrefine_pymc.backends.numpy_ode_rules  # noqa: F401  (these modules register their rules)
from vbrefine.arrays import Array
from vbrefine_pymc.backends.numpy_rules import Step, fill_invalid, make_batched_step
from vbrefine_pymc.graph.costs import count_loop_nodes, estimate_cost_ns
from vbrefine_pymc.graph.interpreter import get_known_value, make_node_function

type ArgumentGetter = Callable[[list[Any]], Sequence[Any]]
# A step, the getter of its arguments, the slot or slots for its result, and the slots to free after it.
type Instruction = tuple[Step, ArgumentGetter, int | slice, list[int]]


@dataclass(frozen=True, eq=False)
class NumPyProgram:
    """The steps that depend on the point, for one set of data.

    Inputs and outputs have the batch as their last axis. A point-independent output has length one there.
    At a point where an op would raise, as for an index out of range, every floating-point output that depends
    on that op has a non-finite value. Other points are unaffected.

    Attributes:
        instructions: In execution order.
        initial_slots: The slots after the inputs: constants, and None for those that instructions fill.
        output_slots: The slot of each output.
        cost_ns: The estimated time per point.
        loop_node_count: The total size of the bodies of its scalar loops.
        max_array_size: The element count per point of the largest intermediate array.
        failure_masks: For each step that can fail, the slot of its mask and the dependent outputs' indices.
        empty_outputs: The outputs for a batch of no points.
    """

    instructions: list[Instruction]
    initial_slots: list[Any]
    output_slots: list[int]
    cost_ns: float
    loop_node_count: int
    max_array_size: int
    failure_masks: list[tuple[int, list[int]]]
    empty_outputs: list[Array]

    def __call__(self, *inputs: Array) -> list[Array]:
        for array in inputs:
            if array is not None and not array.shape[-1]:  # an unread input may be None
                return list(self.empty_outputs)
        values = [*inputs, *self.initial_slots]
        for step, get_arguments, destination, dead_slots in self.instructions:
            values[destination] = step(*get_arguments(values))
            for slot in dead_slots:  # freeing them keeps the working set in the CPU cache
                values[slot] = None
        outputs = [values[slot] for slot in self.output_slots]
        for slot, output_indices in self.failure_masks:
            if values[slot] is not None:
                for index in output_indices:
                    outputs[index] = _invalidate_points(outputs[index], values[slot])
        return outputs


def _invalidate_points(output: Array, has_failed: Array) -> Array:
    """Write NaN at the failed points where a comparison, a switch or an integer dtype has removed it.

    Where the NaN did reach the output, the other elements remain: they may be terms of independent latents.
    """
    return fill_invalid(output, has_failed & np.isfinite(output).all(axis=tuple(range(output.ndim - 1))))


class ExecutionPlan:
    """A graph in topological order, with a slot for each value. Built once, and bound to each dataset."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self._inputs, varying = list(inputs), set(inputs)
        slots: dict[Hashable, int] = {variable: slot for slot, variable in enumerate(inputs)}
        self._nodes: list[_FixedNode | _VaryingNode] = []
        for node in toposort(outputs):
            is_varying = [variable in varying for variable in node.inputs]
            if any(is_varying[1:] if _reads_only_shape_of_first_input(node) else is_varying):
                self._nodes.append(_VaryingNode(node, is_varying, slots))
                varying.update(node.outputs)
            else:
                self._nodes.append(
                    _FixedNode(node, [slots[x] if x in varying else None for x in node.inputs])
                )
        self._fixed_outputs = [(slots.setdefault(y, len(slots)), y) for y in outputs if y not in varying]
        self._output_slots, self._slot_count = [slots[output] for output in outputs], len(slots)
        self._varying_slots = {slots[variable] for variable in varying}
        leaves = set(graph_inputs(outputs)).difference(inputs)
        self._reads_data = not all(isinstance(leaf, Constant) for leaf in leaves)
        self._cached_program: NumPyProgram | None = None
        self._loop_node_count = sum(count_loop_nodes(node.op) for node in toposort(outputs))
        self._analyze_liveness()

    def _analyze_liveness(self) -> None:
        """Set `dead_slots` and `output_bits` on each node that an output depends on."""
        live_slots: dict[int, int] = {}  # by slot, a bit set of the outputs that depend on it
        for index, slot in enumerate(self._output_slots):
            live_slots[slot] = live_slots.get(slot, 0) | 1 << index
        for node in reversed(self._nodes):
            if isinstance(node, _VaryingNode) and not live_slots.keys().isdisjoint(node.output_slots):
                node.dead_slots = [
                    slot
                    for slot in set(node.input_slots)
                    if slot not in live_slots and slot in self._varying_slots
                ]
                for slot in node.output_slots:
                    node.output_bits |= live_slots.get(slot, 0)
                for slot in node.input_slots:
                    live_slots[slot] = live_slots.get(slot, 0) | node.output_bits

    def bind(self, data: Mapping[Variable, Array], examples: Sequence[Array] | None = None) -> NumPyProgram:
        """Compute the point-independent values, and build the other steps by running them on one point.

        Args:
            data: The value of each data input.
            examples: The inputs for that point, each with a last axis of length one. Zeros by default.

        Raises:
            NotImplementedError: An op has no NumPy rule.
            IndexError, ValueError: A point-independent index or shape is invalid.
        """
        if self._cached_program is not None:
            return self._cached_program
        fixed_values: dict[Variable, Any] = dict(data)
        values: list[Any] = [None] * self._slot_count
        values[: len(self._inputs)] = examples or [
            np.zeros((*x.type.shape, 1), x.dtype) for x in self._inputs
        ]
        instructions: list[Instruction] = []
        failure_masks, cost_ns, max_array_size = [], 0.0, 1
        for node in self._nodes:
            if isinstance(node, _FixedNode):
                node.compute_outputs(fixed_values, values)
                continue
            step, destination = node.bind_step(fixed_values, values)
            if node.dead_slots is None:
                continue
            instructions.append((step, node.get_arguments, destination, node.dead_slots))
            cost_ns += node.cost_ns
            max_array_size = max(
                max_array_size, values[node.output_slots[0]].size, getattr(step, "max_array_size", 1)
            )
            if isinstance(destination, slice) and destination.stop > node.failure_slot:
                indices = [index for index in range(len(self._output_slots)) if node.output_bits >> index & 1]
                failure_masks.append((node.failure_slot, indices))
        for slot, output in self._fixed_outputs:
            values[slot] = _add_batch_axis(get_known_value(output, fixed_values))
        empty_outputs = [
            np.empty((*values[slot].shape[:-1], 0), values[slot].dtype) for slot in self._output_slots
        ]
        for slot in self._varying_slots:
            values[slot] = None
        initial_slots = values[len(self._inputs) :]
        program = NumPyProgram(
            instructions,
            initial_slots,
            self._output_slots,
            cost_ns,
            self._loop_node_count,
            max_array_size,
            failure_masks,
            empty_outputs,
        )
        self._cached_program = None if self._reads_data else program
        return program


class _FixedNode:
    """A point-independent node. It may read the shape of a varying input, which then has a slot."""

    def __init__(self, node: Apply, input_slots: list[int | None]) -> None:
        self._outputs, self._inputs = node.outputs, list(zip(node.inputs, input_slots, strict=True))
        self._function = make_node_function(node)

    def compute_outputs(self, fixed_values: dict[Variable, Any], values: list[Any]) -> None:
        """Add the node's outputs to `fixed_values`."""
        arguments = [
            get_known_value(variable, fixed_values) if slot is None else values[slot][..., 0]
            for variable, slot in self._inputs
        ]
        fixed_values.update(zip(self._outputs, self._function(*arguments), strict=True))


class _VaryingNode:
    """A node that runs on every batch. Its step is rebuilt only if it reads data or its input shapes change.

    The constructor adds the node's slots to `slots`.
    """

    def __init__(self, node: Apply, is_varying: list[bool], slots: dict[Hashable, int]) -> None:
        self._node, self._is_varying = node, is_varying
        # A ufunc is faster on a 0-d operand than on one that it must broadcast.
        prefers_0d = isinstance(node.op, Elemwise) and not isinstance(node.op.scalar_op, Second)
        keys = [x if varies else (x, prefers_0d) for x, varies in zip(node.inputs, is_varying, strict=True)]
        self.input_slots = [slots.setdefault(key, len(slots)) for key in keys]
        self.output_slots = range(len(slots), len(slots) + len(node.outputs))
        slots |= zip(node.outputs, self.output_slots, strict=True)
        self.failure_slot = slots[node] = len(slots)  # directly after the outputs, as the step returns it
        self.get_arguments = _make_argument_getter(self.input_slots)
        self.output_bits = 0  # a bit set of the graph's outputs that depend on this node
        self.dead_slots: list[int] | None = None  # None if only its shape is read, so that it need not run
        self.cost_ns = 0.0
        self._fixed_inputs = [(slots[key], *key) for key in keys if isinstance(key, tuple)]
        self._reads_data = not all(isinstance(variable, Constant) for _, variable, _ in self._fixed_inputs)
        self._input_shapes: list[tuple[int, ...]] | None = None

    def bind_step(self, fixed_values: dict[Variable, Any], values: list[Any]) -> tuple[Step, int | slice]:
        """Return the step and its destination slots, and run it on the example point in `values`."""
        for slot, variable, prefers_0d in self._fixed_inputs:
            if values[slot] is None:
                value = _add_batch_axis(get_known_value(variable, fixed_values))
                values[slot] = value.reshape(()) if prefers_0d and value.size == 1 else value
        examples = self.get_arguments(values)
        input_shapes, first_slot = [example.shape for example in examples], self.output_slots[0]
        has_new_shapes = input_shapes != self._input_shapes
        self._input_shapes = None  # if the step raises, the next call must rebuild it
        if has_new_shapes or self._reads_data:
            self._step = make_batched_step(self._node.op, self._node, list(examples), self._is_varying)
        results = self._step(*examples)
        destination = (
            slice(first_slot, first_slot + len(results)) if isinstance(results, list) else first_slot
        )
        values[destination], self._input_shapes = results, input_shapes
        if has_new_shapes:
            *shapes, output_shape = (x.shape[:-1] for x in (*examples, values[first_slot]))
            self.cost_ns = getattr(self._step, "cost_ns", None) or estimate_cost_ns(
                self._node.op, shapes, output_shape
            )
        return self._step, destination


def _add_batch_axis(value: Any) -> Array:
    if hasattr(value, "tocsr"):
        raise NotImplementedError("sparse matrices have no batched NumPy form")
    return np.asarray(value)[..., None]


def _reads_only_shape_of_first_input(node: Apply) -> bool:
    """Gradients have many such nodes, whose outputs are point-independent even if that input is not."""
    op_type = type(node.op)
    return op_type in (Shape, Shape_i) or (op_type is Elemwise and type(node.op.scalar_op) is Second)


def _make_argument_getter(slots: list[int]) -> ArgumentGetter:
    """`itemgetter` of a single index would return the value itself, and not a sequence."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))
