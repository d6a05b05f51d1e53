import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest

from vbrefine_pymc.graph.branches import merge_data_branches
from vbrefine_pymc.graph.interpreter import interpret_graph
from vbrefine_pymc.graph.matching import get_scalar_op_type
from vbrefine_pymc.graph.rewriting import iterate_nodes

X, Y = pt.dvector("x"), pt.lvector("y")
VALUES = {X: np.array([-800, -1.5, 0, 2, 800, np.inf]), Y: np.array([1, 0, 1, 1, 0, 1])}


@pytest.mark.parametrize(
    ("condition", "first", "second", "softplus_count"),
    [
        (Y, -pt.softplus(-X), -pt.softplus(X), 1),
        (Y, pt.softplus(X), pt.softplus(-X), 1),
        (Y, pt.softplus(X + 1), pt.softplus(X[0][None]), 1),
        (Y, pt.softplus(X), -pt.softplus(2 * X), 2),
        (X > 0, pt.softplus(X), pt.softplus(-X), 2),
    ],
)
def test_merged_branches_keep_their_values(condition, first, second, softplus_count):
    original = pt.switch(condition, first, second)
    merged = merge_data_branches(original, {X})
    with np.errstate(all="ignore"):
        actual, expected, swapped = interpret_graph(
            [merged, original, pt.switch(condition, second, first)], VALUES
        )
    np.testing.assert_array_equal(actual, expected)
    assert not np.array_equal(actual, swapped)
    op_types = [get_scalar_op_type(node.outputs[0]) for node in iterate_nodes([merged])]
    assert op_types.count(ps.Softplus) == softplus_count
