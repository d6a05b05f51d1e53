"""Minibatch fits, against closed forms and the exact density."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import exact
import vbrefine as vb
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.fitting.dispatch import fit_component
from vbrefine.fitting.minibatch import ControlVariateDensity, SVRGSnapshot, draw_matching_minibatch
from vbrefine.modes.omitted_mass import Extension
from vbrefine.optimize.trace import OptimizationTrace
from vbrefine.target.adapters import create_target
from vbrefine.vi.base_draws import sample_orthogonal_normal
from vbrefine_pymc.capabilities.minibatches import ModelBatches

QUIET = {"random_seed": 1, "progressbar": False}


def simulate_regression_data(rows):
    rng = np.random.default_rng(rows)
    x = rng.standard_normal((rows, 4)) + rng.standard_normal((rows, 1))
    return x, x @ [1.0, -2.0, 0.5, 3.0] + rng.standard_normal(rows)


def build_regression_model(x, y, batch_size=None):
    with pm.Model() as model:
        total_size = batch_size and len(y)
        if batch_size:
            x, y = pm.Minibatch(x, y, batch_size=batch_size)
        pm.Normal("y", x @ pm.Normal("beta", 0, 10, shape=4), 1, observed=y, total_size=total_size)
    return model


def compute_exact_posterior(x, y):
    covariance = np.linalg.inv(x.T @ x + np.eye(4) / 100)
    return stats.multivariate_normal(covariance @ x.T @ y, covariance)


def fit_single_component(model, family):
    evaluator = DensityEvaluator(create_target(model, "numpy"))
    with np.errstate(all="ignore"):
        start, rng = evaluator.target.initial_point({}), np.random.default_rng(0)
        return fit_component(family, evaluator, start, rng, OptimizationTrace()).value, evaluator


def compute_expected_log_ratio(component, log_density):
    """Exact where the log density is quadratic, as the draws have the exact first and second moments."""
    points = component.transport.forward(
        sample_orthogonal_normal(200, component.size, np.random.default_rng(1))
    )[0]
    with np.errstate(divide="ignore"):
        return np.mean(log_density(points) - component.log_density(points))


def build_grouped_model(rows=600):
    """An index, a centred predictor, a scale for each row, dims, a categorical, and a short data set."""
    rng = np.random.default_rng(0)
    group, x = rng.integers(5, size=rows), rng.normal(3, 1, rows)
    with pm.Model(coords={"row": range(rows)}) as model:
        x_data = pm.Data("x", x, dims="row")
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=5)
        slope = pm.Normal("slope")
        mean = effect[pm.Data("group", group, dims="row")] + slope * (x_data - x_data.mean())
        sd = pt.exp(0.1 * pm.Normal("log_sd_slope") * x_data)
        pm.Normal("y", mean, sd, observed=rng.normal(group - 2 + x - 3), dims="row")
        logits = pm.Normal("odds", shape=3) * (x[:, None] - 3)
        pm.Categorical("label", logit_p=logits, observed=rng.integers(3, size=rows))
        pm.Normal("pilot", slope, 1, observed=[0.5, 1.5, 1.0])
    return model


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_partition_of_rows_averages_to_exact_density(backend):
    target = create_target(build_grouped_model(), backend)
    points, rows = np.random.default_rng(1).standard_normal((3, target.layout.size)), target.rows()
    subsets = [rows.subset(indices) for indices in np.random.default_rng(2).permutation(600).reshape(6, 100)]
    outputs = zip(*(subset.evaluate(points) for subset in subsets), strict=True)
    for estimates, expected in zip(outputs, target.evaluate(points), strict=True):
        np.testing.assert_allclose(np.mean(estimates, axis=0), expected, rtol=1e-9)
        assert not np.allclose(estimates[0], expected, rtol=1e-3)


def test_control_variate_gradient_is_unbiased_with_lower_variance():
    x, y = simulate_regression_data(20_000)
    posterior, rng = compute_exact_posterior(x, y), np.random.default_rng(0)
    target = create_target(build_regression_model(x, y), "numpy")
    snapshot_points, point = posterior.rvs(4, rng), posterior.rvs(2, rng)[:1] + 0.02
    snapshot, batches = (
        SVRGSnapshot(snapshot_points, *target.evaluate(snapshot_points)),
        target.minibatches(50),
    )
    estimates = [batches.draw(50, rng) for _ in range(300)]
    uncorrected = np.vstack([estimate.evaluate(point)[1] for estimate in estimates])
    corrected = np.vstack(
        [ControlVariateDensity.from_snapshot(estimate, snapshot).evaluate(point)[1] for estimate in estimates]
    )
    exact = np.linalg.solve(posterior.cov, posterior.mean - point[0])
    for gradients in (uncorrected, corrected):
        assert np.all(np.abs(gradients.mean(axis=0) - exact) < 4 * stats.sem(gradients))
    assert np.all(
        np.abs(corrected.mean(axis=0) - snapshot.gradients.mean(axis=0)) > 20 * stats.sem(corrected)
    )
    assert np.all(corrected.std(axis=0) < uncorrected.std(axis=0) / 4)


@pytest.mark.parametrize("rows", [20_000, 2_000_000])
def test_fit_is_accurate_and_batch_size_is_independent_of_row_count(rows, monkeypatch):
    batch_sizes, draw = [], ModelBatches.draw
    monkeypatch.setattr(
        ModelBatches, "draw", lambda self, n, rng: batch_sizes.append(n) or draw(self, n, rng)
    )
    x, y = simulate_regression_data(rows)
    component, evaluator = fit_single_component(build_regression_model(x, y), vb.FullRank(batch_size=500))
    assert -compute_expected_log_ratio(component, compute_exact_posterior(x, y).logpdf) < 0.2
    assert set(batch_sizes) == {500}
    assert evaluator.counts.gradients <= 24

    one_batch, _ = fit_single_component(build_regression_model(x[:500], y[:500]), vb.FullRank())
    assert -compute_expected_log_ratio(one_batch, compute_exact_posterior(x, y).logpdf) > 10


@pytest.mark.parametrize("family", [vb.MeanField, vb.LowRank, vb.Structured])
def test_small_initial_batch_reaches_elbo_of_full_data_fit(family):
    model = build_grouped_model(20_000)
    (component, evaluator), (full, full_evaluator) = (
        fit_single_component(model, family(batch_size=8)),
        fit_single_component(model, family()),
    )
    assert evaluator.counts.gradients < full_evaluator.counts.gradients / 3
    assert (
        compute_expected_log_ratio(component, evaluator.density)
        > compute_expected_log_ratio(full, evaluator.density) - 1
    )


def test_fit_is_accurate_for_predictor_that_is_nonzero_in_few_rows():
    x, y = simulate_regression_data(20_000)
    x[3:, 0] = 0
    component, _ = fit_single_component(build_regression_model(x, y), vb.FullRank(batch_size=100))
    assert -compute_expected_log_ratio(component, compute_exact_posterior(x, y).logpdf) < 1


def test_pm_minibatch_model_is_weighted_by_exact_density():
    x, y = simulate_regression_data(5000)
    model, posterior = build_regression_model(x, y, batch_size=128), compute_exact_posterior(x, y)
    assert create_target(model, "auto").minibatches(None).batch_size == 128
    tree = vb.refine(model, **QUIET)
    beta = tree["posterior"]["beta"].values.reshape(-1, 4)
    assert np.all(np.abs(beta.mean(axis=0) - posterior.mean) < 4 * np.sqrt(np.diag(posterior.cov) / 1000))
    mean = posterior.mean
    joint = stats.norm.logpdf(y, x @ mean).sum() + stats.norm.logpdf(mean, 0, 10).sum()
    assert (
        abs(tree.attrs["log_evidence"] - joint + posterior.logpdf(mean)) < 4 * tree.attrs["log_evidence_se"]
    )


def test_pm_minibatch_model_with_discrete_latent_has_no_minibatches():
    y = np.random.default_rng(0).normal(3, 1, 400)
    with pm.Model() as model:
        mean = pm.Normal("mean") + pm.Bernoulli("extra", 0.5)
        pm.Normal("y", mean, observed=pm.Minibatch(y, batch_size=20), total_size=400)
    assert create_target(model, "auto").minibatches(None) is None


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda x: pm.Normal("z", shape=50), "z has a value for every row"),
        (lambda x: pt.cumsum(pm.Normal("b") * x), "y couples the 50 rows"),
        (lambda x: pt.special.softmax(pm.Normal("b") * x, axis=0), "y couples the 50 rows"),
        (lambda x: pm.Poisson("n", 3) * x, "n is discrete"),
    ],
)
def test_models_that_are_not_sums_over_rows_are_rejected(mean, message):
    x = np.linspace(0, 1, 50)
    with pm.Model(), pytest.raises(vb.ModelError, match=message):
        pm.Normal("y", mean(x), observed=x)
        vb.fit(family=vb.MeanField(batch_size=10), **QUIET)


def test_model_without_data_is_rejected():
    with pm.Model(), pytest.raises(vb.ModelError, match="no rows"):
        pm.Normal("x", shape=20)
        vb.fit(family=vb.MeanField(batch_size=10), **QUIET)


def build_two_mode_regression():
    """The likelihood reads only the square of `root`, so the prior decides the masses of its two signs."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("root", 0.3, 1) ** 2 * x, 1, observed=rng.normal(x))
    return model


