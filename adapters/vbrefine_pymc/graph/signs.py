"""Sign analysis: folds the comparisons that a transform decides, such as exp(x) > 0 or sigmoid(x) <= 1.

Such parameter checks are a quarter of the nodes of a regression. Where exp(x) underflows to zero, the density
without the check is either correct or not finite.
"""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.basic import Constant
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.special import Softmax

from vbrefine_pymc.graph.matching import get_scalar_op_type

# Elementwise nodes; empirical. It bounds the recursion, and a deeper comparison is evaluated at run time.
MAX_SEARCH_DEPTH = 8

# The result of `op(x, 0)` for x > 0.
_COMPARISON_RESULTS = {ps.GT: True, ps.GE: True, ps.NEQ: True, ps.LT: False, ps.LE: False, ps.EQ: False}
# The result of `op(x, bound)` for 0 <= x <= 1.
_PROBABILITY_RESULTS = {(ps.GE, 0): True, (ps.LT, 0): False, (ps.LE, 1): True, (ps.GT, 1): False}
_POSITIVITY_PRESERVING_OPS = (ps.Add, ps.Mul, ps.TrueDiv, ps.Reciprocal, ps.Sqr, ps.Sqrt, ps.Identity)


def fold_sign_comparison(node: Apply) -> list[Variable] | None:
    """Return constant outputs if `decide_comparison` decides `node`, and otherwise None."""
    result = decide_comparison(node)
    return None if result is None else [pt.fill(node.inputs[0], pt.constant(result, dtype="bool"))]


def decide_comparison(node: Apply) -> bool | None:
    """Return the result if `node` compares a positive value with 0, or a probability with 0 or 1."""
    op_type = get_scalar_op_type(node.outputs[0])
    if op_type not in _COMPARISON_RESULTS:
        return None
    value, bound = map(_strip_dimshuffles, node.inputs)
    if not (isinstance(bound, Constant) and bound.data.size == 1):
        return None
    if value.owner and isinstance(getattr(value.owner.op, "scalar_op", value.owner.op), ps.Sigmoid | Softmax):
        return _PROBABILITY_RESULTS.get((op_type, bound.data.item()))
    return _COMPARISON_RESULTS[op_type] if bound.data == 0 and _is_positive(value) else None


def _strip_dimshuffles(variable: Variable) -> Variable:
    while variable.owner is not None and isinstance(variable.owner.op, DimShuffle):
        variable = variable.owner.inputs[0]
    return variable


def _is_positive(variable: Variable, max_depth: int = MAX_SEARCH_DEPTH) -> bool:
    variable = _strip_dimshuffles(variable)
    if isinstance(variable, Constant):
        return bool((variable.data > 0).all())
    if variable.owner is None or not isinstance(variable.owner.op, Elemwise) or not max_depth:
        return False
    op, inputs = variable.owner.op.scalar_op, variable.owner.inputs
    if isinstance(op, ps.Pow):
        return _is_positive(inputs[0], max_depth - 1)
    return isinstance(op, ps.Exp) or (
        isinstance(op, _POSITIVITY_PRESERVING_OPS) and all(_is_positive(x, max_depth - 1) for x in inputs)
    )
