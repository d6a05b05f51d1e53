"""Structural hashes of PyTensor graphs, equal across processes."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from pytensor.graph import Variable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.op import RNGConsumerOp

from vbrefine.arrays import split_into_slices
from vbrefine_pymc.compat import get_op_parameters
from vbrefine_pymc.graph.inner_graphs import unwrap_op

MAX_COPY_SIZE = 2**16  # elements; it only bounds the memory used
CALLBACK_OPS = ("DifferentialEquation", "FromFunctionOp", "JAXOp")  # built in, but call a user's function


def hash_graph(outputs: Sequence[Variable], inputs: Sequence[Variable] = ()) -> bytes:
    """Return a Merkle hash (Merkle, 1987) of the ops and constants that `outputs` depend on.

    `inputs` are identified by their index. Other leaves, shared variables included, are identified by name.
    """
    hashes = {variable: _hash_chunks([b"%d" % index]) for index, variable in enumerate(inputs)}
    op_hashes: dict[int, bytes] = {}

    def hash_variable(variable: Variable) -> bytes:
        if variable not in hashes:
            hashes[variable] = hash_value(variable.data if isinstance(variable, Constant) else variable.name)
        return hashes[variable]

    for node in toposort(outputs, blockers=inputs):
        if id(node.op) not in op_hashes:
            op_hashes[id(node.op)] = hash_value(node.op)
        node_hash = _hash_chunks([op_hashes[id(node.op)], *map(hash_variable, node.inputs)])
        hashes |= {output: node_hash + b"%d" % index for index, output in enumerate(node.outputs)}
    return _hash_chunks(map(hash_variable, outputs))


def has_opaque_op(outputs: Sequence[Variable]) -> bool:
    """Return whether the graph calls a user's Python code, whose behaviour no hash can capture."""

    def is_opaque(op: Any) -> bool:
        op = unwrap_op(op)
        if (inner_graph := getattr(op, "fgraph", None)) is not None:
            return has_opaque_op(inner_graph.outputs)
        # A random variable's sampler does not affect the density.
        is_built_in = isinstance(op, RNGConsumerOp) or type(op).__module__.startswith(("pytensor.", "pymc."))
        return not is_built_in or type(op).__name__ in CALLBACK_OPS

    return any(is_opaque(node.op) for node in toposort(outputs))


def hash_value(value: Any) -> bytes:
    """Hash an array, a primitive, a sequence or an op. Any other object contributes only its class name."""
    match value:
        case np.ndarray() | np.generic() if value.dtype != object:
            return _hash_chunks(chain([f"{value.dtype}{value.shape}".encode()], _iterate_bytes(value)))
        case None | bool() | int() | float() | str() | bytes() | slice() | np.dtype():
            return _hash_chunks([ascii(value).encode()])
        case list() | tuple():
            return _hash_chunks(map(hash_value, value))
        case _ if hasattr(value, "tocoo"):
            matrix = value.tocoo()
            return hash_value((matrix.shape, matrix.coords, matrix.data))
    chunks = [type(value).__name__.encode(), hash_value(get_op_parameters(value))]
    if (inner_graph := getattr(value, "fgraph", None)) is not None:
        chunks.append(hash_graph(inner_graph.outputs, inner_graph.inputs))
    if hasattr(value, "scalar_op"):  # a reduction's `__props__` omit it
        chunks.append(hash_value(value.scalar_op))
    return _hash_chunks(chunks)


def _iterate_bytes(value: Any) -> Iterator[memoryview]:
    """Yield an array's bytes in row-major order. One in another order is copied a few rows at a time."""
    rows = np.atleast_1d(value)
    for indices in split_into_slices(len(rows), len(rows) * MAX_COPY_SIZE // max(rows.size, 1)):
        yield np.ascontiguousarray(rows[indices]).reshape(-1).view(np.uint8).data


def _hash_chunks(chunks: Iterable[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()