def test_search_on_minibatch_gives_each_mode_its_exact_mass(monkeypatch):
    monkeypatch.setattr("vbrefine.modes.known_modes.KnownModes.extend", skip_scan)
    tree = exact.refine_quietly(build_two_mode_regression(), family=vb.FullRank(batch_size=200))
    roots = tree["posterior"]["root"].values
    expected = 1 / (1 + np.exp(-0.6 * np.abs(roots).mean()))
    assert (tree.attrs["verdict"], tree["stages/fit"].attrs["modes"]) == ("trusted", 2)
    assert abs(np.mean(roots > 0) - expected) < 4 * np.sqrt(expected * (1 - expected) / 1000)


def skip_scan(known_modes, fit):
    """The scan for omitted mass would find the second mode too."""
    known_modes.extensions[fit] = Extension(None, 0.0, [])
    return []


@pytest.mark.parametrize(("rare_row_count", "is_matched"), [(2000, True), (1, False)])
def test_search_uses_minibatch_only_if_it_represents_every_predictor(rare_row_count, is_matched, monkeypatch):
    minibatches = []

    def record_minibatch(*arguments):
        minibatches.append(draw_matching_minibatch(*arguments))
        return minibatches[-1]

    monkeypatch.setattr("vbrefine.fitting.stage.draw_matching_minibatch", record_minibatch)
    x = np.arange(4000) < rare_row_count
    with pm.Model() as model:
        mean = pm.Normal("intercept") + pm.Normal("slope", 0, 10) * x
        pm.Normal("y", mean, 1, observed=np.random.default_rng(0).normal(size=4000))
    vb.fit(model, family=vb.FullRank(batch_size=200), draws=20, random_seed=1, progressbar=False)
    assert (minibatches[0] is not None) == is_matched
