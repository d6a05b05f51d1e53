"""`PyMCTarget` against PyMC's log density and closed forms."""

import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op
from scipy import stats

import exact
import vbrefine as vb
from hierarchies import build_hierarchical_model
from vbrefine.target.adapters import create_target
from vbrefine_pymc.graph.interpreter import PYTHON_MODE, disable_compilers
from vbrefine_pymc.target import PyMCTarget

RNG = np.random.default_rng(0)
X, INDEX = RNG.normal(size=(7, 3)), np.array([0, 2, 2, 1, 0, 2, -1])


def add_transforms():
    pm.Dirichlet("p", np.ones(4))
    pm.Normal("ordered", shape=3, transform=pm.distributions.transforms.ordered, initval=[-1, 0, 1])
    pm.Uniform("under", 0, pm.Gamma("bound", 25, 4))
    pm.ZeroSumNormal("zero", shape=(2, 3), n_zerosum_axes=2)
    pm.Beta("a|b (c)", 2, 3)


def add_indexing():
    a, m = pm.Normal("a", shape=3), pm.Normal("m", shape=(3, 2))
    predictor = (
        a[INDEX]
        + m[INDEX, INDEX % 2]
        + m[:, [1, 1]].sum()
        + m.T[0, ::-1][INDEX]
        + a[np.array([True, False, True])].prod()
    )
    pm.Normal(
        "y",
        pt.set_subtensor(predictor[1:3], a[0]).cumsum() + pt.concatenate([a, m.ravel()]).max(),
        observed=X[:, 0],
    )


def add_matrices():
    m = pm.Normal("m", shape=(3, 3))
    pm.MvNormal(
        "y",
        (X @ m)[:, ::-1] + m @ m[0] + (m @ X.T).T + (m @ X[:3]).diagonal(),
        m @ m.T + np.eye(3),
        observed=X,
    )


def add_likelihoods():
    a, s = pm.Normal("a", shape=3), pm.HalfNormal("s")
    pm.Bernoulli("b", logit_p=30 * X @ a, observed=INDEX > 0)
    pm.NegativeBinomial("n", mu=pt.exp(a[0]), alpha=s, observed=[0, 3, 100])
    pm.Categorical("c", pm.math.softmax(a), observed=[0, 2])
    pm.Censored("censored", pm.Normal.dist(a[1], s), None, 1, observed=[0, 1])
    pm.NormalMixture("mixed", [0.2, 0.3, 0.5], a, sigma=s, observed=X[:, 0])
    pm.Potential("potential", -(s**3))


def add_discrete_latents():
    z, m = pm.Categorical("z", [0.2, 0.3, 0.5], shape=7), pm.Normal("m", shape=(3, 3))
    pm.Normal("y", m[z] + m[0][z][:, None] + m[z[0], 1] + pm.Poisson("k", 3), observed=pm.Data("data", X))


def add_scan():
    series = pytensor.scan(
        lambda x, a: a * x,
        outputs_info=pm.Normal("x"),
        non_sequences=pm.Beta("a", 2, 2),
        n_steps=7,
        return_updates=False,
    )
    pm.Normal("y", series, observed=X[:, 0])


def add_lkj_covariance():
    chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", 0, chol=chol, observed=X)


def add_gaussian_process():
    kernel = pm.HalfNormal("amplitude") * pm.gp.cov.Matern32(3, pm.Gamma("length", 4, 2))
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", X, X[:, 0], sigma=pm.HalfNormal("sigma"))


def add_broadcast_terms():
    """Terms that broadcast along each axis of the data, with scales of known and of unknown sign."""
    a, s = pm.Normal("a", shape=3), pm.HalfNormal("s")
    pm.Normal("common", a, 2 * pt.sqrt(s), observed=pm.Data("table", X))
    pm.Normal("by_column", X[:, :1] * a[0], s + pt.exp(a), observed=X)
    pm.Normal("signed_scale", 0, 1 + a[1], observed=X[0])
    pm.Gamma("rates", 1 / s, s**2, observed=X**2)


