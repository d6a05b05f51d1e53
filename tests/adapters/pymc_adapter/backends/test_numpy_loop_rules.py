"""The NumPy rule for a scan against PyTensor's Python implementation, run one point at a time."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.scan.utils import until

from vbrefine_pymc.backends.numpy_backend import ExecutionPlan  # this module registers the rule
from vbrefine_pymc.graph.extraction import inline_and_canonicalize
from vbrefine_pymc.graph.gradients import build_gradients
from vbrefine_pymc.graph.interpreter import PYTHON_MODE, disable_compilers

RNG = np.random.default_rng(0)
X, POINTS = pt.tensor("x", shape=(5, 3)), RNG.normal(size=(4, 5, 3))
SEQUENCE, TRANSITION = pt.as_tensor(RNG.normal(size=5)), pt.as_tensor(RNG.normal(size=(3, 3)))
scan = partial(pytensor.scan, return_updates=False)

SCANS = {
    "no state": lambda: scan(lambda row, weight: pt.sin(row) * weight, [X, SEQUENCE]),
    "fixed initial state": lambda: scan(
        lambda value, state, decay: value + decay * pt.tanh(state), SEQUENCE, pt.zeros(3), X[0]
    ),
    "fixed matrix": lambda: scan(lambda state, matrix: matrix @ pt.cos(state), None, X[0], TRANSITION, 4),
    "several taps": lambda: scan(
        lambda oldest, latest, weight: weight * oldest - pt.sin(latest),
        outputs_info={"initial": X[:3], "taps": [-3, -1]},
        non_sequences=X[4],
        n_steps=6,
    ),
    "backwards, with sequence taps": lambda: scan(
        lambda before, after, state: before * after + state / 2,
        {"input": X, "taps": [-1, 1]},
        X[0],
        go_backwards=True,
    ),
    "swapped states, and a constant output": lambda: pt.concatenate(
        scan(
            lambda row, first, second: (second, first * row, pt.ones(3, "float64")),
            X,
            [X[0], X[1], None],
        )
    ),
    "nested": lambda: scan(
        lambda row, total: total + scan(lambda value, state: value * pt.cos(state), row, total)[-1],
        X,
        X[0, 0],
    ),
}


def run_batched(outputs):
    program = ExecutionPlan([X], inline_and_canonicalize(outputs)).bind({})
    return [np.moveaxis(output, -1, 0) for output in program(np.moveaxis(POINTS, 0, -1))]


@pytest.mark.parametrize("name", SCANS)
def test_scan_and_its_gradient_match_pytensor(name):
    output = SCANS[name]()
    outputs = [output, *build_gradients(pt.sum(output**3), [X])]
    with disable_compilers():
        function = pytensor.function([X], outputs, mode=PYTHON_MODE)
        expected = zip(*map(function, POINTS), strict=True)
        for actual, reference in zip(run_batched(outputs), expected, strict=True):
            np.testing.assert_allclose(actual, reference, rtol=1e-10, atol=1e-12)
            assert not np.allclose(actual[::-1], reference)


@pytest.mark.parametrize(
    ("build_output", "message"),
    [
        (lambda: scan(lambda state: (2 * state, until(state > 1)), None, X[0, 0], n_steps=3), "stopping"),
        (
            lambda: scan(lambda state: 2 * state, None, X[0, 0], n_steps=(X[0, 0] > 0) + np.int64(1)),
            "batched|varies",
        ),
        (lambda: scan(pt.sin, None, X[0, 0], n_steps=10**6), "too long"),
        (lambda: scan(lambda index, row: row[index], pt.as_tensor([0, 3]), None, X[0]), "can fail"),
    ],
)
def test_unsupported_scan_is_declined(build_output, message):
    with pytest.raises(NotImplementedError, match=message):
        run_batched([build_output()])


def test_inner_constant_that_changes_in_place_is_read_again():
    weights = np.ones(3)
    output = scan(lambda row: pt.exp(pt.constant(weights)) * row, X)
    (before,) = run_batched([output])
    weights += 1
    np.testing.assert_allclose(run_batched([output])[0], np.e * before)
