"""The static dependence analysis, against perturbing one element of the latent at a time."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from vbrefine_pymc.analysis.dependence import find_element_ranges
from vbrefine_pymc.graph.extraction import inline_and_canonicalize
from vbrefine_pymc.graph.interpreter import interpret_graph

SIZE = 3
z = pt.tensor("z", dtype="int64", shape=(SIZE,))
x = pt.tensor("x", shape=(SIZE, SIZE))
ROWS = np.arange(SIZE)


def convert_to_index(values):
    return pt.cast(pt.floor(7 * values), "int64") % SIZE


# Each maps two square matrices to a third.
OPERATIONS = {
    "add": lambda a, b: a + pt.sin(b),
    "switch": lambda a, b: pt.where(x > 0, a, b),
    "transpose": lambda a, b: a.T,
    "reverse": lambda a, b: a[::-1],
    "roll": lambda a, b: pt.roll(a, 1, axis=1),
    "reshape": lambda a, b: a.ravel()[::-1].reshape((SIZE, SIZE)),
    "stack": lambda a, b: pt.stack([a[0, 0], b[1, 1], a[2, 1]]) + x,
    "diagonal": lambda a, b: pt.diagonal(a) + x,
    "sum": lambda a, b: a.sum(axis=1, keepdims=True) + x,
    "softmax": lambda a, b: pt.special.softmax(a, axis=-1),
    "cumsum": lambda a, b: a.cumsum(axis=1),
    "product": lambda a, b: a @ x + (x @ b.T).T,
    "solve": lambda a, b: pt.linalg.solve(x + 9 * np.eye(SIZE), a, b_ndim=1),
    "repeat": lambda a, b: pt.repeat(a, np.array([2, 0, 1]), axis=0),
    "choose": lambda a, b: pt.choose(convert_to_index(b), pt.stack([a, x, b])),
    "gather": lambda a, b: a[[2, 0, 0]],
    "index rows": lambda a, b: a[convert_to_index(b[:, 0])],
    "index columns": lambda a, b: a[:, convert_to_index(b[:, 0])],
    "index within rows": lambda a, b: a[ROWS[:, None], convert_to_index(b)],
    "non-adjacent indices": lambda a, b: (a[:, None] + x[..., None])[ROWS, :, convert_to_index(b[:, 0])],
    "scalar index": lambda a, b: a[convert_to_index(b[0, 0])] + x,
    "set": lambda a, b: a[1].set(b[2]),
    "scatter add": lambda a, b: a[[0, 0]].inc(b[1:]),
    "set within rows": lambda a, b: a[ROWS, convert_to_index(b[:, 0])].set(b[:, 1]),
}
BY_ROW = x[z]


def analyze_output(output):
    point = {z: np.zeros(SIZE, int), x: np.eye(SIZE)}
    by_output = find_element_ranges(inline_and_canonicalize([output]), point, {}, z)
    if by_output is None or np.any(by_output[0].highs > by_output[0].lows):
        return None
    return by_output[0].highs


def has_unreported_dependence(output, element_indices, rng):
    """Whether a value of `output` changes with an element other than the one in `element_indices`."""
    (output,) = inline_and_canonicalize([output])
    for element in np.tile(ROWS, 6):
        point = {z: rng.integers(SIZE, size=SIZE), x: rng.normal(size=(SIZE, SIZE))}
        perturbed = point | {z: (point[z] + (element == ROWS)) % SIZE}
        before, after = (interpret_graph([output], inputs)[0].ravel() for inputs in (point, perturbed))
        if not np.allclose(before[element_indices != element], after[element_indices != element]):
            return True
    return False


def test_analysis_is_sound_on_random_graphs():
    rng, operations, separable_count = np.random.default_rng(0), list(OPERATIONS.values()), 0
    for _ in range(250):
        graphs = [x, BY_ROW]
        for operation in rng.choice(operations, 3):
            graphs.append(operation(*rng.permutation(np.array([graphs[-1], rng.choice(graphs)]))))
        if (element_indices := analyze_output(graphs[-1])) is not None:
            separable_count += 1
            assert not has_unreported_dependence(graphs[-1], element_indices, rng), pytensor.dprint(
                graphs[-1], file="str"
            )
    assert 50 < separable_count < 225


def test_perturbation_detects_wrong_element_indices():
    assert has_unreported_dependence(BY_ROW.T, analyze_output(BY_ROW), np.random.default_rng(0))


@pytest.mark.parametrize("name", ["add", "sum", "softmax", "cumsum", "product", "solve", "index within rows"])
def test_operation_within_rows_preserves_element_indices(name):
    np.testing.assert_array_equal(analyze_output(OPERATIONS[name](BY_ROW, BY_ROW)), ROWS.repeat(SIZE))


def test_scatter_depends_on_its_index():
    np.testing.assert_array_equal(analyze_output(x[z, ROWS].set(1)), np.tile(ROWS, SIZE))


@pytest.mark.parametrize(
    "output",
    [
        BY_ROW.sum(axis=0),
        x @ BY_ROW,
        pt.where(x > 1e9, BY_ROW[::-1], BY_ROW),
        z[convert_to_index(x[0])],
        x[pt.eq(z, 1)],
        x[: z[0] + 1] + z,
        pt.sort(z),
    ],
    ids=["sum", "product", "inactive switch", "indexed by a parameter", "mask", "slice", "op with no rule"],
)
def test_value_that_may_read_two_elements_is_not_separable(output):
    assert analyze_output(output) is None
