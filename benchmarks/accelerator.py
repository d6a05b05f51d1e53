"""Times a whole run on JAX's default device, by vbrefine or by NumPyro's vectorised NUTS.

    python benchmarks/accelerator.py logistic vbrefine
    python benchmarks/accelerator.py logistic numpyro

NumPyro runs 8 chains of 300 warm-up iterations and 250 draws. Both are reported with their lowest bulk or
tail ESS. Set JAX_PLATFORMS=cpu to compare with the CPU.
"""

import argparse
import time

import numpy as np
import pymc as pm

import vbrefine as vb
from vbrefine.diagnostics.mixing import summarize_mixing


def build_logistic(row_count=1_000_000, column_count=50):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(row_count, column_count))
    outcomes = rng.logistic(size=row_count) < design @ rng.normal(0, 0.3, column_count)
    with pm.Model() as model:
        predictor = pm.Normal("intercept") + design @ pm.Normal("slope", shape=column_count)
        pm.Bernoulli("y", logit_p=predictor, observed=outcomes)
    return model


def build_counts(row_count=200_000, group_count=200):
    rng = np.random.default_rng(0)
    design, groups = rng.normal(size=(row_count, 5)), rng.integers(group_count, size=row_count)
    means = np.exp(1 + design @ rng.normal(0, 0.2, 5) + rng.normal(0, 0.5, group_count)[groups])
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mean", 0, 2), pm.HalfNormal("scale"), shape=group_count)
        mean = pm.math.exp(effect[groups] + design @ pm.Normal("slope", shape=5))
        counts = rng.negative_binomial(3, 3 / (3 + means))
        pm.NegativeBinomial("y", mu=mean, alpha=pm.Exponential("shape", 0.2), observed=counts)
    return model


MODELS = {"logistic": build_logistic, "counts": build_counts, "small": lambda: build_logistic(500, 5)}


def sample_with_numpyro(model):
    from pymc.sampling.jax import sample_numpyro_nuts

    options = {"chain_method": "vectorized", "compute_convergence_checks": False, "progressbar": False}
    return sample_numpyro_nuts(250, tune=300, chains=8, model=model, random_seed=1, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("method", choices=["vbrefine", "numpyro"])
    arguments = parser.parse_args()
    model, start_time = MODELS[arguments.model](), time.perf_counter()
    is_peer = arguments.method == "numpyro"
    tree = sample_with_numpyro(model) if is_peer else vb.refine(model, random_seed=1, progressbar=False)
    seconds = time.perf_counter() - start_time
    ess = summarize_mixing({name: values.values for name, values in tree["posterior"].data_vars.items()}).ess
    slope, verdict = tree["posterior"]["slope"][..., 0], tree.attrs.get("verdict", "no verdict")
    print(
        f"{arguments.model}, {arguments.method}: {seconds:.1f} s, ESS {ess:.0f}, {verdict}, "
        f"first slope {float(slope.mean()):.5f} +- {float(slope.std()):.5f}"
    )


if __name__ == "__main__":
    main()