def build_model(add_variables):
    with pm.Model() as model:
        add_variables()
    return model


MODEL_DEFINITIONS = [
    add_transforms,
    add_indexing,
    add_matrices,
    add_likelihoods,
    add_discrete_latents,
    add_scan,
    add_lkj_covariance,
    add_gaussian_process,
    add_broadcast_terms,
]


@pytest.mark.parametrize(
    ("add_variables", "any_length"),
    [
        *((definition, False) for definition in MODEL_DEFINITIONS),
        (add_discrete_latents, True),
        (add_broadcast_terms, True),
    ],
)
def test_density_and_gradient_match_pymc_on_every_backend(add_variables, any_length):
    model = build_model(add_variables)
    target = create_target(model)
    size, rng = target.layout.continuous_size, np.random.default_rng(1)
    points = np.tile(target.initial_point({}), (11, 1))
    points[:, :size] += 0.7 * rng.normal(size=(11, size))
    points[:, size:] = rng.integers(3, size=(11, target.layout.discrete_size))
    named_points = [
        {model.rvs_to_values[model[k]].name: v for k, v in target.layout.split(p).items()} for p in points
    ]
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        logp, dlogp = (
            model.compile_logp(),
            model.compile_dlogp([rv for rv in model.free_RVs if "float" in rv.dtype]),
        )
    values, gradients = (
        np.array([logp(point) for point in named_points]),
        np.array([dlogp(point) for point in named_points]),
    )
    is_finite = np.isfinite(values) & np.isfinite(gradients).all(axis=1)  # PyMC's graph can overflow
    assert is_finite.any()
    was_x64_enabled = jax.config.jax_enable_x64
    for backend in ("jax", "pytensor") if add_variables is add_scan else ("numpy", "jax", "pytensor"):
        backend_target = PyMCTarget(model, backend, any_length)
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(
                backend_target.density_once(points[is_finite]), values[is_finite], rtol=1e-6
            )
            np.testing.assert_allclose(
                backend_target.density(points)[is_finite], values[is_finite], rtol=1e-6
            )
            np.testing.assert_allclose(
                backend_target.evaluate(points)[1][is_finite], gradients[is_finite], rtol=1e-5, atol=1e-7
            )
            np.testing.assert_allclose(
                backend_target.evaluate(points[:1])[0], backend_target.density(points)[:1], rtol=1e-10
            )
    assert jax.config.jax_enable_x64 == was_x64_enabled


def test_prior_draws_condition_on_parents_and_current_data():
    with pm.Model() as model:
        centre = pm.Normal("centre", pm.Data("level", 0.0), 10, shape=2)
        pm.Normal("near", centre, 0.1, shape=(3, 2))
        pm.Categorical("kind", [[0.1, 0.9, 0], [0.5, 0, 0.5]])
    for level in (0.0, 50.0):
        model.set_data("level", level)
        target = create_target(model)
        draws = target.layout.split(target.prior_points(1000, np.random.default_rng(0)))
        for values, mean, sd in [
            (draws["centre"], level, 10),
            (draws["near"] - draws["centre"][:, None], 0, 0.1),
            (draws["kind"], np.array([0.9, 1]), np.array([0.3, 1])),
        ]:
            assert np.all(np.abs(values.mean(axis=0) - mean) < 4 * sd / np.sqrt(1000))
            np.testing.assert_allclose(values.std(axis=0) / sd, 1, atol=0.17)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_invalid_point_does_not_affect_rest_of_batch(backend):
    model = build_model(lambda: pm.Normal("y", 0, pm.Normal("s"), observed=[1.0]))
    with np.errstate(all="ignore"):
        values = create_target(model, backend).density(np.array([[1.0], [-1.0]]))
    np.testing.assert_allclose(values, [2 * stats.norm.logpdf(1), -np.inf])


