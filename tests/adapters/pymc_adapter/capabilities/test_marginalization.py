"""Separable discrete latents, marginalised or updated in parallel, against enumeration and quadrature."""

import itertools
import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import exact
import vbrefine as vb
from vbrefine.distributions.discrete import fit_discrete_factors
from vbrefine.distributions.mixture import Mixture, MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.kernels.discrete import sweep_discrete_latents
from vbrefine.kernels.whitened_target import WhitenedTarget
from vbrefine.target.adapters import create_target
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.transport import Transport
from vbrefine_pymc.analysis import log_joint
from vbrefine_pymc.capabilities import marginalization, separation

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

X = np.array([0.5, -1.0, 2.0, 0.0, 1.5])
ITEM = np.array([4, 0, 0, 2, 1, 4, 3, 2])


def add_mixture():
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=5)
    pm.Normal("y", pm.Normal("mu", shape=3)[z], pm.HalfNormal("sd", shape=3)[z], observed=X)


def add_latent_classes():
    z = pm.Categorical("z", [0.5, 0.5], shape=5)
    probabilities = pm.Dirichlet("p", np.ones(3), shape=(2, 2, 3))
    pm.Categorical("y", probabilities[z], observed=np.arange(10).reshape(5, 2) % 3)


def add_raters():
    skill = pm.Beta("skill", 3, 1)
    pm.Bernoulli("y", pt.where(pm.Bernoulli("z", 0.3, shape=5)[ITEM], skill, 1 - skill), observed=ITEM % 2)


def add_transposed_indicators():
    z = pm.DiscreteUniform("z", -1, 1, shape=(2, 2))
    pm.Normal("y", pm.Normal("mu") * z.T, observed=X[:4].reshape(2, 2) + np.arange(3)[:, None, None])


def add_hinge():
    """At most points, the rows left of the knot do not depend on their indicators."""
    z = pm.Bernoulli("z", 0.4, shape=5)
    pm.Normal("y", z * pt.maximum(X - pm.Normal("knot", 1), 0), observed=X)


def add_rows_with_invalid_parameters():
    z = pm.Bernoulli("z", 0.4, shape=5)
    pm.Poisson("y", 1 + pm.Normal("slope") * X * z, observed=[1, 0, 2, 1, 3])


def add_two_indicators_and_count():
    mu, count = pm.Normal("mu"), pm.Binomial("count", 2, 0.5)
    pm.Normal("y", mu * pm.Bernoulli("z", 0.4, shape=4) + count, observed=X[:4])
    pm.Potential("more", -((pm.Bernoulli("other", 0.7, shape=4) - mu * X[1:]) ** 2))


def add_summed_potential():
    mu = pm.Normal("mu")
    pm.Potential(
        "fit", 0.5 * -pt.sum((mu * pm.Bernoulli("z", 0.4, shape=5) - X) ** 2) / pt.sum(pt.exp(mu * X))
    )


def add_missing_covariates():
    """Rows lack none, one or both covariates, and the first is a parent of the second."""
    z = pm.Categorical("z", [0.2, 0.3, 0.5], observed=[np.nan, 1, np.nan, 2, np.nan])
    probabilities = pm.Beta("p", 1, 1, shape=3)[z]
    other = pm.Bernoulli("other", probabilities, observed=[np.nan, np.nan, 0, 1, np.nan])
    pm.Normal("y", pt.stack([z, other], axis=1) @ pm.Normal("slopes", shape=2), observed=X)


def add_missing_matrix():
    values = np.array([[np.nan, 1, np.nan], [0, 1, 1], [np.nan] * 3, [1, np.nan, 0], [0, 0, 1]])
    z = pm.Bernoulli("z", pm.Beta("p", 1, 1, shape=3), observed=values)
    pm.Normal("y", z @ pm.Normal("slopes", shape=3), observed=X)


