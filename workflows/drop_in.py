"""Run code that was written for `pm.sample`: your own call, and one inside another library."""

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm

import vbrefine as vb

with pm.Model():
    pm.Poisson("counts", pm.Gamma("rate", 2, 1), observed=[3, 5, 4])
    idata = vb.sample(2000, tune=1000, chains=2, target_accept=0.9, random_seed=0)

rate = idata["posterior"]["rate"]
print(f"{rate.sizes['chain']} chains of {rate.sizes['draw']} draws: rate {rate.mean():.2f}")
az.diagnose(idata)

rng = np.random.default_rng(0)
data = pd.DataFrame({"x": rng.normal(size=200)})
data["y"] = rng.normal(1 + 2 * data["x"], 0.5)

with vb.patch_pymc():
    idata = bmb.Model("y ~ x", data).fit(random_seed=0)

print(f"Bambi: slope {idata['posterior']['x'].mean():.2f}, {idata['posterior'].attrs['verdict']}")
