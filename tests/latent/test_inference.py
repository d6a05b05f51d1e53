"""Whole runs of the latent Gaussian family, against posteriors that are known by quadrature."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import exact
import vbrefine as vb
from vbrefine.adaptation.population import make_component
from vbrefine.distributions.mixture import Mixture
from vbrefine.kernels.block import ChainMaps
from vbrefine.latent.conditional import GRID
from vbrefine.latent.distribution import LatentGaussianDistribution
from vbrefine.refiners.block_hmc import BLOCK, BlockHMC
from vbrefine.vi.hyperparameters import ADAPTATION
from vbrefine.vi.latent_gaussian import LATENT_FIT

SIZE, DRAW_COUNT, PROBES = 60, 40_000, [0, 25, 59]
BOUNDED_PROBES = [0, 28, 59]
TIMES = np.arange(SIZE, dtype=float)
WALK_COVARIANCE = np.minimum.outer(TIMES, TIMES)
SIGNAL = np.random.default_rng(0).normal(np.sin(TIMES / 6), 0.4)


def solve_gaussian_model(y, compute_covariance, log_priors, grids):
    """Return draws of two hyperparameters and of the field at `PROBES`, and the log evidence.

    `compute_covariance` takes the first hyperparameter. The second is the noise. `grids` are of their logs.
    """
    rng, log_masses, moments = np.random.default_rng(0), [], []
    noise_variances = np.exp(2 * grids[1])[:, None]
    for value in np.exp(grids[0]):
        eigenvalues, vectors = np.linalg.eigh(compute_covariance(value))
        eigenvalues, rotated = np.maximum(eigenvalues, 0), y @ vectors
        totals = eigenvalues + noise_variances
        log_masses.append(stats.norm.logpdf(rotated, 0, np.sqrt(totals)).sum(axis=1))
        moments.append(
            (vectors[PROBES], eigenvalues / totals * rotated, np.sqrt(eigenvalues * noise_variances / totals))
        )
    steps = [grid[1] - grid[0] for grid in grids]
    log_masses = (
        np.array(log_masses)
        + log_priors[0](grids[0])[:, None]
        + log_priors[1](grids[1])
        + np.log(np.prod(steps))
    )
    cells = np.unravel_index(exact.sample_grid_indices(log_masses.ravel(), rng, DRAW_COUNT), log_masses.shape)
    probes = [
        moments[i][0] @ rng.normal(moments[i][1][j], moments[i][2][j]) for i, j in zip(*cells, strict=True)
    ]
    scale, noise = (
        np.exp(grid[cell] + step * rng.uniform(-0.5, 0.5, DRAW_COUNT))
        for grid, cell, step in zip(grids, cells, steps, strict=True)
    )
    return {"scale": scale, "noise": noise, "probes": np.array(probes)}, special.logsumexp(log_masses)


def compute_half_normal_log_density(log_values):
    return stats.halfnorm.logpdf(np.exp(log_values)) + log_values


def add_centred_walk(scale):
    return pm.GaussianRandomWalk("field", 0, scale, init_dist=pm.Normal.dist(), shape=SIZE)


def add_cumulative_sum(scale):
    return pt.concatenate([pm.Normal("start", shape=1), scale * pm.Normal("z", shape=SIZE - 1)]).cumsum()


def build_gaussian_case(add_field, compute_covariance, y=SIGNAL, shape=None):
    """The scale has a Gamma(shape, shape) prior, or by default a half-normal one."""
    with pm.Model() as model:
        field = add_field(pm.HalfNormal("scale") if shape is None else pm.Gamma("scale", shape, shape))
        pm.Deterministic("probes", field[PROBES])
        pm.Normal("y", field, pm.HalfNormal("noise"), observed=y)

    def compute_gamma_log_density(log_values):
        return shape * (log_values - np.exp(log_values) + np.log(shape)) - special.gammaln(shape)

    log_priors = [
        compute_half_normal_log_density if shape is None else compute_gamma_log_density,
        compute_half_normal_log_density,
    ]
    grids = (
        np.linspace(-9, 2, 220) if shape is None else np.linspace(-200, 2, 1500),
        np.linspace(-4, 1.5, 200),
    )
    return exact.Case(model, *solve_gaussian_model(y, compute_covariance, log_priors, grids))


@cache
def build_walk_case(add_field=add_centred_walk):
    return build_gaussian_case(add_field, lambda scale: 1 + scale**2 * WALK_COVARIANCE)


@cache
def build_count_case():
    """A random walk under Poisson counts, by forward filtering and backward sampling on a grid."""
    rng, grid, log_scales = np.random.default_rng(1), np.linspace(-5, 5, 400), np.linspace(-3, 0.7, 60)
    counts = rng.poisson(np.exp(0.3 + 1.2 * np.sin(TIMES / 5)))
    with pm.Model() as model:
        field = add_centred_walk(pm.HalfNormal("scale"))
        pm.Deterministic("probes", field[PROBES])
        pm.Poisson("y", pt.exp(field), observed=counts)
    step, filters, log_masses = grid[1] - grid[0], [], compute_half_normal_log_density(log_scales)
    for index, scale in enumerate(np.exp(log_scales)):
        transition, predicted, states = (
            step * stats.norm.pdf(grid[:, None], grid, scale),
            step * stats.norm.pdf(grid),
            [],
        )
        for count in counts:
            joint = predicted * stats.poisson.pmf(count, np.exp(grid))
            log_masses[index] += np.log(joint.sum())
            states.append(joint / joint.sum())
            predicted = transition @ states[-1]
        filters.append((transition, states))
    cells, probes = np.sort(exact.sample_grid_indices(log_masses, rng, DRAW_COUNT)), []
    for cell, draw_count in zip(*np.unique(cells, return_counts=True), strict=True):
        (transition, states), path = filters[cell], []
        for state in states[::-1]:
            cumulative = np.cumsum(state * (transition if path else np.ones((1, 1))), axis=1)[
                path[-1] if path else [0]
            ]
            path.append(np.sum(cumulative < rng.random((draw_count, 1)) * cumulative[:, -1:], axis=1))
        probes.append(grid[np.array(path[::-1])[PROBES].T])
    scale_step = log_scales[1] - log_scales[0]
    reference = {
        "scale": np.exp(log_scales[cells] + scale_step * rng.uniform(-0.5, 0.5, DRAW_COUNT)),
        "probes": np.concatenate(probes) + step * rng.uniform(-0.5, 0.5, (DRAW_COUNT, len(PROBES))),
    }
    return exact.Case(model, reference, special.logsumexp(log_masses) + np.log(scale_step))


def assert_latent_run_matches(case, **options):
    tree = exact.refine_quietly(case.model, **options)
    assert tree["stages/fit"].attrs["family"] == "latentgaussian"
    exact.assert_trusted_and_matches_reference(tree, case)
    return tree


@pytest.mark.parametrize("add_field", [add_centred_walk, add_cumulative_sum])
def test_gaussian_walk_gives_posterior_and_evidence(add_field):
    assert "log_evidence" in assert_latent_run_matches(build_walk_case(add_field)).attrs


@pytest.mark.parametrize("method", ["auto", "hmc"])
def test_counts_match_forward_filter(method):
    tree = assert_latent_run_matches(build_count_case(), method=method)
    assert method == "auto" or tree["stages/hmc"].attrs["sampler"] == "block"


@pytest.mark.parametrize("method", ["importance", "hmc"])
def test_result_is_wrong_with_wrong_determinant(monkeypatch, method):
    combine_densities, get_log_jacobians = (
        LatentGaussianDistribution._combine_densities,
        ChainMaps._get_log_jacobians,
    )
    monkeypatch.setattr(
        LatentGaussianDistribution,
        "_combine_densities",
        lambda *values: combine_densities(*values[:-1], 0.9 * values[-1]),
    )
    monkeypatch.setattr(ChainMaps, "_get_log_jacobians", lambda maps: 0.9 * get_log_jacobians(maps))
    case = build_count_case()
    tree = exact.refine_quietly(case.model, method=method)
    assert exact.compute_max_z_score(tree.posterior, case.reference) > exact.TOLERANCE


@pytest.mark.parametrize("setting", ["shared maps", "refitted sites"])
def test_approximations_of_maps_leave_posterior_exact(monkeypatch, setting):
    if setting == "shared maps":
        monkeypatch.setattr("vbrefine.latent.conditional.GRID", GRID._replace(log_weight_variance=1.0))
    else:
        monkeypatch.setattr("vbrefine.vi.latent_gaussian.LATENT_FIT", LATENT_FIT._replace(max_site_loss=-1))
    assert_latent_run_matches(build_count_case(), method="hmc")


def test_chains_refit_narrow_proposal(monkeypatch):
    def build_narrow_mixture(objective, nodes, rng):
        component = make_component(nodes[0].point, 0.3 * nodes[0].factor)
        return Mixture((component,), np.ones(1), ADAPTATION.tails)

    monkeypatch.setattr("vbrefine.vi.latent_gaussian.fit_mixture", build_narrow_mixture)
    stage = assert_latent_run_matches(build_count_case(), method="hmc")["stages/hmc"]
    assert stage.attrs["sampler"] == "block"
    assert stage.attrs["tuning_steps"] > BLOCK.warm_up_count


def test_vague_scale_keeps_its_plateau():
    y = np.random.default_rng(2).normal(np.linspace(-0.6, 0.6, SIZE))
    case = build_gaussian_case(
        add_cumulative_sum, lambda scale: 1 + scale**2 * WALK_COVARIANCE, y, shape=0.05
    )
    assert 0.1 < np.mean(case.reference["scale"] < 1e-6) < 0.9
    assert_latent_run_matches(case)


def test_length_scale_with_two_modes():
    y = np.random.default_rng(3).normal(np.sin(TIMES / 12) + 0.45 * np.sin(TIMES / 1.3), 0.3)

    def compute_covariance(length):
        return np.exp(-(np.subtract.outer(TIMES, TIMES) ** 2) / (2 * (10 * length) ** 2)) + 1e-6 * np.eye(
            SIZE
        )

    def add_process(length):
        return pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, 10 * length)).prior("field", TIMES[:, None])

    case = build_gaussian_case(add_process, compute_covariance, y)
    assert 0.05 < np.mean(case.reference["scale"] < 0.5) < 0.95
    assert_latent_run_matches(case)


def test_bimodal_latent_is_left_to_another_family():
    """One step's replicates are symmetric about zero and far apart, as is the rest of the data."""
    y = np.tile([[0.1], [-0.1], [0.2], [-0.2]], SIZE)
    y[:, 30] = [2, -2, 2.1, -2.1]
    with pm.Model() as model:
        pm.StudentT("y", nu=2, mu=add_centred_walk(pm.LogNormal("scale", 1, 0.1)), sigma=0.1, observed=y)
    tree = vb.fit(model, random_seed=1, progressbar=False)
    assert tree["stages/fit"].attrs["family"] == "structured"
    draws = tree.posterior["field"][..., 30]
    assert min((draws > 1).mean(), (draws < -1).mean()) > 0.1


