"""Merges the branches of a switch on the data where both apply the same functions.

A switch evaluates both branches for every row. A Bernoulli likelihood, switch(y, f(-x), f(x)), becomes
f(sign * x) with a sign that depends only on the data. That halves its cost, and that of its gradient.
"""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable

from vbrefine_pymc.graph.matching import get_scalar_op_type
from vbrefine_pymc.graph.rewriting import copy_node, find_dependents, rebuild_graph


def merge_data_branches(output: Variable, free_inputs: set[Variable]) -> Variable:
    """Return an equal graph. `free_inputs` are the graph's inputs that are not data."""
    dependents = find_dependents([output], free_inputs)

    def merge_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
        is_switch = get_scalar_op_type(node.outputs[0]) is ps.Switch
        if is_switch and node.inputs[0] not in dependents and _have_same_function(*inputs[1:]):
            return [_merge_branches(*inputs)]
        return node.outputs if inputs == node.inputs else copy_node(node, inputs)

    return rebuild_graph([output], transform=merge_node)[0]


def _merge_branches(condition: Variable, first: Variable, second: Variable) -> Variable:
    if _have_same_function(first, second):
        return first.owner.op(_merge_branches(condition, first.owner.inputs[0], second.owner.inputs[0]))
    for negated, operand, sign in [(first, second, np.float64(-1)), (second, first, np.float64(1))]:
        if get_scalar_op_type(negated) is ps.Neg and negated.owner.inputs[0] is operand:
            return operand * pt.switch(condition, sign, -sign)
    return pt.switch(condition, first, second)


def _have_same_function(first: Variable, second: Variable) -> bool:
    """Return whether both are the same elementwise function of one float64 operand."""
    return (
        None not in (get_scalar_op_type(first), get_scalar_op_type(second))
        and first.owner.op == second.owner.op
        and len(first.owner.outputs) == 1
        and all([x.dtype for x in branch.owner.inputs] == ["float64"] for branch in (first, second))
    )
