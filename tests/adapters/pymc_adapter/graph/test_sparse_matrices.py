import tracemalloc

import numpy as np
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from scipy import sparse

from vbrefine_pymc.graph import sparse_matrices
from vbrefine_pymc.graph.interpreter import interpret_graph
from vbrefine_pymc.graph.sparse_matrices import fold_sparse_matrices
from vbrefine_pymc.target import PyMCTarget

NODE_COUNT = 230  # enough for the matrix to be treated as sparse


def build_adjacency(node_count, offset):
    """A path, with further edges between the nodes that are `offset` apart, in a shuffled order."""
    upper = np.eye(node_count, k=1, dtype=int) | np.eye(node_count, k=offset, dtype=int)
    order = np.random.default_rng(0).permutation(node_count)
    return (upper | upper.T)[order][:, order]


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_icar_gradient_is_that_of_graph_laplacian(backend):
    adjacency, point = build_adjacency(NODE_COUNT, 3), np.random.default_rng(1).normal(size=NODE_COUNT)
    with pm.Model() as model:
        pm.ICAR("field", W=adjacency, zero_sum_stdev=0.5)
    expected = adjacency @ point - adjacency.sum(axis=0) * point - point.sum() / (0.5 * NODE_COUNT) ** 2
    np.testing.assert_allclose(PyMCTarget(model, backend).evaluate(point[None])[1][0], expected)


@pytest.mark.parametrize("offset", [3, 15], ids=["narrow band", "wide band"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_car_density_matches_dense_formula(convert, offset):
    adjacency, field = build_adjacency(NODE_COUNT, offset), np.random.default_rng(1).normal(size=NODE_COUNT)
    with pm.Model() as model:
        pm.CAR("field", np.zeros(NODE_COUNT), convert(adjacency), pm.Flat("alpha"), 1.0)
    target, degrees = PyMCTarget(model, "numpy"), adjacency.sum(axis=0)
    precision = np.diag(degrees) - 0.8 * adjacency
    expected = (np.linalg.slogdet(precision)[1] - np.log(degrees).sum() - field @ precision @ field) / 2
    density, gradient = target.evaluate(np.append(0.8, field)[None])
    np.testing.assert_allclose(density, expected)
    np.testing.assert_allclose(gradient[0, 1:], -precision @ field)


@pytest.mark.parametrize(
    "build_output",
    [
        lambda matrix, x: matrix @ x,
        lambda matrix, x: x.T @ (2 * matrix) @ matrix,
        lambda matrix, x: (matrix + 1) @ x,  # no longer sparse
        lambda matrix, x: (matrix * np.arange(NODE_COUNT)).sum(axis=1) + matrix.sum() + matrix[0],
        lambda matrix, x: pt.stack(pt.triu(matrix, 2).nonzero()),
        lambda matrix, x: pytensor.sparse.dot(sparse.csr_matrix(matrix.data[:5]), x[:, 0]),
    ],
)
def test_folded_graph_has_value_of_original(build_output):
    rng, x = np.random.default_rng(2), pt.dmatrix("x")
    matrix = pt.constant(build_adjacency(NODE_COUNT, 3) * rng.normal(size=(NODE_COUNT, NODE_COUNT)))
    output, value = build_output(matrix, x), rng.normal(size=(NODE_COUNT, 2))
    actual, expected = (interpret_graph(y, {x: value})[0] for y in (fold_sparse_matrices([output]), [output]))
    np.testing.assert_allclose(actual, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("is_folded", [True, False])
def test_icar_target_allocates_no_dense_matrix_only_if_folded(is_folded, monkeypatch):
    if not is_folded:
        monkeypatch.setattr(sparse_matrices, "CONFIG", sparse_matrices.CONFIG._replace(max_density=0))
    for node_count in (NODE_COUNT, 1000):  # the first pass performs the lazy imports
        adjacency = build_adjacency(node_count, 3)
        with pm.Model() as model:
            pm.Poisson("y", pt.exp(pm.ICAR("field", W=adjacency)), observed=np.ones(node_count))
        tracemalloc.start()
        try:
            target = PyMCTarget(model)
            point = target.initial_point({})[None]
            np.testing.assert_allclose(target.density_once(point), target.evaluate(point)[0])
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (peak_bytes < adjacency.nbytes / 2) == is_folded
