"""Every back end gives the model's density and gradient in edge cases: branches, checks, indices, dtypes."""

import logging

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import ifelse
from pytensor.raise_op import Assert
from pytensor.tensor.blockwise import Blockwise
from scipy import special, stats

from vbrefine import ModelError
from vbrefine_pymc.backends.evaluator import GraphEvaluator
from vbrefine_pymc.backends.gradient_repair import add_gradient_repair
from vbrefine_pymc.target import PyMCTarget

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BACKENDS = ["numpy", "jax", "pytensor"]
DATA = np.array([0.0, 1.0, 2.0])


@pytest.fixture(autouse=True)
def disable_compilers():
    """Numba would take seconds for each scan."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def build_target(build_potential, backend):
    """Return a target whose log density is `build_potential(x)`."""
    with pm.Model() as model:
        pm.Potential("term", build_potential(pm.Flat("x")))
    return PyMCTarget(model, backend)


def sum_in_scan(step, x, sequence=DATA):
    return pytensor.scan(
        lambda element, total, x: total + step(element, x),
        sequences=[pt.as_tensor(sequence)],
        outputs_info=[pt.zeros_like(x)],
        non_sequences=[x],
        return_updates=False,
    )[-1]


def wrap_in_op(function):
    argument = pt.scalar()
    return OpFromGraph([argument], [function(argument)])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "add_likelihood",
    [
        lambda x: pm.Poisson("y", DATA * pt.exp(x), observed=[0, 1, 3]),
        lambda x: pm.NegativeBinomial("y", DATA * pt.exp(x), 2 + x**2, observed=[0, 1, 3]),
        lambda x: pm.Binomial("y", 3, DATA * pt.sigmoid(x) / 2, observed=[0, 1, 3]),
        lambda x: pm.Potential("y", pt.where(x > 0, pt.log(x), 0) + pt.maximum(x, 0)),
    ],
)
def test_gradient_matches_pymc_with_nan_in_unselected_branch(add_likelihood, backend):
    with pm.Model() as model:
        add_likelihood(pm.Normal("x"))
    points = np.array([[-0.5], [0.0], [0.7]])
    density, gradient = PyMCTarget(model, backend).evaluate(points)
    logp, dlogp = model.compile_logp(), model.compile_dlogp()
    np.testing.assert_allclose(density, [logp({"x": x}) for (x,) in points], equal_nan=False)
    np.testing.assert_allclose(gradient, [dlogp({"x": x}) for (x,) in points], equal_nan=False)


def select_sqrt(element, x):
    return pt.where(element * x > 0, pt.sqrt(element * x), 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "build_potential",
    [
        lambda x: pt.sqrt(DATA * x).sum(),
        lambda x: pt.where(DATA[::-1] > 0, pt.sqrt(x * DATA + np.array([-1, 0, 0]))[[2, 1, 0]], 0).sum(),
        lambda x: wrap_in_op(lambda x: pt.sqrt(DATA * x).sum())(x),
    ],
)
def test_gradient_matches_closed_form_where_pymc_gives_nan(build_potential, backend):
    target = build_target(build_potential, backend)
    assert np.isnan(target.model.compile_dlogp()({"x": 4.0})).all()
    np.testing.assert_allclose(target.evaluate(np.array([[4.0]]))[1], [[np.sqrt(DATA).sum() / 4]])


def test_gradient_is_repaired_at_one_point_among_many():
    target = build_target(lambda x: select_sqrt(DATA, x).sum(), "numpy")
    gradients = target.evaluate(np.array([[-1.0], *[[4.0]] * 7]))[1]
    np.testing.assert_allclose(gradients, [[0], *[[np.sqrt(DATA).sum() / 4]] * 7])


def test_repaired_gradient_uses_data_bound_earlier():
    target = build_target(lambda x: pt.sqrt(pm.Data("exposure", DATA) * x).sum(), "numpy")
    target.density(np.ones((1, 1)))  # this binds the gradient too
    target.model.set_data("exposure", 4 * DATA)
    np.testing.assert_allclose(target.evaluate(np.array([[4.0]]))[1], [[np.sqrt(DATA).sum() / 4]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradient_ignores_unselected_branch_in_scan(backend):
    target = build_target(lambda x: sum_in_scan(select_sqrt, x), backend)
    np.testing.assert_allclose(target.evaluate(np.array([[4.0], [-1]]))[1], [[np.sqrt(DATA).sum() / 4], [0]])


def test_jax_differentiates_op_whose_pytensor_gradient_has_no_jax_form():
    argument, negate = pt.dscalar(), pytensor.wrap_py([pt.dscalar], [pt.dscalar])(np.negative)
    op = OpFromGraph([argument], [-argument], pullback=lambda _x, _y, cotangents: [negate(cotangents[0])])
    target = build_target(lambda x: op(x) + select_sqrt(DATA, x).sum(), "jax")
    np.testing.assert_allclose(target.evaluate(np.array([[4.0]]))[1], [[np.sqrt(DATA).sum() / 4 - 1]])


SPECIAL_FUNCTION_TERMS = {
    "gammainc": lambda module, x: module.gammainc(x, np.array([0.0, 0.5, 3.0, 20.0])),
    "betainc": lambda module, x: module.betainc(x, 2.5, np.array([0.1, 0.6, 0.95])),
    "hyp2f1": lambda module, x: module.hyp2f1(x, 1.5, 2.5, np.array([-0.3, 0.1, 0.4])),
}


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "numpy") for name in SPECIAL_FUNCTION_TERMS), ("gammainc", "jax")]
)
def test_shape_gradient_of_special_function_matches_finite_difference(name, backend):
    compute_term = SPECIAL_FUNCTION_TERMS[name]
    points, step = np.array([[0.7], [4.0], [np.nan]]), 1e-6
    upper, lower = (compute_term(special, points + offset).sum(axis=1) for offset in (step, -step))
    gradient = build_target(lambda x: compute_term(pt, x).sum(), backend).evaluate(points)[1]
    np.testing.assert_allclose(gradient[:, 0], (upper - lower) / (2 * step), rtol=1e-6)


def test_jax_runs_graph_whose_shapes_depend_on_data_values():
    target = build_target(lambda x: (x * DATA)[pm.Data("mask", np.array([0, 1, 1])).nonzero()].sum(), "jax")
    np.testing.assert_allclose(target.evaluate(np.ones((1, 1)))[1], [[3]])
    for mask, expected in [([1, 1, 0], 1), ([0, 0, 1], 2)]:
        target.model.set_data("mask", np.array(mask))
        np.testing.assert_allclose(PyMCTarget(target.model, "jax").evaluate(np.ones((1, 1)))[1], [[expected]])


@pytest.mark.parametrize(("point_count", "expected_linker"), [(10, "python"), (1e7, "native")])
def test_black_box_graph_is_compiled_only_for_many_points(point_count, expected_linker, caplog):
    negate = pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda x: np.asarray(-x))
    with caplog.at_level(logging.DEBUG, "vbrefine_pymc.backends"):
        density = build_target(negate, "auto").expect(point_count).density(DATA[:, None])
    np.testing.assert_allclose(density, -DATA)
    assert f"PyTensor runs {expected_linker} code" in caplog.text


@pytest.mark.parametrize("backend", BACKENDS)
def test_infinite_gradient_at_finite_density_is_not_repaired(backend):
    density, gradient = build_target(pt.sqrt, backend).evaluate(np.zeros((1, 1)))
    assert density == 0
    assert not np.isfinite(gradient).any()


WRAPPERS = {
    "plain": lambda function, x: function(x),
    "op": lambda function, x: wrap_in_op(wrap_in_op(function))(x),
    "scan": lambda function, x: sum_in_scan(lambda _, x: function(x), x) / 3,
    "op_in_scan": lambda function, x: sum_in_scan(lambda _, x: wrap_in_op(function)(x), x) / 3,
    "blockwise": lambda function, x: Blockwise(wrap_in_op(function), "()->()")(pt.stack([x, x])).mean(),
    "vectorized": lambda function, x: pt.vectorize(function, "()->()")(pt.stack([x, x])).mean(),
}


@pytest.mark.parametrize("backend", ["auto", "jax", "pytensor"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("check", [CheckParameterValue("x > 0", True), Assert("x > 0")], ids=str)
def test_failed_check_gives_negative_infinity_at_its_point_only(check, wrapper, backend):
    target = build_target(lambda x: WRAPPERS[wrapper](lambda x: check(-(x**2), x > 0), x), backend)
    points = np.array([[1.0], [-1.0], [2.0]])
    density, gradient = target.evaluate(points)
    np.testing.assert_allclose(density, [-1, -np.inf, -4])
    np.testing.assert_allclose(target.density(points), density)
    np.testing.assert_allclose(gradient[[0, 2], 0], [-2, -4])


@pytest.mark.parametrize("backend", BACKENDS)
def test_failed_assertion_invalidates_point_if_only_comparison_reads_it(backend):
    target = build_target(lambda x: pt.where(Assert()(x, x > 0) > 5, 0, x), backend)
    np.testing.assert_array_equal(target.density(np.array([[1.0], [-1.0]])), [1, -np.inf])


@pytest.mark.parametrize("backend", ["jax", "pytensor"])
def test_assertion_in_unselected_lazy_branch_is_ignored(backend):
    target = build_target(lambda x: ifelse(x > 0, Assert()(x, x > 1), 2 * x), backend)
    np.testing.assert_array_equal(target.density(np.array([[2.0], [0.5], [-1.0]])), [2, -np.inf, -2])


@pytest.mark.parametrize("backend", ["jax", "pytensor"])
@pytest.mark.parametrize(
    "build_indexed_term",
    [
        lambda x, index: (x * DATA)[index],
        lambda x, index: (x * np.tile(DATA, (2, 1)))[:, pt.stack([index, 0])].sum() / 2,
        lambda x, index: x * pt.as_tensor([0, 1, 2])[index],
        lambda x, index: pt.zeros(3)[index].inc(x) @ DATA,
        lambda x, index: sum_in_scan(lambda index, x: (x * DATA)[index], x, pt.stack([0, index])),
    ],
)
def test_latent_index_out_of_range_invalidates_its_point_only(build_indexed_term, backend):
    with pm.Model() as model:
        pm.Potential("term", build_indexed_term(pm.Flat("x"), pm.DiscreteUniform("index", -10, 10)))
    points = np.array([[2.0, index] for index in (1, 3, -1, -4, -3)])
    density, gradient = PyMCTarget(model, backend).evaluate(points)
    np.testing.assert_allclose(density + np.log(21), [2, -np.inf, 4, -np.inf, 0], atol=1e-6)
    np.testing.assert_allclose(gradient[::2, 0], [1, 2, 0])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("index", [3, -4])
def test_data_index_out_of_range_is_model_error(index, backend):
    with pm.Model() as model:
        pm.Potential("term", pm.Flat("effect", shape=3)[pm.Data("group", np.array([0, -1]))].sum())
    np.testing.assert_array_equal(PyMCTarget(model, backend).evaluate(DATA[None])[1], [[1, 0, 1]])
    model.set_data("group", np.array([0, index]))
    with pytest.raises(ModelError, match=r"out of range.*effect.*group"):
        PyMCTarget(model, backend).evaluate(DATA[None])


@pytest.mark.parametrize("backend", BACKENDS)
def test_constant_index_out_of_range_is_model_error(backend):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("effect", shape=3)[np.array([0, 3])], observed=[0, 1])
    with pytest.raises(ModelError, match=r"out of range.*effect"):
        PyMCTarget(model, backend).density(DATA[None])


@pytest.mark.parametrize("backend", ["jax", "pytensor"])
def test_data_index_out_of_range_in_scan_is_model_error(backend):
    def build_potential(x):
        return sum_in_scan(lambda index, x: (x * DATA)[index], x, pm.Data("group", np.array([0, 3])))

    with pytest.raises(ModelError, match=r"out of range.*group"):
        build_target(build_potential, backend).evaluate(np.ones((1, 1)))


@pytest.mark.parametrize("backend", ["auto", "jax", "pytensor"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_float32_inner_graph_is_evaluated_in_float64(wrapper, backend):
    with pytensor.config.change_flags(floatX="float32"):
        target = build_target(lambda x: WRAPPERS[wrapper](pt.sin, x), backend)
        density, gradient = target.evaluate(np.array([[0.1]]))
    np.testing.assert_allclose([density[0], gradient[0, 0]], [np.sin(0.1), np.cos(0.1)], rtol=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_float32_distributions_match_closed_form(backend):
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pm.NormalMixture("y", [0.25, 0.75], x, 1, observed=DATA)
        pm.MvNormal("z", x, np.eye(2), observed=DATA[1:])
        pm.Categorical("w", logit_p=x, observed=1)
        point = np.array([0.1, 0.7])
        density, _ = PyMCTarget(model, backend).evaluate(point[None])
    expected = stats.norm.logpdf([point, DATA[1:] - point]).sum() + special.log_softmax(point)[1]
    expected += np.log(stats.norm.pdf(DATA[:, None], point) @ [0.25, 0.75]).sum()
    np.testing.assert_allclose(density, expected, rtol=1e-6)  # the model's constants are float32


@pytest.mark.parametrize("backend", BACKENDS)
def test_zero_size_variables_and_empty_batches(backend):
    with pm.Model() as model:
        x, empty = pm.Normal("x"), pm.Normal("empty", shape=(2, 0))
        pm.Normal("y", x + empty[0][pm.Data("group", np.zeros(0, int))], observed=np.zeros(0))
    target = PyMCTarget(model, backend)
    evaluator = GraphEvaluator(
        target.context.extract_graph([model.rvs_to_values[empty], model.rvs_to_values[x] + DATA]),
        target.layout,
    )
    for points in (DATA[:, None], np.zeros((0, 1))):
        density, gradient = target.evaluate(points)
        np.testing.assert_allclose(density, stats.norm.logpdf(points[:, 0]), strict=True)
        np.testing.assert_allclose(target.density(points), density, strict=True)
        np.testing.assert_allclose(gradient, -points, strict=True)
        shapes = [output.shape for output in evaluator.bind(backend, 1).run(points)]
        assert shapes == [(len(points), 2, 0), (len(points), 3)]


@pytest.mark.parametrize(
    ("build_potential", "backend", "point_count", "expected_backend", "expected_message"),
    [
        (pt.sin, "auto", 1, "numpy", "Using NumPy: backend='auto', estimated NumPy cost"),
        (pt.sin, "auto", 1e12, "jax", "Selecting JAX: backend='auto', estimated NumPy cost"),
        (pt.sin, "numpy", 1e12, "numpy", "Using NumPy: backend='numpy'"),
        (pt.sin, "pytensor", 1, "pytensor", "Using PyTensor: backend='pytensor'"),
        (lambda x: pt.sort(x * DATA)[0], "auto", 1, "jax", "NumPy does not support the graph"),
        (
            pytensor.wrap_py([pt.dscalar], [pt.dscalar])(np.negative),
            "auto",
            1,
            "pytensor",
            "JAX does not support",
        ),
    ],
)
def test_selected_backend_is_logged_with_reason(
    build_potential, backend, point_count, expected_backend, expected_message, caplog
):
    target = build_target(build_potential, backend)
    evaluator = GraphEvaluator(target.context.extract_graph([target.model.logp()]), target.layout)
    with caplog.at_level(logging.DEBUG, "vbrefine_pymc.backends"):
        assert evaluator.bind(backend, point_count).backend == expected_backend
    assert expected_message in caplog.text


@pytest.mark.parametrize(("affected_count", "is_recurring"), [(1, False), (8, True)])
def test_rare_nan_gradients_are_repaired_by_function_for_few_points(affected_count, is_recurring):
    gradients = np.where(np.arange(8) < affected_count, np.nan, 2.0)[:, None]
    run = add_gradient_repair(
        lambda points: [np.zeros(8), gradients],
        lambda is_recurring: lambda points: [None, np.full((len(points), 1), is_recurring)],
    )
    np.testing.assert_array_equal(run(np.zeros((8, 1)))[1], np.nan_to_num(gradients, nan=is_recurring))