def test_fit_alone_is_saved_and_continued(tmp_path):
    case = build_walk_case()
    fit = vb.fit(case.model, random_seed=1, progressbar=False)
    assert fit["stages/fit"].attrs["pareto_k"] < 0.5
    assert case.log_evidence - 0.5 < fit["stages/fit"].attrs["elbo"] < case.log_evidence + 0.05
    vb.save(fit, tmp_path / "fit.nc")
    assert_latent_run_matches(case, start=tmp_path / "fit.nc", method="hmc")


def test_interrupted_chains_resume_with_same_draws(tmp_path, monkeypatch):
    model, run_transitions = build_count_case().model, BlockHMC.run_transitions
    expected = exact.refine_quietly(model, method="hmc", target_ess=200)

    def interrupt_sampling(self, run, state, *arguments):
        if state.iteration_count > 30:
            raise KeyboardInterrupt
        return run_transitions(self, run, state, *arguments)

    options = {"method": "hmc", "target_ess": 200, "store": tmp_path / "run.nc"}
    with monkeypatch.context() as patch:
        patch.setattr(BlockHMC, "run_transitions", interrupt_sampling)
        assert exact.refine_quietly(model, **options).attrs["reason_code"] == "interrupted"
    np.testing.assert_array_equal(
        exact.refine_quietly(model, **options).posterior["field"], expected.posterior["field"]
    )


