"""Turns a model's graphs into pure functions of its free values and its data."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Variable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.xtensor.type import XTensorSharedVariable

from vbrefine.arrays import Array
from vbrefine_pymc.compat import copy_inner_graph
from vbrefine_pymc.graph.corrections import (
    fill_unread_elements,
    fold_scalar_constants,
    stabilize_log_complement,
)
from vbrefine_pymc.graph.parameter_checks import replace_parameter_checks
from vbrefine_pymc.graph.precision import copy_node_in_float64, copy_node_with_casts, is_float32
from vbrefine_pymc.graph.rewriting import apply_rewrites, copy_node, rebuild_graph, use_float64
from vbrefine_pymc.graph.sparse_matrices import fold_sparse_matrices

# Elements; empirical. A larger constant becomes an input, so that rewrites and compilers do not process it.
LARGE_DATA_SIZE = 50_000
SHARED_ARRAY_TYPES = (TensorSharedVariable, XTensorSharedVariable)  # of `pm.Data` and `pymc.dims.Data`

# The axis lengths that a graph is specialised to. Other axes accept any length. None stands for all lengths.
type StaticLengths = Collection[int] | None


@dataclass(frozen=True, eq=False)
class Graph:
    """A function of one point and of the data. It is valid for all data with the same shape signatures.

    Attributes:
        inputs: One variable for each free value.
        data: Maps each data input to the shared variable or constant that supplies its value.
        outputs: Variables computed from `inputs` and the keys of `data`.
    """

    inputs: Sequence[Variable]
    data: dict[Variable, Variable]
    outputs: Sequence[Variable]

    def get_data_values(self) -> list[Array]:
        return list(self.get_data_by_input().values())

    def get_data_by_input(self) -> dict[Variable, Array]:
        return {data_input: get_value(source) for data_input, source in self.data.items()}

    def is_large(self) -> bool:
        return sum(value.size for value in self.get_data_values()) > LARGE_DATA_SIZE

    def with_static_shapes(self) -> Graph:
        """Return this graph specialised to the current lengths of its data."""
        if not any(None in x.type.shape or _is_integer_scalar(source) for x, source in self.data.items()):
            return self
        outputs = rebuild_graph(self.outputs, {x: as_tensor(source) for x, source in self.data.items()})
        return extract_graph(outputs, {x: x.type.shape for x in self.inputs})


def get_value(source: Variable) -> Array:
    """Return the value of a constant or a shared variable, without copying it."""
    return source.data if isinstance(source, Constant) else source.get_value(borrow=True)


def get_shape_signature(
    source: Variable, static_lengths: StaticLengths = None
) -> tuple[tuple[int | None, ...], Hashable]:
    """Return the properties of the data in `source` that an extracted graph is specialised to.

    Returns:
        The shape, with None for each axis that accepts any length; and the bytes of the value if it may
        determine other shapes, as a boolean mask or an integer scalar does, or else None.
    """
    value = get_value(source)

    def is_static(length: int) -> bool:
        return static_lengths is None or length in static_lengths

    if source.dtype == "bool" or (_is_integer_scalar(source) and is_static(int(value))):
        return value.shape, value.tobytes()
    return tuple(length if is_static(length) else None for length in value.shape), None


def _is_integer_scalar(source: Variable) -> bool:
    return source.ndim == 0 and "int" in source.dtype


def find_shared_variables(outputs: Iterable[Variable]) -> list[Variable]:
    return [variable for variable in ancestors(outputs) if isinstance(variable, SHARED_ARRAY_TYPES)]


def is_random(outputs: Iterable[Variable]) -> bool:
    """Return whether any of `outputs` depends on a random number generator."""
    return any(isinstance(variable.type, RandomType) for variable in ancestors(outputs))


def as_tensor(variable: Variable) -> Variable:
    """`pt.as_tensor`, extended to the labelled tensors of `pymc.dims` models."""
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def extract_graph(
    outputs: Sequence[Variable],
    shapes: dict[Variable, tuple[int, ...]],
    check_bounds: bool = True,
    static_lengths: StaticLengths = None,
) -> Graph:
    """Copy a graph onto new float64 or int64 inputs of fixed shapes, and make it numerically stable.

    Args:
        outputs: Variables of the model's graph, which is not modified.
        shapes: The shape of each value variable, in the order of `Graph.inputs`.
        check_bounds: Whether an invalid parameter gives -inf. If False, parameter checks are removed.
        static_lengths: The lengths of the data's axes that the graph is specialised to.
    """
    inputs = [
        pt.TensorType("float64" if "float" in value.dtype else "int64", shape)(value.name)
        for value, shape in shapes.items()
    ]
    outputs = fold_sparse_matrices([as_tensor(output) for output in outputs])
    data_replacements = _build_data_replacements(outputs, static_lengths)
    data = {new: source for source, new in data_replacements.items() if not isinstance(new, Constant)}
    replacements = {
        old: old.type.clone(dtype=new.dtype).filter_variable(new) if hasattr(old.type, "dims") else new
        for old, new in (dict(zip(shapes, inputs, strict=True)) | data_replacements).items()
    }
    with use_float64():
        transform = copy_node_in_float64 if any(map(is_float32, shapes)) else copy_node_with_casts
        outputs = replace_parameter_checks(rebuild_graph(outputs, replacements, transform), check_bounds)
        outputs = fold_scalar_constants(rebuild_graph(outputs, transform=fill_unread_elements))
    outputs = apply_rewrites(outputs, ("lower_xtensor", "ShapeOpt", "canonicalize", "stabilize"))
    return Graph(inputs, data, rebuild_graph(outputs, transform=stabilize_log_complement))


def _build_data_replacements(
    outputs: Sequence[Variable], static_lengths: StaticLengths
) -> dict[Variable, Variable]:
    """Map each shared variable and large constant to a new input, or a constant if it determines shapes."""
    replacements = {}
    for source in ancestors(outputs):
        is_large_constant = isinstance(source, pt.TensorConstant) and source.data.size > LARGE_DATA_SIZE
        if is_large_constant or isinstance(source, SHARED_ARRAY_TYPES):
            shape, static_value = get_shape_signature(source, None if is_large_constant else static_lengths)
            if static_value is None:
                replacements[source] = pt.TensorType(source.dtype, shape)(source.name)
            else:
                replacements[source] = pt.constant(get_value(source), dtype=source.dtype)
    return replacements


def inline_and_canonicalize(outputs: Sequence[Variable]) -> list[Variable]:
    """`inline_graphs`, followed by PyTensor's `canonicalize` rewrites."""
    return apply_rewrites(inline_graphs(outputs), ("canonicalize",))


def inline_graphs(outputs: Sequence[Variable]) -> list[Variable]:
    """Copy the graph, with each OpFromGraph replaced by its inner graph."""
    return rebuild_graph(outputs, transform=_inline_node)


def _inline_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
    if not isinstance(node.op, OpFromGraph):
        return copy_node(node, inputs)
    inner_inputs, inner_outputs = copy_inner_graph(node.op)
    return rebuild_graph(inner_outputs, dict(zip(inner_inputs, inputs, strict=True)), _inline_node)