def test_refine_uses_new_data_and_new_variables():
    with pm.Model():
        pm.Normal(
            "y", pm.Normal("mu", 0, 100), observed=(data := pm.Data("data", np.zeros(4))), shape=data.shape
        )
        for values in (np.zeros(4), np.full(4, 5.0), np.full(100, -3.0)):
            pm.set_data({"data": values})
            draws = vb.refine(random_seed=1)["posterior"]["mu"]
            assert draws.mean() == pytest.approx(values[0], abs=4.5 / np.sqrt(1000 * len(values)))
            assert draws.std() == pytest.approx(len(values) ** -0.5, rel=0.1)
        pm.Normal("late")
        assert "late" in vb.refine(random_seed=1)["posterior"]


class OpWithoutGradient(Op):
    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(-((inputs[0] - 2) ** 2) / 2)


def test_prior_with_scan_is_sampled_without_c_compiler(monkeypatch):
    model = build_model(add_lkj_covariance)
    monkeypatch.setattr("pytensor.link.c.basic.CLinker.cthunk_factory", lambda *_: pytest.fail("compiled"))
    assert np.isfinite(create_target(model).prior_points(4, np.random.default_rng(0))).all()


def test_constant_op_from_graph_is_folded_without_c_compiler(monkeypatch):
    model = build_model(lambda: pm.MvStudentT("x", nu=4, scale=np.eye(2)))
    monkeypatch.setattr("pytensor.link.c.basic.CLinker.cthunk_factory", lambda *_: pytest.fail("compiled"))
    expected = stats.multivariate_t(np.zeros(2), df=4).logpdf([1, 2])
    np.testing.assert_allclose(create_target(model).density(np.array([[1.0, 2]])), expected, rtol=1e-6)


def test_concurrent_threads_restore_pytensor_flags():
    def sleep_without_compilers(seconds):
        with disable_compilers():
            time.sleep(seconds)

    before = pytensor.config.mode
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(sleep_without_compilers, [0.05, 0.1]))
    assert pytensor.config.mode == before


def test_op_without_gradient_matches_reference_and_is_rejected_by_jax():
    model = build_model(lambda: pm.Potential("y", OpWithoutGradient()(pm.Normal("x"))))
    draws = np.random.default_rng(0).normal(1, 0.5**0.5, 100_000)
    exact.assert_trusted_and_matches_reference(
        exact.refine_quietly(model), exact.Case(model, {"x": draws}, -1 - np.log(2) / 2)
    )
    with pytest.raises(vb.ModelError, match="backend='jax'"):
        vb.refine(model, backend="jax")


def test_only_long_stage_compiles(monkeypatch):
    from vbrefine_pymc.backends import evaluator
    from vbrefine_pymc.backends import jax_program as jax_backend

    compiled, compile_graph, case = [], jax_backend.compile_graph, exact.build_rates_case()
    monkeypatch.setattr(jax_backend, "compile_graph", lambda *a: compiled.append(a) or compile_graph(*a))
    monkeypatch.setattr(evaluator, "JIT_COST_THRESHOLD_NS", 5000)
    monkeypatch.setattr("vbrefine_pymc.backends.numpy_program.estimate_cost_ns", lambda *_: 0.02)
    model = case.model.copy()
    exact.assert_trusted_and_matches_reference(exact.refine_quietly(model, method="importance"), case)
    assert not compiled
    exact.assert_trusted_and_matches_reference(exact.refine_quietly(model, method="hmc"), case)
    assert len(compiled) == 1


