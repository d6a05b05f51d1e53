"""Simulated models, written the way PyMC users write them. `scale` multiplies the number of rows."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt


def build_regression(scale=1):
    rng = np.random.default_rng(1)
    x = rng.normal(2, 1, size=(200 * scale, 5))
    with pm.Model() as model:
        mu = pm.Normal("alpha", 0, 10) + pm.Data("x", x) @ pm.Normal("beta", 0, 5, shape=5)
        y = pm.Data("y_data", rng.normal(1 + x @ rng.normal(size=5), 1.5))
        pm.Normal("y", mu, pm.HalfNormal("sigma", 5), observed=y)
    return model


def build_logistic(scale=1):
    """10,000 rows by 50 columns at scale 1."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=(10_000 * scale, 50))
    x += 0.5 * rng.normal(size=(len(x), 1))
    y = rng.logistic(size=len(x)) < x @ rng.normal(0, 0.2, 50) - 0.5
    with pm.Model() as model:
        logit = pm.Normal("alpha", 0, 5) + pm.Data("x", x) @ pm.Normal("beta", shape=50)
        pm.Bernoulli("y", logit_p=logit, observed=y.astype(int))
    return model


def build_groups(scale=1):
    """Centred varying intercepts: 200 groups on 2,000 rows at scale 1."""
    rng = np.random.default_rng(3)
    group_count = 200 * scale
    group, x = (
        rng.integers(group_count, size=10 * group_count),
        rng.normal(size=10 * group_count),
    )
    y = rng.normal(rng.normal(1, 0.5, group_count)[group] + 0.7 * x)
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 2), shape=group_count)
        pm.Normal("y", effect[group] + pm.Normal("beta") * x, pm.HalfNormal("sigma", 2), observed=y)
    return model


def build_varying_slopes(scale=1):
    rng = np.random.default_rng(4)
    group_count = 60 * scale
    group, x = (
        rng.integers(group_count, size=20 * group_count),
        rng.normal(size=20 * group_count),
    )
    truth = rng.multivariate_normal([1, -0.5], [[1, 0.25], [0.25, 0.25]], group_count)
    y = rng.normal(truth[group, 0] + truth[group, 1] * x)
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        effects = pm.Normal("mean", 0, 5, shape=2) + pt.dot(chol, pm.Normal("z", shape=(2, group_count))).T
        pm.Normal("y", effects[group, 0] + effects[group, 1] * x, pm.HalfNormal("sigma", 2), observed=y)
    return model


def build_crossed_logistic(scale=1):
    rng = np.random.default_rng(5)
    person_count, item_count, row_count = 120 * scale, 40, 4000 * scale
    person, item, x = (
        rng.integers(person_count, size=row_count),
        rng.integers(item_count, size=row_count),
        rng.normal(size=(row_count, 2)),
    )
    logit = (
        0.3 + x @ [0.5, -1] + rng.normal(0, 0.8, person_count)[person] + rng.normal(0, 1.2, item_count)[item]
    )
    with pm.Model() as model:
        ability = pm.HalfNormal("sd_person") * pm.Normal("z_person", shape=person_count)
        easiness = pm.HalfNormal("sd_item") * pm.Normal("z_item", shape=item_count)
        fixed = pm.Normal("alpha", 0, 2) + x @ pm.Normal("beta", shape=2)
        pm.Bernoulli(
            "y",
            logit_p=fixed + ability[person] + easiness[item],
            observed=rng.logistic(size=row_count) < logit,
        )
    return model


def build_stochastic_volatility(scale=1):
    rng = np.random.default_rng(6)
    step_count = 1000 * scale
    returns = np.exp(-4 + np.cumsum(rng.normal(0, 0.07, step_count))) * rng.standard_t(8, step_count)
    with pm.Model() as model:
        volatility = pm.GaussianRandomWalk(
            "volatility", sigma=pm.Exponential("step", 10), init_dist=pm.Normal.dist(0, 10), shape=step_count
        )
        pm.StudentT("returns", nu=pm.Exponential("nu", 0.1), sigma=pt.exp(volatility), observed=returns)
    return model


def build_horseshoe(scale=1):
    """The regularised horseshoe of Piironen and Vehtari, with 5 of 50 coefficients away from zero."""
    rng = np.random.default_rng(7)
    row_count, column_count = 200 * scale, 50
    x = rng.normal(size=(row_count, column_count))
    y = rng.normal(x[:, :5] @ [2, -1.5, 1, 0.5, -0.3])
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", 2)
        tau = pm.HalfStudentT("tau", 2, 5 / (column_count - 5) * sigma / np.sqrt(row_count))
        local, slab = pm.HalfStudentT("local", 5, shape=column_count), pm.InverseGamma("slab", 1, 1)
        shrunk = local * pt.sqrt(slab / (slab + tau**2 * local**2))
        beta = pm.Deterministic("beta", pm.Normal("z", shape=column_count) * tau * shrunk)
        pm.Normal("y", pm.Normal("alpha", 0, 5) + x @ beta, sigma, observed=y)
    return model


