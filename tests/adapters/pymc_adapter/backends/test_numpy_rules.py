"""The NumPy back end's rules against each op's Python implementation, run one point at a time."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op
from pytensor.raise_op import Assert
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import ProdWithoutZeros
from scipy import stats

from vbrefine_pymc.analysis.dependence import find_element_ranges
from vbrefine_pymc.backends.numpy_program import ExecutionPlan
from vbrefine_pymc.graph.interpreter import PYTHON_MODE, disable_compilers, interpret_graph
from vbrefine_pymc.target import PyMCTarget

POINT_COUNT = 5
RNG = np.random.default_rng(0)
MATRIX, INDICES = pt.tensor("matrix", shape=(4, 4)), pt.tensor("indices", dtype="int64", shape=(3,))
MATRICES, INDEX_VALUES = RNG.normal(size=(POINT_COUNT, 4, 4)), RNG.integers(-4, 4, size=(POINT_COUNT, 3))
DIAGONALLY_DOMINANT = MATRIX + 8 * np.eye(
    4
)  # not symmetric, but positive definite whichever triangle is read
IS_LOWER = np.tri(4, dtype=bool)
EMPTY = MATRIX[:, :0]


def run_batched(outputs, matrices=MATRICES, indices=INDEX_VALUES, data=None):
    with np.errstate(all="ignore"):
        program = ExecutionPlan([MATRIX, INDICES], outputs).bind(data or {})
        results = program(np.moveaxis(matrices, 0, -1), indices.T)
    return [np.moveaxis(np.broadcast_to(x, (*x.shape[:-1], len(matrices))), -1, 0) for x in results]


def run_reference(output):
    with disable_compilers(), np.errstate(all="ignore"):
        function = pytensor.function([MATRIX, INDICES], output, mode=PYTHON_MODE, on_unused_input="ignore")
        return np.array([function(*point) for point in zip(MATRICES, INDEX_VALUES, strict=True)])


def build_triangular_solve(lower, unit_diagonal):
    matrix = pt.where(IS_LOWER if lower else IS_LOWER.T, DIAGONALLY_DOMINANT, np.nan)
    return pt.linalg.solve_triangular(matrix, MATRIX[0], lower=lower, unit_diagonal=unit_diagonal)


GRAPHS = {
    **{
        f"solve {assume_a} {lower=}": pt.linalg.solve(
            DIAGONALLY_DOMINANT, MATRIX[:, :2], assume_a=assume_a, lower=lower
        )
        for assume_a in ("gen", "sym", "her", "pos", "tridiagonal", "banded")
        for lower in (False, True)
    },
    **{
        f"triangular {lower=} {unit=}": build_triangular_solve(lower, unit)
        for lower in (False, True)
        for unit in (False, True)
    },
    "solve pos, indefinite": pt.linalg.solve(MATRIX + 2.5 * np.eye(4), MATRIX, assume_a="pos"),
    "solve, stacked": pt.linalg.solve(DIAGONALLY_DOMINANT, MATRIX, assume_a="sym", b_ndim=1),
    "triangular, badly scaled": pt.linalg.solve_triangular(
        DIAGONALLY_DOMINANT * np.logspace(-30, 30, 4)[:, None], MATRIX[0], lower=True
    ),
    "cholesky lower": pt.linalg.cholesky(pt.where(IS_LOWER, DIAGONALLY_DOMINANT, np.nan)),
    "cholesky upper": pt.linalg.cholesky(pt.where(IS_LOWER.T, DIAGONALLY_DOMINANT, np.nan), lower=False),
    "cholesky, indefinite": pt.linalg.cholesky(MATRIX + 2.5 * np.eye(4)),
    **{
        f"convolution {mode} {index}": pt.signal.convolve1d(*operands, mode=mode)
        for mode in ("full", "valid", "same")
        for index, operands in enumerate([(MATRIX, MATRIX[0, :3]), (np.array([1, -2]), MATRIX.ravel())])
    },
    "eigenvectors": pt.linalg.eigh(MATRIX)[1],
    "generalized eigenvalues": pt.linalg.eigvalsh(MATRIX, DIAGONALLY_DOMINANT, lower=False),
    "inverse": pt.linalg.inv(DIAGONALLY_DOMINANT),
    "boolean diagonal": pt.vectorize(pt.diag, "(n)->(n,n)")(MATRIX > 0),
    "offset diagonal": pt.diagonal(MATRIX[None] * MATRIX[:, None], offset=1, axis1=2, axis2=0),
    "cumulative product": MATRIX.cumprod(axis=1),
    "float32 sum": pt.stack([MATRIX * 1e9, MATRIX, MATRIX * -1e9]).astype("float32").sum(axis=0),
    "sum to integer": MATRIX.sum(dtype="int64"),
    "int8 sum": (INDICES * 30).astype("int8").sum(),
    "product without zeros": ProdWithoutZeros(axis=1)(MATRIX * (MATRIX > 0.5)),
    "all and any": (MATRIX > -1).all(axis=0) ^ (MATRIX > 1).any(axis=1),
    "clip to NaN bounds": pt.clip(MATRIX, pt.log(MATRIX.T), pt.sqrt(MATRIX[::-1])),
    "clip to crossed bounds": pt.clip(MATRIX, 0.5, -0.5),
    "extreme sigmoid": pt.sigmoid(500 * MATRIX),
    "uint64 cast": (abs(INDICES) + 2**60).astype("uint64").astype("int64") - 2**60,
    "gather": MATRIX[INDICES],
    "gather by two indices": MATRIX[[0, -1, 2], INDICES],
    "gather by an int8 index": (MATRIX[0] + np.zeros((50, 1))).ravel()[INDICES.astype("int8")],
    "add at varying indices": MATRIX[INDICES].inc(MATRIX[0]),
    "add at duplicates": MATRIX[[1, 1, -3]].inc(MATRIX[:3]),
    "add once at duplicates": MATRIX[[1, 1, -3]].inc(MATRIX[:3], ignore_duplicates=True),
    "set at duplicates": MATRIX[[1, 1, -3]].set(MATRIX[:3]),
    "set by mask": MATRIX[IS_LOWER].set(MATRIX[0, 0]),
    "empty transpose": EMPTY.T[None],
    "empty sum": EMPTY.sum(axis=1) + EMPTY.sum() + EMPTY.prod(axis=1),
    "empty maximum": pt.max(EMPTY, axis=1, initial=-np.inf),
    "empty reshape": EMPTY.reshape((0, 7)),
    "empty product": np.ones((2, 0)) @ EMPTY.T + (EMPTY @ np.ones((0, 2))).T + (EMPTY @ EMPTY.T)[:2],
    "product with no rows": np.ones((0, 4)) @ MATRIX,
    "product with no columns": np.ones((2, 4)) @ EMPTY,
    "empty switch": pt.where(np.zeros((4, 0), bool), EMPTY, 1),
    "empty gather": EMPTY[[0, 1]] + EMPTY[INDICES[:2]],
    "gather by no indices": MATRIX[np.zeros(0, int)] + MATRIX[INDICES[:0]],
    "empty scatter": EMPTY[[0, 0]].inc(1) + EMPTY[1].set(2) + EMPTY[INDICES].inc(1),
    "scatter at no indices": MATRIX[np.zeros(0, int)].inc(1) + MATRIX[:0].set(1) + MATRIX[INDICES[:0]].inc(1),
    "empty join": pt.concatenate([EMPTY.cumsum(axis=1), MATRIX], axis=1),
    "empty solve": pt.linalg.solve_triangular(pt.linalg.cholesky(MATRIX[:0, :0]), EMPTY.T, lower=True),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_rule_matches_its_op(name):
    expected = run_reference(GRAPHS[name])
    np.testing.assert_allclose(run_batched([GRAPHS[name]])[0], expected, rtol=1e-11, strict=True)
    (empty,) = run_batched([GRAPHS[name]], MATRICES[:0], INDEX_VALUES[:0])
    assert (empty.shape, empty.dtype) == (expected[:0].shape, expected.dtype)


def test_solve_cases_distinguish_the_properties():
    names = ["gen lower=False", "sym lower=False", "sym lower=True", "tridiagonal lower=False"]
    assert len({run_reference(GRAPHS[f"solve {name}"]).sum().round(6) for name in names}) == len(names)
    for name in ("solve pos, indefinite", "cholesky, indefinite"):
        assert 0 < np.isnan(run_reference(GRAPHS[name])).mean() < 1


def test_integer_power_truncates_for_negative_exponents():
    outputs = [pt.constant(base, dtype="int64") ** INDICES for base in (-1, 1, 2)]
    for base, actual in zip((-1.0, 1.0, 2.0), run_batched(outputs), strict=True):
        np.testing.assert_array_equal(actual, np.trunc(base**INDEX_VALUES))


class ReversedCumOp(CumOp):
    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0][::-1].cumsum(self.axis)[::-1]


class CumOpWithProperty(CumOp):
    __props__ = (*CumOp.__props__, "exclusive")
    exclusive = True


class MatrixInverse(Op):
    """Shares only its name with PyTensor's op."""

    itypes = otypes = (MATRIX.type,)
    gufunc_signature = "(n,n)->(n,n)"

    def perform(self, node, inputs, outputs):
        outputs[0][0] = -inputs[0]