def add_missing_response():
    """The success probability is invalid at some points, in the missing rows alone."""
    z = pm.Bernoulli("z", 0.4, shape=5)
    probabilities = 0.3 + 0.2 * z + 0.3 * pm.Normal("slope") * np.array([1, 0, 0, 0, 1])
    pm.Binomial("other", 3, probabilities, observed=[np.nan, 1, 0, 3, np.nan])


def add_markov_chain():
    z = pm.Bernoulli("z", 0.5, shape=5)
    pm.Potential("coupling", pm.Normal("strength") * pt.eq(z[1:], z[:-1]))


def add_sum_of_indicators():
    pm.Normal("y", pm.Normal("mu") * pm.Bernoulli("z", 0.5, shape=5).sum(), observed=X)


def add_cardinality_constraint():
    z = pm.Bernoulli("z", 0.3, shape=5)
    pm.Normal("y", pm.Normal("mu") * z, observed=X)
    pm.Potential("cap", pt.where(z.sum() < 5, 0, -np.inf))


def add_coupling_above_threshold():
    z = pm.Bernoulli("z", 0.5, shape=5)
    pm.Normal("y", z - pt.where(pm.Normal("mu") > 9, pt.roll(z, 1), 0), observed=X)


def add_indicator_in_prior():
    pm.Normal("y", pm.Normal("b", 0, 0.1 + pm.Bernoulli("z", 0.5, shape=5)), observed=X)


@pytest.fixture
def build_target(monkeypatch):
    """Lowers the size thresholds, so that models are small enough to enumerate."""
    monkeypatch.setattr(separation, "MIN_SEPARABLE_SIZE", 2)
    monkeypatch.setattr(marginalization, "MIN_INDICATOR_SIZE", 4)
    monkeypatch.setattr(marginalization, "MAX_STATE_COUNT", 16)

    def create(add_variables, backend="auto"):
        with pm.Model() as model:
            add_variables()
        return create_target(model, backend)

    return create


def enumerate_completions(full_target, layout, point):
    """Return every point of `full_target` whose variables in `layout` have the values in `point`."""
    retained_indices = np.concatenate([full_target.layout.get_indices(name) for name in layout.slices])
    marginalized_indices = np.setdiff1d(np.arange(full_target.layout.size), retained_indices)
    bounds = full_target.layout.get_discrete_bounds()[
        :, marginalized_indices - full_target.layout.continuous_size
    ].T
    values = list(itertools.product(*(np.arange(low, high + 1) for low, high in bounds)))
    points = np.empty((len(values), full_target.layout.size))
    points[:, retained_indices], points[:, marginalized_indices] = point, values
    return points


def compute_actual_and_expected_densities(full_target):
    marginal = full_target.summed_out()
    points, size = np.tile(marginal.initial_point({}), (12, 1)), marginal.layout.continuous_size
    points[:, :size] += 1.5 * np.random.default_rng(0).normal(size=(12, size))
    with np.errstate(all="ignore"):
        enumerated = [
            full_target.density(enumerate_completions(full_target, marginal.layout, point))
            for point in points
        ]
        return DensityEvaluator(marginal).density(points), special.logsumexp(enumerated, axis=1)


@pytest.mark.parametrize(
    "add_variables",
    [
        add_mixture,
        add_latent_classes,
        add_raters,
        add_transposed_indicators,
        add_hinge,
        add_rows_with_invalid_parameters,
        add_two_indicators_and_count,
        add_summed_potential,
        add_missing_covariates,
        add_missing_matrix,
        add_missing_response,
    ],
)
def test_marginal_density_matches_enumeration(build_target, add_variables):
    full_target = build_target(add_variables)
    assert not any(name.startswith(("z", "other")) for name in full_target.summed_out().layout.slices)
    np.testing.assert_allclose(*compute_actual_and_expected_densities(full_target), rtol=1e-10)


