"""Compare two priors by their evidence, which bridge sampling gives even for a result from HMC."""

import numpy as np
import pymc as pm

import vbrefine as vb

counts = np.array([2, 9, 4, 0, 14, 6, 1, 11, 3, 7])
log_evidences = {}
for name, shape in {"dispersed": 2, "concentrated": 50}.items():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", shape, shape / 6, shape=len(counts)), observed=counts)
    tree = vb.refine(model, method="hmc", random_seed=1)
    result = vb.estimate_evidence(model, tree, random_seed=1)
    log_evidences[name] = result["log_evidence"].item()
    print(f"{name}: {log_evidences[name]:.3f} +- {result['log_evidence_se']:.3f}, {result.attrs['verdict']}")

print(f"Bayes factor: {np.exp(log_evidences['dispersed'] - log_evidences['concentrated']):.0f}")
