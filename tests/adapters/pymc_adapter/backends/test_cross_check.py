"""JAX replaces NumPy only if the two agree on the first points."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from vbrefine_pymc.backends import jax_program
from vbrefine_pymc.backends.cross_check import CrossCheckedFunction
from vbrefine_pymc.backends.evaluator import GraphEvaluator
from vbrefine_pymc.target import PyMCTarget


@pytest.mark.parametrize(("with_gradient", "faulty_index"), [(True, 0), (True, 1), (False, 0), (True, None)])
def test_jax_is_replaced_by_numpy_on_mismatch(with_gradient, faulty_index, monkeypatch, caplog):
    compile_graph, batch_sizes = jax_program.compile_graph, []

    def compile_with_fault(*arguments):
        compiled = compile_graph(*arguments)

        def run_with_fault(points):
            batch_sizes.append(len(points))
            return [x + 1e-3 * (index == faulty_index) for index, x in enumerate(compiled(points))]

        return run_with_fault

    monkeypatch.setattr(jax_program, "compile_graph", compile_with_fault)
    with pm.Model() as model:
        pm.Potential("term", pt.sin(pm.Flat("x")))
    target = PyMCTarget(model)
    evaluator = GraphEvaluator(target.context.extract_graph([model.logp()]), target.layout, with_gradient)
    run, points = evaluator.bind("auto", np.inf).run, np.arange(6.0)[:, None]
    for _ in range(2):
        for actual, expected in zip(run(points), [np.sin(points[:, 0]), np.cos(points)], strict=False):
            np.testing.assert_allclose(actual, expected)
    assert len(batch_sizes) == (2 if faulty_index is None else 1)
    assert ("disagrees" in caplog.text) == (faulty_index is not None)


@pytest.mark.parametrize(("log_density", "is_mismatch"), [(-1e300, False), (-1e3, True)])
def test_infinite_gradient_is_no_mismatch_near_overflow(log_density, is_mismatch, caplog):
    def make_function(gradient):
        return lambda points: [np.full(len(points), log_density), np.full(points.shape, gradient)]

    CrossCheckedFunction(make_function(np.inf), make_function(1e100))(np.ones((1, 1)))
    assert ("disagrees" in caplog.text) == is_mismatch
