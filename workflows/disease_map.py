"""Maps the relative risk of a disease over a grid of areas, with a BYM model. Saves the map as an image."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import vbrefine as vb

SIDE = 16
rng = np.random.default_rng(0)
rows, columns = np.divmod(np.arange(SIDE**2), SIDE)
adjacency = (np.abs(rows[:, None] - rows) + np.abs(columns[:, None] - columns) == 1).astype(int)
true_risk = np.exp(
    1.0 * np.exp(-((rows - 4) ** 2 + (columns - 11) ** 2) / 12) + rng.normal(-0.15, 0.1, SIDE**2)
)
expected_cases = rng.gamma(4, 3, SIDE**2)
cases = rng.poisson(expected_cases * true_risk)

with pm.Model(coords={"area": range(SIDE**2)}):
    spatial = pm.HalfNormal("spatial_scale") * pm.ICAR("spatial", W=adjacency, dims="area")
    local = pm.HalfNormal("local_scale") * pm.Normal("local", dims="area")
    risk = pm.Deterministic("risk", pm.math.exp(pm.Normal("intercept") + spatial + local), dims="area")
    pm.Poisson("cases", expected_cases * risk, observed=cases, dims="area")
    tree = vb.refine(random_seed=1)

draws = tree.posterior["risk"]
maps = {
    "Cases over expected cases": cases / expected_cases,
    "Posterior mean risk": draws.mean(("chain", "draw")).values,
    "P(risk > 1.5)": (draws > 1.5).mean(("chain", "draw")).values,
}
figure, axes = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
for axis, (title, values) in zip(axes, maps.items(), strict=True):
    figure.colorbar(axis.imshow(values.reshape(SIDE, SIDE)))
    axis.set_title(title)
figure.savefig("disease_map.png")

highest = maps["Posterior mean risk"].argmax()
raw_error, smoothed_error = (np.std(values - true_risk) for values in list(maps.values())[:2])
print(f"Family: {tree['stages/fit'].attrs['family']}. {tree.attrs['reason']}")
print(f"Highest risk: row {rows[highest]}, column {columns[highest]}")
print(f"Error of the smoothed map over that of the raw rates: {smoothed_error / raw_error:.2f}")
print("Saved disease_map.png")
