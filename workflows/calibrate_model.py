"""Check on data simulated from the prior that a model is fitted correctly, and plot the ranks."""

import arviz as az
import numpy as np
import pymc as pm

import vbrefine as vb

dose = np.linspace(-1, 1, 8)
with pm.Model() as model:
    log_odds = pm.Normal("intercept") + pm.Normal("slope") * dose
    pm.Binomial("deaths", 10, logit_p=log_odds, observed=np.zeros(8, int))  # only the shape is used

result = vb.run_calibration(model, 40, random_seed=1)  # a few hundred data sets detect smaller errors
print(f"{result.attrs['verdict']}: {result.attrs['reason']}")
az.plot_ecdf_pit(result).savefig("ranks.png")