@pytest.mark.parametrize("add_variables", [add_missing_covariates, add_missing_response])
def test_completed_points_match_enumerated_conditional(build_target, add_variables):
    full_target, count = build_target(add_variables), 20_000
    marginal = full_target.summed_out()
    point = marginal.initial_point({}) + 0.4
    states = enumerate_completions(full_target, marginal.layout, point)
    draws = marginal.complete(np.tile(point, (count, 1)))
    counts = np.bincount(np.unique(np.vstack([states, draws]), axis=0, return_inverse=True)[1]) - 1

    def compute_max_z_score(log_densities):
        expected = count * special.softmax(log_densities)
        return np.max(np.abs(counts - expected) / np.sqrt(expected + 1))

    assert compute_max_z_score(full_target.density(states)) < exact.TOLERANCE
    assert compute_max_z_score(0.7 * full_target.density(states)) > exact.TOLERANCE


def test_retained_count_is_separable_after_indicators_are_marginalized(build_target):
    def add_variables():
        count = pm.Poisson("count", 2, observed=[np.nan, np.nan, 1, np.nan, 0])
        z = pm.Bernoulli("z", 0.4, observed=[np.nan, 1, np.nan, np.nan, np.nan])
        pm.Normal("y", pm.Normal("slope") * count + z, observed=X)

    evaluator = DensityEvaluator(build_target(add_variables).summed_out())
    [separable] = evaluator.separable_variables
    points = np.array([[0.5, 1, 1, 1], [0.5, 3, 1, 1], [0.5, 1, 0, 1], [0.5, 1, 1, 4], [0.5, 3, 0, 4]])
    by_element, log_densities = separable.compute_element_log_densities(points), evaluator.density(points)
    np.testing.assert_allclose(by_element[-1] - by_element[0], log_densities[1:-1] - log_densities[0])


def test_markov_chain_has_two_separable_sets(build_target):
    evaluator = DensityEvaluator(build_target(add_markov_chain))
    assert [each.latent_indices.tolist() for each in evaluator.separable_variables] == [[0, 2, 4], [1, 3]]
    point = np.array([0.7, 0, 0, 1, 1, 1])
    for separable in evaluator.separable_variables:
        flips = np.eye(6)[1 + separable.latent_indices]
        expected = evaluator.density(np.abs(point - flips)) - evaluator.density(point[None])
        before, after = separable.compute_element_log_densities(
            np.array([point, np.abs(point - flips.sum(0))])
        )
        np.testing.assert_allclose(after - before, expected, atol=1e-12)


@pytest.mark.parametrize("backend", ["jax", "pytensor"])
def test_marginal_density_matches_enumeration_on_other_backends(build_target, backend):
    np.testing.assert_allclose(
        *compute_actual_and_expected_densities(build_target(add_raters, backend)), rtol=1e-10
    )


def test_marginalization_needs_parameter_checks_by_row(build_target, monkeypatch):
    assert build_target(add_rows_with_invalid_parameters).summed_out() is not None
    monkeypatch.setattr(log_joint, "apply_checks_by_row", lambda terms, latents: terms)
    assert build_target(add_rows_with_invalid_parameters).summed_out() is None


@pytest.mark.parametrize(
    "add_variables",
    [
        add_markov_chain,
        add_sum_of_indicators,
        add_cardinality_constraint,
        add_coupling_above_threshold,
        add_indicator_in_prior,
    ],
)
def test_coupled_or_prior_indicators_are_not_marginalized(build_target, add_variables):
    assert build_target(add_variables).summed_out() is None