def test_lazily_imported_library_does_not_load_its_adapter():
    script = (
        "import sys, nutpie, pymc as pm, vbrefine as vb\n"
        "with pm.Model(): pm.Normal('x'); vb.refine()\n"
        "assert 'vbrefine_numpyro' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_float32_models_are_evaluated_in_float64():
    with pytensor.config.change_flags(floatX="float32"):
        target = create_target(build_model(lambda: pm.Normal("x", 1000, 1)))
    assert np.diff(target.density(np.array([[1001.0], [1001 + 1e-6]]))) == pytest.approx(-1e-6, rel=1e-3)


def test_refine_does_not_modify_model():
    def sample_free_variables(model):
        return pytensor.function([], model.free_RVs, mode=PYTHON_MODE)()

    model = build_hierarchical_model("nested")
    before, names = sample_free_variables(model), list(model.named_vars)
    exact.refine_quietly(model, initvals={"scale": 2.0})
    assert list(model.named_vars) == names
    assert not any(value is not None for value in model.rvs_to_initial_values.values())
    np.testing.assert_equal(sample_free_variables(model), before)


SAMPLE_AFTER_JAX_SCRIPT = """
import jax, numpy as np, pymc as pm, vbrefine as vb
with pm.Model():
    pm.Normal("y", pm.Normal("mu"), observed=[1.0])
    tree = vb.refine(backend="jax", random_seed=1)
    assert not jax.config.jax_enable_x64
    trace = pm.sample(50, tune=50, chains=2, cores=2, nuts_sampler="pymc", initvals=vb.initvals(tree, 2),
                      quiet=True, compile_kwargs={"mode": "FAST_COMPILE"}, compute_convergence_checks=False)
    assert trace.posterior.sizes["chain"] == 2
    import pymc.sampling.jax
    assert jax.config.jax_enable_x64, "PyMC's JAX samplers would run in float32"
    assert vb.refine(backend="jax", random_seed=1)["posterior"].equals(tree["posterior"])
"""


def test_jax_backend_preserves_pm_sample_and_global_settings():
    process = subprocess.run(
        [sys.executable, "-c", SAMPLE_AFTER_JAX_SCRIPT], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("add_variables", "message"),
    [
        (
            lambda: pm.Exponential("wait", pm.Gamma("rate", 2, 1), observed=[1, -1.0]),
            "data of wait lie outside",
        ),
        (
            lambda: pm.Normal("height", pm.Normal("b") * np.array([1, np.nan]), observed=[1, 2.0]),
            "height has a NaN",
        ),
        (lambda: pm.Normal("y", observed=[1.0]), "no free variables"),
        (lambda: pm.Normal("noisy", pm.Normal("a") + pm.Normal.dist(), observed=[1.0]), "noisy is random"),
        (
            lambda: pm.Simulator(
                "sim", lambda rng, a, size: rng.normal(a, size=size), pm.Normal("a"), observed=[1.0]
            ),
            "sim is a pm.Simulator",
        ),
    ],
)
def test_invalid_model_raises_error_that_names_cause(add_variables, message):
    with pytest.raises(vb.ModelError, match=message):
        vb.refine(build_model(add_variables))


def test_expect_returns_new_target_and_leaves_original_unchanged():
    target = create_target(build_model(lambda: pm.Normal("x", 1)))
    state = dict(vars(target))
    specialized = target.expect(123)
    assert vars(target) == state != vars(specialized)
    assert specialized.density(np.zeros((1, 1))) == pytest.approx(stats.norm.logpdf(-1))


def test_unpickled_targets_share_context_but_not_expected_evaluation_count():
    target = create_target(build_model(lambda: pm.Normal("x", 1)))
    target.evaluate(np.zeros((1, 1)))  # bound functions, which cannot be pickled, must be left out
    first, second = (pickle.loads(pickle.dumps(target.expect(count))) for count in (10, 20))
    assert first.context is second.context is not target.context
    assert (first._expected_evaluation_count, second._expected_evaluation_count) == (10, 20)
    assert first.density(np.zeros((1, 1))) == pytest.approx(stats.norm.logpdf(-1))


@pytest.mark.parametrize("is_large", [False, True])
def test_constant_data_match_pymc_and_survive_set_data(is_large, monkeypatch):
    monkeypatch.setattr("vbrefine_pymc.context.MAX_COPIED_DATA_BYTES", 0 if is_large else 100)
    with pm.Model() as model:
        pm.Data("unread", 3.0)
        pm.Normal("y", pm.Normal("slope") * pm.Data("x", [1.0, 2.0]), observed=pm.Data("y_data", [0.0, 1.0]))
    actual, expected = PyMCTarget(model).data()["constant_data"], pm.backends.arviz.find_constants(model)
    model.set_data("x", [5.0, 6.0])
    np.testing.assert_equal(actual, expected)
    assert actual["x"].flags.writeable != is_large