@pytest.mark.parametrize("method", ["smc", "metropolis"])
def test_other_methods_accept_fit(method):
    tree = exact.refine_quietly(build_walk_case().model, method=method, target_ess=20, max_time=3)
    assert tree.posterior["field"].shape[-1] == SIZE
    assert np.isfinite(tree.posterior["field"]).all()


def test_deep_plateau_keeps_its_mass():
    """The plateau lies far below the mode, and is hundreds of times wider."""
    y, shape = np.random.default_rng(2).normal(np.linspace(-0.85, 0.85, SIZE)), 0.004
    with pm.Model() as model:
        pm.Normal("y", add_cumulative_sum(pm.Gamma("scale", shape, shape)), 1, observed=y)
    log_scales = 3 - np.geomspace(3000, 1, 400)
    likelihood = [
        stats.multivariate_normal.logpdf(y, cov=1 + np.eye(SIZE) + np.exp(2 * value) * WALK_COVARIANCE)
        for value in log_scales
    ]
    masses = special.softmax(
        likelihood + shape * (log_scales - np.exp(log_scales)) + np.log(np.gradient(log_scales))
    )
    expected, tree = masses[log_scales < -9].sum(), exact.refine_quietly(model, max_time=60)
    assert tree.attrs["verdict"] == "trusted", tree.attrs["reason"]
    standard_error = np.sqrt(expected * (1 - expected) / 1000)
    assert (
        abs((tree.posterior["scale"] < np.exp(-9)).mean() - expected)
        < exact.TOLERANCE * standard_error
        < expected
    )