class DoubledExp(ps.Exp):
    def impl(self, x):
        return 2 * np.exp(x)


class Add(ps.Sub):
    """Shares only its name with PyTensor's op."""

    identity = 0

    def impl(self, x, y):
        return np.hypot(x, y)


class NegatedElemwise(Elemwise):
    def perform(self, node, inputs, outputs):
        outputs[0][0] = -np.exp(inputs[0])


UNSUPPORTED_GRAPHS = {
    "overrides": lambda x: ReversedCumOp(0)(x),
    "exclusive": lambda x: CumOpWithProperty(0)(x),
    "MatrixInverse": lambda x: Blockwise(MatrixInverse())(x),
    "no NumPy function": lambda x: Elemwise(DoubledExp())(x),
    "no NumPy ufunc": lambda x: pt.elemwise.CAReduce(Add())(x),
    "NegatedElemwise": lambda x: NegatedElemwise(ps.exp)(x),
}


@pytest.mark.parametrize("reason", UNSUPPORTED_GRAPHS)
def test_op_that_differs_from_its_rule_is_declined(reason):
    with pytest.raises(NotImplementedError, match=reason):
        run_batched([UNSUPPORTED_GRAPHS[reason](MATRIX)])


def test_subclass_without_overrides_is_accepted():
    class RenamedCumOp(CumOp):
        pass

    np.testing.assert_allclose(run_batched([RenamedCumOp(0)(MATRIX)])[0], MATRICES.cumsum(axis=1))