@pytest.mark.parametrize("has_wrong_indices", [False, True])
def test_parallel_sweep_preserves_posterior_for_any_element_indices(build_target, has_wrong_indices):
    full_target, rng, count = build_target(add_raters), np.random.default_rng(0), 40_000
    states = enumerate_completions(full_target, full_target.summed_out().layout, [1.0])
    evaluator, probabilities = DensityEvaluator(full_target), special.softmax(full_target.density(states))
    if has_wrong_indices:
        [separable] = evaluator.separable_variables
        shifted = [(indices + 1) % 5 for indices in separable.element_indices]
        evaluator.separable_variables[0] = replace(separable, element_indices=shifted)
    factors = fit_discrete_factors(full_target.layout.get_discrete_bounds(), states[:1, 1:])
    component = MixtureComponent(1, Transport((Gaussian.diagonal(states[0, :1], 0.1),)), factors)
    whitened_target = WhitenedTarget(evaluator, Mixture.from_component(component), use_gradient=False)
    points = before = states[rng.choice(len(states), count, p=probabilities)]
    for _ in range(20):
        points, _ = sweep_discrete_latents(whitened_target, points, evaluator.density(points), rng)
    assert np.any(points != before, axis=1).mean() > 0.1

    def compute_p_value(points):
        counts = np.bincount((points[:, 1:] @ 2 ** np.arange(4, -1, -1)).astype(int), minlength=32)
        return stats.chisquare(counts, count * probabilities).pvalue

    assert compute_p_value(points) > 1e-3
    points[:800, 1] = 1 - points[:800, 1]
    assert compute_p_value(points) < 1e-3


SIGHTINGS = np.repeat([0, 1, 2, 3], [24, 8, 6, 2])


@cache
def build_occupancy_case():
    """A site with a sighting is occupied, so PyMC's default initial point has zero density."""
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("psi", 2, 3), shape=len(SIGHTINGS))
        pm.Deterministic("occupied", z.sum())
        pm.Binomial("y", 3, z * pm.Beta("p", 1, 1), observed=pm.Data("seen", SIGHTINGS))
    rng, grid = np.random.default_rng(0), (np.arange(400) + 0.5) / 400
    psi, p = (axis.reshape(-1, 1) for axis in np.meshgrid(grid, grid))
    if_occupied = psi * stats.binom.pmf(SIGHTINGS, 3, p)
    site_likelihood = if_occupied + (1 - psi) * (SIGHTINGS == 0)
    log_mass = np.log(site_likelihood).sum(axis=1) + stats.beta.logpdf(psi[:, 0], 2, 3) - 2 * np.log(400)
    cells = exact.sample_grid_indices(log_mass, rng)
    z = rng.random((len(cells), len(SIGHTINGS))) < (if_occupied / site_likelihood)[cells]
    draws = {"psi": psi[cells], "p": p[cells], "z": z, "occupied": z.sum(axis=1)}
    return exact.Case(model, draws, special.logsumexp(log_mass))


@pytest.mark.parametrize("method", ["auto", "hmc", "smc", "emcee"])
def test_marginalized_occupancy_matches_quadrature(method):
    tree = exact.refine_quietly(build_occupancy_case().model, method=method)
    exact.assert_trusted_and_matches_reference(tree, build_occupancy_case())
    assert tree.posterior["z"].dtype.kind == "i"
    assert tree["stages/fit/parameters"].sizes["flat"] == 2


@pytest.mark.parametrize("method", ["auto", "hmc", "metropolis"])
def test_unmarginalized_occupancy_matches_quadrature(method):
    tree = exact.refine_quietly(
        build_occupancy_case().model, family="fullrank", method=method, initvals={"z": 1}
    )
    exact.assert_trusted_and_matches_reference(tree, build_occupancy_case())
    assert tree["stages/fit/parameters"].sizes["flat"] == 2 + len(SIGHTINGS)