@cache
def build_bounded_case():
    """A random walk with a uniform prior, whose lower bound excludes much of the unbounded posterior."""
    lower, upper = -1.25, 10.0
    with pm.Model() as model:
        scale, field = pm.HalfNormal("scale"), pm.Uniform("field", lower, upper, shape=SIZE)
        pm.Potential(
            "walk",
            pm.logp(pm.Normal.dist(), field[0]) + pm.logp(pm.Normal.dist(0, scale), pt.diff(field)).sum(),
        )
        pm.Deterministic("probes", field[np.array(BOUNDED_PROBES)])
        pm.Normal("y", field, 0.4, observed=SIGNAL)
    rng, log_scales = np.random.default_rng(0), np.linspace(-3, 0, 150)
    covariances = 1 + np.exp(2 * log_scales)[:, None, None] * WALK_COVARIANCE
    totals = covariances + 0.16 * np.eye(SIZE)
    log_masses = compute_half_normal_log_density(log_scales)
    log_masses += [stats.multivariate_normal.logpdf(SIGNAL, cov=total) for total in totals]
    cells, gains = (
        np.sort(exact.sample_grid_indices(log_masses, rng, DRAW_COUNT)),
        covariances @ np.linalg.inv(totals),
    )
    fields = np.concatenate(
        [
            rng.multivariate_normal(gains[cell] @ SIGNAL, 0.16 * gains[cell], count, check_valid="ignore")
            for cell, count in zip(*np.unique(cells, return_counts=True), strict=True)
        ]
    )
    step, is_inside = log_scales[1] - log_scales[0], fields.min(axis=1) > lower
    assert 0.1 < is_inside.mean() < 0.7
    draws = {
        "scale": np.exp(log_scales[cells] + step * rng.uniform(-0.5, 0.5, DRAW_COUNT)),
        "probes": fields[:, BOUNDED_PROBES],
    }
    log_evidence = (
        special.logsumexp(log_masses) + np.log(step * is_inside.mean()) - SIZE * np.log(upper - lower)
    )
    return exact.Case(model, {name: values[is_inside] for name, values in draws.items()}, log_evidence), draws


@pytest.mark.parametrize("method", ["auto", "hmc"])
def test_field_pressed_against_bound_matches_rejection_sampling(method, tmp_path):
    case, unbounded_draws = build_bounded_case()
    tree = assert_latent_run_matches(case, method=method, store=tmp_path / "run.nc")
    assert method == "auto" or tree["stages/hmc"].attrs["sampler"] == "block"
    assert exact.compute_max_z_score(tree.posterior, unbounded_draws) > exact.TOLERANCE


def test_field_for_noise_matches_general_sampler():
    """The two fields have no closed form, so the reference is HMC in the coordinates of another family."""
    rng, basis = np.random.default_rng(0), np.cos(np.pi * np.outer(np.linspace(0, 1, 150), np.arange(20)))
    y = rng.normal(basis[:, 2], np.exp(0.5 * basis[:, 1] - 1))
    with pm.Model() as model:
        mean, log_noise = (
            basis @ (pm.LogNormal(f"{name}_scale", -1.5, 0.3) * pm.Normal(name, shape=20))
            for name in ("mean", "noise")
        )
        pm.Normal("y", mean, pt.exp(log_noise - 1), observed=y)
    general = exact.refine_quietly(model, family="fullrank", method="hmc", target_ess=4000).posterior
    reference = {name: np.concatenate(general[name].values) for name in ("mean_scale", "noise_scale")}
    tree = assert_latent_run_matches(exact.Case(model, reference, np.nan), family="latentgaussian")
    assert (
        exact.compute_max_z_score(tree.posterior, {"noise_scale": 1.15 * reference["noise_scale"]})
        > exact.TOLERANCE
    )
