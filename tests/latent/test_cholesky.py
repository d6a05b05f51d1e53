"""The sparse factorisation against dense linear algebra, on random patterns."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial import Delaunay

from vbrefine.latent.cholesky import LowRankRoot, factorize_matrices
from vbrefine.latent.ordering import order_densely, order_sparsely, select_independent_set


def sample_precision(rng):
    """Return a positive definite matrix with random sparse entries and up to three dense rows."""
    size = rng.integers(2, 80)
    matrix = rng.normal(size=(size, size)) * (rng.random((size, size)) < rng.uniform(0, 3 / size))
    matrix[: rng.integers(4)] = rng.normal(size=size)
    matrix += matrix.T
    return matrix + np.diag(np.abs(matrix).sum(axis=1) + 0.1)


def sample_map_precision(rng, size):
    """Return a positive definite matrix on the adjacency of an irregular planar map."""
    triangles, matrix = Delaunay(rng.random((size, 2))).simplices, np.zeros((size, size))
    matrix[triangles, np.roll(triangles, 1, axis=1)] = -rng.uniform(0.5, 1, triangles.shape)
    matrix += matrix.T
    return matrix + np.diag(0.1 - matrix.sum(axis=1))


def assert_factor_matches_dense_algebra(matrix, ordering, rng):
    """The batch also has a multiple of `matrix`, and two that must fail without affecting the others."""
    identity, column = np.eye(len(matrix)), rng.normal(size=len(matrix))
    matrices = [matrix, matrix - 1.01 * np.linalg.eigvalsh(matrix)[0] * identity, np.nan * matrix, 3 * matrix]
    extended = np.array([np.column_stack([each, column]) for each in matrices])
    rows, columns = np.nonzero(extended[0])
    indices, values = ordering.locate_entries(rows, columns), np.zeros((4, ordering.value_count))
    values[:, indices[indices >= 0]] = extended[:, rows, columns][:, indices >= 0]
    with np.errstate(all="ignore"):
        factor, extras, _ = factorize_matrices(ordering, values)
        upper = factor.multiply_upper(np.array([identity] * 4))
        solutions = factor.solve_upper(upper), factor.solve_lower(upper.mT), factor.solve_upper(extras)
    assert np.isnan(factor.log_determinant[1:3]).all()
    for index in (0, 3):
        np.testing.assert_allclose(upper[index].T @ upper[index], matrices[index], atol=1e-10)
        expected = identity, identity, np.linalg.solve(matrices[index], column[:, None])
        for solution, each in zip(solutions, expected, strict=True):
            np.testing.assert_allclose(solution[index], each, atol=1e-10)
        assert factor.log_determinant[index] == pytest.approx(np.linalg.slogdet(matrices[index])[1] / 2)


@pytest.mark.parametrize("seed", range(30))
def test_factor_matches_dense_algebra(seed):
    matrix = sample_precision(rng := np.random.default_rng(seed))
    pattern = sparse.csr_array(np.abs(matrix))
    ordering = order_sparsely(pattern, 1) if seed % 5 else order_densely(len(matrix), 1)
    assert_factor_matches_dense_algebra(matrix, ordering, rng)


def test_irregular_map_is_eliminated_in_several_levels():
    matrix = sample_map_precision(rng := np.random.default_rng(0), 800)
    ordering = order_sparsely(sparse.csr_array(np.abs(matrix)), 1)
    assert len(ordering.levels) >= 3
    assert_factor_matches_dense_algebra(matrix, ordering, rng)


def test_low_rank_root_squares_to_its_matrix():
    vectors, weights = np.random.default_rng(0).normal(size=(9, 2)), np.array([[3.0, 0.1], [0.1, 0.0]])
    root = LowRankRoot.from_update(np.array([vectors] * 3), np.array([weights, -weights, np.nan * weights]))
    expected = np.eye(9) + vectors @ weights @ vectors.T
    np.testing.assert_allclose(root.multiply(np.eye(9), 2)[0], expected, atol=1e-12)
    assert root.log_determinant[0] == pytest.approx(np.linalg.slogdet(expected)[1] / 2)
    assert np.isnan(root.log_determinant[1:]).all()


def test_shuffled_lattice_with_intercept_gets_narrow_band():
    line = sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(30, 30))
    order, ones = np.random.default_rng(0).permutation(901), np.ones((900, 1))
    pattern = sparse.block_array([[sparse.kronsum(line, line), ones], [ones.T, ones[:1]]], format="csr")
    ordering = order_sparsely(pattern[order][:, order], 1)
    assert ordering.border_start == 900
    assert ordering.bandwidth <= 60
    assert not ordering.is_block_diagonal


@pytest.mark.parametrize("seed", range(5))
def test_independent_set_is_maximal(seed):
    is_adjacent = sample_precision(np.random.default_rng(seed)) != 0
    is_selected = select_independent_set(sparse.csr_array(is_adjacent), np.ones(len(is_adjacent), bool))
    counts = is_adjacent[:, is_selected].sum(axis=1)
    assert np.all(counts[is_selected] == 1)
    assert np.all(counts > 0)
