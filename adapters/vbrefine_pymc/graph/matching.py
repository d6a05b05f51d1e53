"""Recognises constants, and the elementwise op that computes a variable."""

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Variable
from pytensor.graph.basic import Constant
from pytensor.tensor.elemwise import Elemwise


def get_scalar_op_type(variable: Variable) -> type | None:
    """Return the class of the scalar op, or None unless `variable` is the output of an `Elemwise`."""
    op = variable.owner and variable.owner.op
    return type(op.scalar_op) if type(op) is Elemwise else None


def is_square(variable: Variable) -> bool:
    """Return whether `variable` is the square of its first operand."""
    if get_scalar_op_type(variable) is ps.Pow:
        return is_scalar_constant(variable.owner.inputs[1], 2)
    return get_scalar_op_type(variable) is ps.Sqr


def is_negative_infinity(variable: Variable) -> bool:
    return isinstance(variable, Constant) and bool(np.all(np.isneginf(variable.data)))


def is_scalar_constant(variable: Variable, value: float) -> bool:
    return isinstance(variable, Constant) and variable.data.size == 1 and variable.data.item() == value