def test_interpreter_calls_perform_of_overridden_elemwise():
    (actual,) = interpret_graph([NegatedElemwise(ps.exp)(MATRIX)], {MATRIX: MATRICES[0]})
    np.testing.assert_allclose(actual, -np.exp(MATRICES[0]))


def test_dependence_declines_an_overridden_op():
    point, rows = {MATRIX: MATRICES[0], INDICES: np.zeros(3, int)}, MATRIX[INDICES]
    assert find_element_ranges([CumOp(1)(rows)], point, {}, INDICES) is not None
    assert find_element_ranges([ReversedCumOp(1)(rows)], point, {}, INDICES) is None


INDEXED_GRAPHS = {
    "gather": lambda index: MATRIX[index],
    "scalar index": lambda index: MATRIX[index[1]],
    "integer table": lambda index: pt.as_tensor(np.arange(4))[index] * MATRIX[0, 0],
    "comparison": lambda index: pt.where(MATRIX[index] > 0, MATRIX[0], 0),
    "scatter": lambda index: MATRIX[index].inc(1),
}
CHECKED_GRAPHS = {
    "float check": lambda index: Assert()(MATRIX, pt.all((index >= -4) & (index < 4))),
    "integer check": lambda index: Assert()(index, pt.all(index >= -4), pt.all(index < 4)) * MATRIX[0, 0],
}


@pytest.mark.parametrize("name", [*INDEXED_GRAPHS, *CHECKED_GRAPHS])
def test_failure_invalidates_only_its_point_and_its_outputs(name):
    output, indices = (INDEXED_GRAPHS | CHECKED_GRAPHS)[name](INDICES).sum(), INDEX_VALUES.copy()
    indices[[1, 3], 1] = 4, -5
    actual, unrelated = run_batched([output, MATRIX.sum()], indices=indices)
    np.testing.assert_allclose(actual, np.where([0, 1, 0, 1, 0], np.nan, run_reference(output)))
    assert np.isfinite(unrelated).all()


def test_index_out_of_range_keeps_the_terms_of_other_latents():
    indices = INDEX_VALUES.copy()
    indices[1, 2] = 4
    np.testing.assert_array_equal(
        np.isnan(run_batched([MATRIX[0][INDICES]], indices=indices)[0]), indices == 4
    )


@pytest.mark.parametrize("build_output", [*INDEXED_GRAPHS.values(), lambda index: MATRIX[INDICES, index]])
@pytest.mark.parametrize("invalid_index", [4, -5])
def test_data_index_out_of_range_raises(build_output, invalid_index):
    data = INDICES.type()
    run_batched([build_output(data)], data={data: np.array([0, -4, 3])})
    with pytest.raises(IndexError):
        run_batched([build_output(data)], data={data: np.array([0, invalid_index, 3])})


@pytest.mark.parametrize(
    ("build_output", "valid_length", "invalid_length"),
    [
        (lambda x: pt.specify_shape(x, 2), 2, 3),
        (lambda x: x + MATRIX[0], 4, 1),
        (lambda x: pt.alloc(x, 2, 4), 4, 1),
        (lambda x: pt.split(x, [1, 2], n_splits=2)[1], 3, 4),
        (lambda x: DimShuffle(input_ndim=1, new_order=())(x), 1, 3),
    ],
)
def test_shape_that_pytensor_rejects_raises(build_output, valid_length, invalid_length):
    data = pt.vector()
    output = build_output(data * MATRIX[0, 0])
    run_batched([output], data={data: np.ones(valid_length)})
    with pytest.raises(ValueError, match=r"shape|split"):
        run_batched([output], data={data: np.ones(invalid_length)})


def test_latent_index_out_of_range_has_no_finite_density():
    with pm.Model() as model:
        means = pt.as_tensor([0.0, 1.0, 2.0])
        pm.Normal("y", means[pm.DiscreteUniform("k", -5, 5)], observed=0.0)
    with np.errstate(all="ignore"):
        actual = PyMCTarget(model, "numpy").density(np.array([[-4.0], [-1.0], [1.0], [3.0]]))
    np.testing.assert_array_equal(np.isfinite(actual), [False, True, True, False])
    np.testing.assert_allclose(actual[1:3], stats.norm.logpdf([2, 1]) - np.log(11))
