"""Reduced graphs against PyMC's own density and gradient, on seeded random models, data and points."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

from vbrefine import ModelError
from vbrefine_pymc.graph.inner_graphs import uses_op
from vbrefine_pymc.graph.interpreter import disable_compilers
from vbrefine_pymc.graph.reduction import blocks, reducer, triangular
from vbrefine_pymc.graph.reduction.tiles import TiledSum
from vbrefine_pymc.target import PyMCTarget

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROW_COUNT, GROUP_COUNT = 203, 4  # no tile size divides the row count
REFERENCE_MODE = Mode("py", "stabilize")


@pytest.fixture(autouse=True)
def reduce_small_graphs(monkeypatch):
    for module, settings in [
        (reducer, {"min_cost_ns": 0, "min_gain": 0}),
        (blocks, {"max_tile_row_count": 16, "min_tile_count": 2, "min_split_saving_ns": 0}),
        (triangular, {"segment_size": 16, "min_aspect_ratio": 2}),
    ]:
        monkeypatch.setattr(module, "CONFIG", module.CONFIG._replace(**settings))


def draw_groups(rng):
    return pm.Data("group", rng.integers(-1, GROUP_COUNT, size=ROW_COUNT))


def build_continuous_predictor(rng):
    x = pm.Data("x", np.asfortranarray(rng.normal(size=(ROW_COUNT, 3))))
    return (
        pm.Flat("intercept") + x @ pm.Flat("slopes", shape=3) - pm.Flat("effect", shape=4)[draw_groups(rng)]
    )


def build_categorical_predictor(rng):
    x = pm.Data("x", rng.integers(2, size=(ROW_COUNT, 2)))
    return pm.Flat("slopes", shape=2) @ x.T + pm.Flat("effect", shape=(2, 4))[1, draw_groups(rng)]


def build_varying_slope_predictor(rng):
    x, effects = (
        pm.Data("x", rng.normal(size=(ROW_COUNT, 2))),
        pm.Flat("effect", shape=(4, 3))[draw_groups(rng)],
    )
    return (x * effects[:, 1:]).sum(axis=1) + effects[:, 0] + pt.tanh(pm.Flat("slope")) * x[:, 0] / 2


def build_row_effect_predictor(rng):
    return pm.Normal("effect", shape=ROW_COUNT).cumsum() / 9 + pm.Data("x", rng.random(ROW_COUNT))


PREDICTORS = [
    build_continuous_predictor,
    build_categorical_predictor,
    build_varying_slope_predictor,
    build_row_effect_predictor,
]
CYCLE_LENGTH = len(PREDICTORS)
PREDICTORS.append(lambda rng: pt.dot(pm.Flat("slopes", shape=3), rng.normal(size=(3, ROW_COUNT))))


def draw_counts(rng, bound=4):
    return rng.integers(bound, size=ROW_COUNT)


def add_scale(shape=()):
    return pm.HalfFlat("scale", shape=shape)


def draw_reals(rng, *columns):
    return rng.normal(size=(ROW_COUNT, *columns))


def add_poisson_with_zero_exposure(mean, rng):
    exposure = draw_counts(rng) * rng.random(ROW_COUNT)
    pm.Poisson("y", exposure * pt.exp(mean), observed=draw_counts(rng) * (exposure > 0))


def add_threshold_effect(mean, rng, compute_factor):
    """The effect applies above a threshold, and `compute_factor` is not finite in some other rows."""
    dose, threshold = draw_counts(rng), pm.Flat("threshold")
    effect = compute_factor(dose, threshold) * pt.exp(-add_scale() * dose)
    pm.Poisson("y", pt.exp(mean + pt.switch(dose > threshold**2, effect, 0)), observed=draw_counts(rng))


def add_normal_with_missing_predictor(mean, rng):
    dose = rng.choice([0, 1, np.nan], ROW_COUNT)
    log_likelihood = pm.logp(pm.Normal.dist(mean + pt.exp(-add_scale() * dose)), draw_reals(rng))
    pm.Potential("y", pt.where(np.isnan(dose), 0, log_likelihood))


LIKELIHOODS = {
    "normal": lambda mean, rng: pm.Normal("y", mean, add_scale(), observed=draw_reals(rng)),
    "known errors": lambda mean, rng: pm.LogNormal(
        "y", mean, 1 + rng.random(ROW_COUNT), observed=np.exp(draw_reals(rng))
    ),
    "scale by group": lambda mean, rng: pm.Normal(
        "y", mean, add_scale(2)[draw_counts(rng, 2)], observed=draw_reals(rng)
    ),
    "weights of both signs": lambda mean, rng: pm.Potential(
        "y", draw_reals(rng) * pm.logp(pm.Normal.dist(mean), draw_reals(rng))
    ),
    "censored": lambda mean, rng: pm.Censored(
        "y", pm.Normal.dist(mean, add_scale()), -1, 1, observed=draw_reals(rng).clip(-1, 1)
    ),
    "columns": lambda mean, rng: pm.StudentT(
        "y", nu=4, mu=mean[None], sigma=add_scale((2, 1)), observed=draw_reals(rng, 2).T
    ),
    "bernoulli": lambda mean, rng: pm.Bernoulli("y", logit_p=mean, observed=draw_counts(rng, 2)),
    "binomial": lambda mean, rng: pm.Binomial("y", 3, logit_p=mean, observed=draw_counts(rng)),
    "zero exposure": add_poisson_with_zero_exposure,
    "negative binomial": lambda mean, rng: pm.NegativeBinomial(
        "y", pt.exp(mean), add_scale(), observed=draw_counts(rng)
    ),
    "invalid rates": lambda mean, rng: pm.Poisson("y", 1.5 + mean, observed=draw_counts(rng)),
    "categorical": lambda mean, rng: pm.Categorical(
        "y", logit_p=mean[:, None] * add_scale(3), observed=draw_counts(rng, 3)
    ),
    "mixture": lambda mean, rng: pm.NormalMixture(
        "y", [0.3, 0.7], mean[:, None] + add_scale(2), 1, observed=draw_reals(rng)
    ),
}
# The likelihoods take the predictors in turn, and the normal also takes the others.
CASES = [(name, index % CYCLE_LENGTH) for index, name in enumerate(LIKELIHOODS)]
CASES += [("normal", 1), ("normal", 2), ("normal", 3), ("normal", 4), ("categorical", 0), ("censored", 1)]
COMPILED_CASES = [("normal", 2), ("zero exposure", 0), ("categorical", 0)]


def build_model(name, predictor_index, seed=0):
    rng = np.random.default_rng(seed)
    with pm.Model() as model:
        LIKELIHOODS[name](PREDICTORS[predictor_index](rng), rng)
    return model


def assert_matches_pymc(model, backend="numpy", scales=(0.05, 0.3, 1.0)):
    """Return the target, and PyMC's log densities."""
    target = PyMCTarget(model, backend)
    points = np.random.default_rng(1).normal(size=(len(scales), target.layout.size)) * np.c_[list(scales)]
    with disable_compilers():
        function = model.compile_fn(
            [model.logp(), model.dlogp()], inputs=model.value_vars, mode=REFERENCE_MODE, point_fn=False
        )
        expected = np.array([np.hstack(function(*target.layout.split(x).values())) for x in points])
    actual = np.column_stack(target.evaluate(points))
    assert target._get_reduced_log_joint() is not None
    assert np.isfinite(expected[0]).all()
    is_valid = np.isfinite(expected[:, 0])
    np.testing.assert_allclose(actual[is_valid], expected[is_valid], rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose([actual[:, 0], target.density(points)], [expected[:, 0]] * 2, rtol=1e-10)
    return target, expected[:, 0]


@pytest.mark.parametrize(
    ("name", "predictor_index", "backend"),
    [
        *((*case, "numpy") for case in CASES),
        *((*case, "jax") for case in COMPILED_CASES),
        ("bernoulli", 0, "pytensor"),
    ],
)
def test_reduced_graph_matches_pymc(name, predictor_index, backend):
    assert_matches_pymc(build_model(name, predictor_index), backend)


@pytest.mark.parametrize(
    "add_likelihood",
    [
        partial(add_threshold_effect, compute_factor=lambda dose, _: np.log(dose)),
        partial(add_threshold_effect, compute_factor=lambda _, threshold: pt.sqrt(3 - threshold**2)),
        add_normal_with_missing_predictor,
        lambda mean, rng: pm.Normal("y", (draw_reals(rng, 0) + mean).sum(1) + mean, observed=draw_reals(rng)),
    ],
    ids=["infinite data", "invalid scalar", "missing predictor", "no columns"],
)
def test_unselected_values_do_not_affect_density(add_likelihood):
    with pm.Model() as model:
        add_likelihood(pm.Flat("intercept"), np.random.default_rng(0))
    target = PyMCTarget(model, "numpy")
    points = np.array([[0.5], [-2.0]]).repeat(target.layout.size, axis=1)
    with disable_compilers():
        function = model.compile_fn(
            model.logp(), inputs=model.value_vars, mode=REFERENCE_MODE, point_fn=False
        )
        expected = [function(*target.layout.split(point).values()) for point in points]
    log_densities, gradients = target.evaluate(points)
    assert target._get_reduced_log_joint() is not None
    assert np.isfinite([*expected, *gradients.ravel()]).all()
    np.testing.assert_allclose(log_densities, expected, rtol=1e-10)


def test_comparison_detects_wrong_weights(monkeypatch):
    aggregate_weights = blocks._aggregate_weights
    monkeypatch.setattr(
        blocks,
        "_aggregate_weights",
        lambda monomial, cells: aggregate_weights(monomial.weight(np.full(ROW_COUNT, 1 + 1e-6)), cells),
    )
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_matches_pymc(build_model("bernoulli", 1))


def test_failed_check_in_tile_gives_negative_infinity():
    target, expected = assert_matches_pymc(build_model("invalid rates", 0))
    assert np.isneginf(expected[-1])
    assert uses_op(target._get_log_joint().outputs, TiledSum)


def test_graph_is_reduced_again_after_set_data():
    model = build_model("binomial", 1)
    before = assert_matches_pymc(model)[1]
    model.set_data("x", np.random.default_rng(2).integers(3, size=(ROW_COUNT, 2)))
    assert np.all(assert_matches_pymc(model)[1] != before)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_index_out_of_range_remains_model_error(backend):
    model = build_model("bernoulli", 0)
    model.set_data("group", np.arange(ROW_COUNT) % (GROUP_COUNT + 1))
    with pytest.raises(ModelError, match=r"out of range.*group"):
        PyMCTarget(model, backend).density(np.zeros((1, 8)))


@pytest.mark.parametrize(
    ("name", "predictor_index", "is_constant"),
    [
        ("normal", 0, True),
        ("known errors", 4, True),
        ("scale by group", 2, True),
        ("binomial", 1, True),
        ("binomial", 0, False),
    ],
)
def test_cost_is_independent_of_row_count_given_sufficient_statistics(
    name, predictor_index, is_constant, monkeypatch
):
    costs = []
    for row_count in (2000, 8000):
        monkeypatch.setitem(globals(), "ROW_COUNT", row_count)
        costs.append(PyMCTarget(build_model(name, predictor_index), "numpy").work())
    assert (costs[0] == costs[1]) == is_constant


def test_sum_of_squares_is_accurate_for_large_offset():
    """Integers make the residuals exact. The raw squares, of 1e16, would leave no correct digit."""
    rng = np.random.default_rng(0)
    x, noise, group = 1e8 + draw_counts(rng, 100), draw_counts(rng) - 1.0, draw_counts(rng)
    with pm.Model() as model:
        mean = pm.Flat("slope") * x + pm.Flat("effect", shape=4)[group]
        pm.Potential("y", -((2 * x + group + noise - mean) ** 2))
    target = PyMCTarget(model)
    np.testing.assert_allclose(target.density(np.array([[2.0, 0, 1, 2, 3]])), -noise @ noise, rtol=1e-6)
    assert sum(value.size for value in target._get_log_joint().get_data_values()) < ROW_COUNT


@pytest.mark.parametrize(
    ("predictor_index", "settings", "is_reduced"),
    [(0, {}, False), (0, {"min_cost_ns": 0}, True), (3, {"min_cost_ns": 0}, False)],
    ids=["small", "reducible", "latent for each row"],
)
def test_graph_is_reduced_only_where_that_saves_time(predictor_index, settings, is_reduced, monkeypatch):
    monkeypatch.setattr(reducer, "CONFIG", reducer.ReductionConfig(**settings))
    target = PyMCTarget(build_model("normal", predictor_index))
    assert (target._get_reduced_log_joint() is not None) == is_reduced
