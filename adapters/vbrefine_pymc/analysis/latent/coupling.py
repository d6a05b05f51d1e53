"""Tells, without reading the data, whether a model is more than a regression or a hierarchy of one factor."""

import math
from collections.abc import Callable, Hashable

from pytensor.graph import Apply, Variable
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, Subtensor

from vbrefine_pymc.analysis.latent.operators import get_factor_indices, is_matrix_product
from vbrefine_pymc.analysis.latent.partition import PARTITION, Degree, Partition

# Outputs for each input, above which a constant matrix is a design matrix and not a precision (empirical).
MAX_OPERATOR_ROW_RATIO = 2


def has_coupled_latents(partition: Partition) -> bool:
    """Return whether some op couples many latents, or many are combined or indexed in two ways."""
    return _has_coupling(partition, partition.is_traced)


def has_nonlinear_coupling(partition: Partition) -> bool:
    """The same for a nonlinear function of the latents, such as their constrained values."""
    return _has_coupling(
        partition, lambda x: x in partition.curvature_inputs and partition.get_degree(x) == Degree.NONLINEAR
    )


def _has_coupling(partition: Partition, is_relevant: Callable[[Variable], bool]) -> bool:
    mixings = set[Hashable]()
    for node in partition.nodes:
        operands = [
            x
            for x in node.inputs
            if is_relevant(x) and _count_elements(x) > PARTITION.max_hyperparameter_count
        ]
        if not (operands and is_relevant(node.outputs[0])):
            continue
        if _is_coupling(partition, node, operands[0]):
            return True
        if is_matrix_product(node):
            mixings.add(node)
        elif isinstance(node.op, Subtensor | AdvancedSubtensor):  # an intercept and a slope share an index
            mixings.add((node.op, *node.inputs[1:]))
    return len(mixings) > 1


def _is_coupling(partition: Partition, node: Apply, operand: Variable) -> bool:
    if isinstance(node.op, CumOp):
        return True
    if isinstance(node.op, AdvancedIncSubtensor) and not node.op.set_instead_of_inc:
        return True  # a product with a constant sparse matrix takes this form
    if not get_factor_indices(node):
        return False
    if any(
        partition.get_degree(x) == Degree.HYPER and _count_elements(x) > PARTITION.max_hyperparameter_count
        for x in node.inputs
    ):
        return True  # as a kernel or a spectral density is
    if any(hasattr(operand.type, "format") for operand in node.inputs):  # a sparse matrix
        return True
    is_operator = _count_elements(node.outputs[0]) <= MAX_OPERATOR_ROW_RATIO * _count_elements(operand)
    return is_operator and not hasattr(node.op, "scalar_op")


def _count_elements(variable: Variable) -> float:
    return math.prod(math.inf if length is None else length for length in variable.type.shape)
