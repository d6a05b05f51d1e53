"""The rewrites that correct PyTensor's `stabilize` pass, against closed forms."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import linalg

from vbrefine_pymc.graph.corrections import (
    fill_unread_elements,
    fold_scalar_constants,
    stabilize_log_complement,
)
from vbrefine_pymc.graph.interpreter import interpret_graph
from vbrefine_pymc.graph.rewriting import apply_rewrites, rebuild_graph

PASSES = ("canonicalize", "stabilize")
MATRIX = np.random.default_rng(0).normal(size=(4, 4)) + 6 * np.eye(4)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("assume_a", ["gen", "sym", "her", "pos", "tridiagonal"])
def test_rewritten_solve_and_its_gradient_read_the_same_elements_as_scipy(assume_a, lower):
    matrix, vector = pt.tensor(shape=(4, 4)), np.arange(4.0)
    output = pt.linalg.solve(matrix, vector, assume_a=assume_a, lower=lower)[0]

    def solve_with_scipy(values):
        return linalg.solve(values, vector, assume_a=assume_a, lower=lower)[0]

    def matches_scipy(output):
        (output,) = apply_rewrites([output], PASSES)
        value, gradient = interpret_graph([output, pt.grad(output, matrix)], {matrix: MATRIX})
        steps = 1e-5 * np.eye(16).reshape(16, 4, 4)
        differences = [
            (solve_with_scipy(MATRIX + step) - solve_with_scipy(MATRIX - step)) / 2e-5 for step in steps
        ]
        return np.allclose([value, *gradient.ravel()], [solve_with_scipy(MATRIX), *differences])

    assert matches_scipy(*rebuild_graph([output], transform=fill_unread_elements))
    assert matches_scipy(output) == (assume_a == "gen" or (assume_a, lower) == ("pos", True))


@pytest.mark.parametrize(
    ("function", "value", "expected"), [(pt.sigmoid, 50.0, -50.0), (pt.exp, -1e-20, np.log(1e-20))]
)
def test_log_complement_is_finite_where_the_complement_rounds_to_zero(function, value, expected):
    x = pt.dscalar()
    outputs = [pt.log1p(-1.0 * function(x))]
    with np.errstate(divide="ignore"):
        assert interpret_graph(outputs, {x: value}) == [-np.inf]
    stabilized = rebuild_graph(apply_rewrites(outputs, PASSES), transform=stabilize_log_complement)
    assert interpret_graph(stabilized, {x: value})[0] == pytest.approx(expected)


def test_scalar_constants_are_folded_and_keep_their_type():
    x, log_gamma = pt.dvector(), pt.gammaln(pt.constant(np.float64(3)) + 1)
    (output,) = fold_scalar_constants([x * log_gamma])
    constant = output.owner.inputs[1]
    assert (constant.owner, constant.type) == (None, pt.TensorType("float64", (1,)))
    np.testing.assert_allclose(constant.data, [np.log(6)])
