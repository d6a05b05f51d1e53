"""Rewrites that correct or complete PyTensor's `canonicalize` and `stabilize` passes."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg.solvers.general import Solve

from vbrefine_pymc.graph.inner_graphs import (
    apply_op,
    contains_op,
    get_core_op,
    has_inner_graph,
    transform_inner_graph,
)
from vbrefine_pymc.graph.interpreter import interpret_graph, is_vectorized_node
from vbrefine_pymc.graph.matching import get_scalar_op_type, is_scalar_constant
from vbrefine_pymc.graph.rewriting import copy_node, iterate_nodes, rebuild_graph


def fill_unread_elements(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Make explicit which elements of its matrix a `Solve` reads. This must precede `stabilize`.

    The op reads one triangle of a symmetric matrix, or three diagonals of a tridiagonal one. Its gradient and
    PyTensor's rewrites assume that the other elements agree: `psd_solve_to_chol_solve` ignores `lower`.
    """
    if has_inner_graph(node.op) and contains_op(node.op, Solve):
        op = transform_inner_graph(node.op, lambda xs, ys: (xs, rebuild_graph(ys, {}, fill_unread_elements)))
        return apply_op(op, inputs)
    op = get_core_op(node.op)
    if type(op) is not Solve or op.assume_a not in ("sym", "her", "pos", "tridiagonal"):
        return copy_node(node, inputs)
    matrix, right_hand_side = inputs
    indices = pt.arange(matrix.shape[-1])
    offsets = indices[:, None] - indices
    if op.assume_a == "tridiagonal":
        filled = pt.where(abs(offsets) <= 1, matrix, 0)
    else:
        is_hermitian = op.assume_a != "sym" and "complex" in matrix.dtype
        mirrored = matrix.mT.conj() if is_hermitian else matrix.mT
        filled = pt.where(offsets >= 0 if op.lower else offsets <= 0, matrix, mirrored)
    return copy_node(node, [pt.specify_shape(filled, matrix.type.shape), right_hand_side])


def fold_scalar_constants(outputs: Sequence[Variable]) -> list[Variable]:
    """Fold the arithmetic of a prior's fixed parameters. PyTensor would import SciPy for one log gamma.

    If the log gamma of an array needs SciPy anyway, nothing is folded, so that equal terms cancel exactly.
    """
    results = (node.outputs[0] for node in iterate_nodes(outputs))
    needs_scipy = any(get_scalar_op_type(x) is ps.GammaLn and not all(x.type.broadcastable) for x in results)
    return list(outputs) if needs_scipy else rebuild_graph(outputs, transform=_fold_scalar_node)


def _fold_scalar_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
    outputs = copy_node(node, inputs)
    is_scalar = all(isinstance(x, pt.TensorConstant) and x.data.size == 1 for x in inputs)
    if not (is_scalar and type(node.op) in (Elemwise, DimShuffle) and is_vectorized_node(node)):
        return outputs
    with np.errstate(all="ignore"):
        values = interpret_graph(outputs, {})
    return [output.type.make_constant(value) for output, value in zip(outputs, values, strict=True)]


def stabilize_log_complement(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Rewrite log1p(-1 * sigmoid(x)) and log1p(-1 * exp(x)). This must follow `stabilize`.

    PyTensor's patterns expect a negation, which its canonical form lacks, so they match only in `specialize`.
    """
    if get_scalar_op_type(node.outputs[0]) is ps.Log1p and get_scalar_op_type(inputs[0]) is ps.Mul:
        sign, *factors = inputs[0].owner.inputs
        if is_scalar_constant(sign, -1) and len(factors) == 1 and factors[0].dtype == node.outputs[0].dtype:
            if get_scalar_op_type(factors[0]) is ps.Sigmoid:
                return [-pt.softplus(factors[0].owner.inputs[0])]
            if get_scalar_op_type(factors[0]) is ps.Exp:
                return [pt.log1mexp(factors[0].owner.inputs[0])]
    return copy_node(node, inputs)