def test_marginalized_result_supports_storage_queries_and_warm_start(tmp_path):
    case, path = build_occupancy_case(), tmp_path / "sites.nc"
    tree = exact.refine_quietly(case.model, store=path, var_names=["z"], log_likelihood=True)
    z, p = tree.posterior["z"].values, tree.posterior["p"].values[..., None]
    np.testing.assert_allclose(tree.log_likelihood["y"], stats.binom.logpmf(SIGHTINGS, 3, z * p))
    assert vb.initvals(tree, 1)[0].keys() == {"psi", "p", "z"}
    vb.plot_predictive(tree, case.model)

    exact.assert_trusted_and_matches_reference(
        exact.refine_quietly(case.model, start=path, method="hmc"), case
    )
    sampled = exact.refine_quietly(case.model, family="meanfield", start=path)
    exact.assert_trusted_and_matches_reference(sampled, case)
    exact.assert_trusted_and_matches_reference(
        exact.refine_quietly(case.model, start=sampled, method="hmc"), case
    )

    marginal, points = create_target(case.model).summed_out(), np.zeros((1, 2))
    assert pickle.loads(pickle.dumps(marginal)).density(points) == marginal.density(points)


def test_element_indices_follow_each_data_set():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=16)
        item = pm.Data("item", np.r_[:16, :16])
        pm.Normal("y", pm.Normal("mu", 5, 0.1) * z[item], 0.1, observed=np.tile([5.0, 0], 16))
    results = vb.refine_many(model, {"original": {}, "shifted": {"item": np.r_[1:16, :16, 0]}}, random_seed=1)
    for name, first in (("original", 1), ("shifted", 0)):
        assert (results[name].posterior["z"] == np.tile([first, 1 - first], 8)).all()


def test_mixture_with_explicit_indicators_finds_every_cluster():
    values = np.random.default_rng(1).normal(np.repeat([0.0, 4, 8], 100))
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=300)
        pm.Normal("y", pm.Normal("mu", 0, 10, shape=3)[z], pm.HalfNormal("sd", 3), observed=values)
    tree = exact.refine_quietly(model, log_likelihood=True)
    assert tree.attrs["verdict"] == "trusted"
    means, labels, sd = (tree.posterior[name].values for name in ("mu", "z", "sd"))
    row_means = np.take_along_axis(means, labels, axis=-1)
    np.testing.assert_allclose(np.median(row_means.mean((0, 1)).reshape(3, -1), axis=1), [0, 4, 8], atol=0.45)
    np.testing.assert_allclose(tree.log_likelihood["y"], stats.norm.logpdf(values, row_means, sd[..., None]))


def test_repeated_points_get_independent_reproducible_indicators():
    first, second = (
        create_target(build_occupancy_case().model).summed_out().complete(np.zeros((4000, 2))) for _ in "12"
    )
    np.testing.assert_array_equal(first, second)
    unseen = first[:, 2:][:, SIGHTINGS == 0]
    assert np.abs(unseen.mean(axis=0) - 1 / 9).max() < exact.TOLERANCE * np.sqrt(8 / 81 / 4000)


def test_topic_model_has_no_label_switching():
    rng = np.random.default_rng(1)
    document = np.arange(4).repeat(50)
    words = rng.integers(2, size=200) + 2 * (rng.random(200) < np.array([0, 0.2, 0.8, 1])[document])
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("weights", np.ones(2), shape=(4, 2))[document])
        pm.Categorical("word", pm.Dirichlet("topics", np.ones(4), shape=(2, 4))[z], observed=words)
    tree = exact.refine_quietly(model)
    assert tree.attrs["verdict"] == "trusted"
    first, *_, last = tree.posterior["weights"].mean(("chain", "draw")).values[:, 0]
    assert abs(first - last) > 0.8  # and zero if labellings were mixed


def test_elements_coupled_only_above_threshold_match_reference():
    values = np.tile([4.0, -4], 8)
    with pm.Model() as model:
        z, level = pm.Bernoulli("z", 0.5, shape=16), pm.Normal("level")
        pm.Normal("y", pt.where(level > 2.5, 4 * (z - pt.roll(z, 1)), z), observed=values)
    tree = exact.refine_quietly(model)
    assert tree.attrs["verdict"] == "trusted"
    reference, draws = stats.truncnorm(2.5, np.inf), tree.posterior["level"].values  # other mass is < 1e-30
    assert abs(draws.mean() - reference.mean()) < exact.TOLERANCE * reference.std() / np.sqrt(1000)