def build_hsgp(scale=1):
    rng = np.random.default_rng(8)
    x = np.sort(rng.uniform(0, 10, 300 * scale))
    y = rng.normal(np.sin(1.3 * x) + 0.5 * np.cos(2.9 * x), 0.4)
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(1, ls=pm.InverseGamma("length", 4, 5))
        process = pm.gp.HSGP(m=[50], c=1.5, cov_func=pm.Exponential("amplitude", 1) ** 2 * kernel)
        pm.Normal("y", process.prior("f", X=x[:, None]), pm.HalfNormal("sigma"), observed=y)
    return model


def build_marketing_mix(scale=1):
    """Three years of weeks and four channels, with geometric adstock and logistic saturation."""
    rng = np.random.default_rng(9)
    week_count, lags = 156 * scale, np.arange(8)
    spend = rng.gamma(1.5, 0.25, (week_count + 7, 4)) * (rng.random((week_count + 7, 4)) < 0.7)
    lagged = np.stack([spend[7 - lag : len(spend) - lag] for lag in lags])
    angle = 2 * np.pi * np.arange(week_count) / 52
    controls = np.column_stack([np.sin(angle), np.cos(angle), np.linspace(0, 1, week_count)])

    def compute_response(decay, speed, effect_size, exp):
        weights = decay ** lags[:, None]
        adstock = (lagged * (weights / weights.sum(axis=0))[:, None]).sum(axis=0)
        return (effect_size * (1 - exp(-speed * adstock)) / (1 + exp(-speed * adstock))).sum(axis=1)

    truth = np.array([[0.2, 0.4, 0.6, 0.3], [4, 3, 2, 5], [0.4, 0.3, 0.5, 0.15]])
    sales = rng.normal(0.5 + compute_response(*truth, np.exp) + controls @ [0.1, -0.05, 0.2], 0.05)
    with pm.Model() as model:
        media = compute_response(
            pm.Beta("decay", 1, 3, shape=4),
            pm.Gamma("speed", 3, 1, shape=4),
            pm.HalfNormal("size", 2, shape=4),
            pt.exp,
        )
        mu = pm.Normal("base", 0, 2) + media + controls @ pm.Normal("control", 0, 2, shape=3)
        pm.Normal("sales", mu, pm.HalfNormal("sigma", 2), observed=sales)
    return model


def build_wide_regression(scale=1):
    """100,000 rows by 20 columns at scale 1."""
    rng = np.random.default_rng(10)
    x = rng.normal(2, 1, size=(100_000 * scale, 20))
    y = rng.normal(1 + x @ rng.normal(size=20), 1.5)
    with pm.Model() as model:
        mu = pm.Normal("alpha", 0, 10) + pm.Data("x", x) @ pm.Normal("beta", 0, 5, shape=20)
        pm.Normal("y", mu, pm.HalfNormal("sigma", 5), observed=y)
    return model


def build_negative_binomial(scale=1):
    """Counts with three predictors and 50 group effects, on 2,000 rows at scale 1."""
    rng, row_count = np.random.default_rng(11), 2000 * scale
    group, x = rng.integers(50, size=row_count), rng.normal(size=(row_count, 3))
    mean = np.exp(rng.normal(1, 0.5, 50)[group] + x @ [0.3, -0.2, 0.1])
    counts = rng.negative_binomial(3, 3 / (3 + mean))
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu", 0, 5), pm.HalfNormal("tau"), shape=50)
        mu = pt.exp(effect[group] + x @ pm.Normal("beta", shape=3))
        pm.NegativeBinomial("y", mu=mu, alpha=pm.Exponential("alpha", 0.2), observed=counts)
    return model


def build_survey_logit(scale=1):
    """A binary answer by state, age, education and sex, on 2,000 rows at scale 1."""
    rng, row_count = np.random.default_rng(12), 2000 * scale
    level_counts = {"state": 50, "age": 6, "education": 5}
    levels = {name: rng.integers(count, size=row_count) for name, count in level_counts.items()}
    is_female = rng.integers(2, size=row_count)
    true_effects = (rng.normal(0, 0.4, count)[levels[name]] for name, count in level_counts.items())
    y = rng.logistic(size=row_count) < sum(true_effects) + 0.3 * is_female
    with pm.Model() as model:
        logit = pm.Normal("intercept", 0, 2) + pm.Normal("female") * is_female
        for name, count in level_counts.items():
            logit += pm.Normal(name, 0, pm.HalfNormal(f"{name}_scale"), shape=count)[levels[name]]
        pm.Bernoulli("y", logit_p=logit, observed=y)
    return model


MODELS = {
    build.__name__.removeprefix("build_"): build
    for build in (
        build_regression,
        build_logistic,
        build_groups,
        build_varying_slopes,
        build_crossed_logistic,
        build_stochastic_volatility,
        build_horseshoe,
        build_hsgp,
        build_marketing_mix,
        build_wide_regression,
        build_negative_binomial,
        build_survey_logit,
    )
}
