"""A pullback of the symmetric eigendecomposition that stays accurate where eigenvalues coincide.

PyTensor divides by every gap between eigenvalues. The null space of a low-rank kernel has gaps of the size of
rounding errors, whose reciprocals ruin the whole gradient.
"""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Variable
from pytensor.tensor.linalg.decomposition.eigen import Eigh

from vbrefine_pymc.graph.inner_graphs import get_core_op

# Of the largest eigenvalue. It balances the error of dropping a rotation against that of rounding.
MIN_RELATIVE_GAP = 1e-10


def is_symmetric_eigendecomposition(node: Apply) -> bool:
    return (
        isinstance(get_core_op(node.op), Eigh) and len(node.inputs) == 1 and node.inputs[0].dtype == "float64"
    )


def pull_back_eigendecomposition(node: Apply, cotangents: Sequence[Variable]) -> list[Variable]:
    """Rotations within an eigenspace are dropped: a density cannot depend on that choice of basis."""
    values, vectors = node.outputs
    value_cotangent, vector_cotangent = (
        pt.zeros_like(output) if isinstance(cotangent.type, DisconnectedType) else cotangent
        for output, cotangent in zip(node.outputs, cotangents, strict=True)
    )
    gaps = values[..., None, :] - values[..., None]
    is_distinct = pt.abs(gaps) > MIN_RELATIVE_GAP * pt.abs(values).max(axis=-1)[..., None, None]
    rotations = (vectors.mT @ vector_cotangent) * is_distinct / pt.switch(is_distinct, gaps, 1.0)
    gradient = (vectors * value_cotangent[..., None, :] + vectors @ rotations) @ vectors.mT
    # The op reads one triangle, each of whose entries stands for its mirror image too.
    triangle = pt.tril(gradient) + pt.tril(gradient.mT, -1)
    return [triangle if get_core_op(node.op).lower else triangle.mT]
