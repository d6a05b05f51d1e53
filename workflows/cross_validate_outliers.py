"""Cross-validate a regression with an outlier, by leaving out each row and by leaving out each site."""

import numpy as np
import pymc as pm

import vbrefine as vb

rng = np.random.default_rng(0)
x, sites = rng.normal(size=30), np.repeat(["north", "east", "south"], 10)
y = 1 + x / 2 + rng.normal(size=30)
x[0], y[0] = 9, -3  # this row alone changes the slope, so importance sampling cannot remove it

with pm.Model() as model:
    pm.Normal("y", pm.Normal("intercept", 0, 3) + pm.Normal("slope", 0, 3) * x, 1, observed=y)

tree = vb.refine(model, random_seed=1)
loo = vb.cross_validate(model, tree, random_seed=1)
print(loo)
print(f"Outlier: ELPD {loo.elpd_i[0]:.2f}, with k {loo.influence_pareto_k[0]:.2f} before the repair")

by_site = vb.cross_validate(model, tree, groups=sites, random_seed=1)
print(f"ELPD of the last two sites, each predicted from the others: {by_site.elpd_i[10:].sum():.2f}")
