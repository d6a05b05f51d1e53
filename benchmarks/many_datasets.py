"""Many small regressions: `refine_many` and a nutpie loop that compiles once, against the exact posterior.

Run `python benchmarks/many_datasets.py [--count 200] [--prior scaled] [--ragged] [--workers 2]
[--cores 1]`.
Each is timed in a new process from when the model is built. nutpie runs twice: on a model that it has not
seen, and again from its compile cache. The script exits with 1 if a vbrefine result is untrusted or wrong.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack

import numpy as np
import pymc as pm
from isolation import REPEAT_COUNT, run_and_select_median

ROW_COUNT, COLUMN_COUNT = 40, 3
PRIOR_SD = 3.0  # of the noise and the coefficients. With --prior scaled, the latter is multiplied by sigma.
# At an ESS of 1,000, these are 4.7 and 6.7 Monte Carlo standard errors.
MEAN_TOLERANCE, SD_TOLERANCE = 0.15, 0.15


def simulate_datasets(dataset_count, ragged=False):
    rng, datasets = np.random.default_rng(0), {}
    for index in range(dataset_count):
        row_count = rng.integers(ROW_COUNT // 2, 2 * ROW_COUNT) if ragged else ROW_COUNT
        x = rng.normal(size=(row_count, COLUMN_COUNT))
        noise = rng.uniform(0.5, 2) * rng.normal(size=row_count)
        datasets[index] = {"x": x, "y": rng.normal() + x @ rng.normal(size=COLUMN_COUNT) + noise}
    return datasets


def build_model(data, prior):
    with pm.Model() as model:
        x, y = pm.Data("x", data["x"]), pm.Data("y", data["y"])
        sigma = pm.HalfNormal("sigma", PRIOR_SD)
        coefficient_sd = PRIOR_SD * sigma if prior == "scaled" else PRIOR_SD
        intercept, slopes = (
            pm.Normal("intercept", 0, coefficient_sd),
            pm.Normal("slopes", 0, coefficient_sd, shape=COLUMN_COUNT),
        )
        pm.Normal("response", intercept + x @ slopes, sigma, observed=y)
    return model


def compute_exact_moments(x, y, prior):
    """Return the posterior mean and sd of the coefficients and log sigma. Given sigma, the rest is normal."""
    design, log_sigma = np.column_stack([np.ones(len(y)), x]), np.linspace(-3, 3, 1201)
    variance = np.exp(2 * log_sigma)
    prior_variance = PRIOR_SD**2 * (variance if prior == "scaled" else np.ones_like(variance))
    dimension = COLUMN_COUNT + 1
    precision = (
        design.T @ design / variance[:, None, None] + np.eye(dimension) / prior_variance[:, None, None]
    )
    covariance, precision_mean = np.linalg.inv(precision), design.T @ y / variance[:, None]
    means = np.matvec(covariance, precision_mean)
    log_p = np.vecdot(means, precision_mean) - y @ y / variance - np.linalg.slogdet(precision)[1]
    log_p = (log_p - dimension * np.log(prior_variance) - variance / PRIOR_SD**2) / 2 - (
        len(y) - 1
    ) * log_sigma
    weights = np.exp(log_p - log_p.max()) / np.exp(log_p - log_p.max()).sum()
    means = np.column_stack([means, log_sigma])
    conditional_variance = np.append(weights @ np.linalg.diagonal(covariance), 0)
    return weights @ means, np.sqrt(conditional_variance + weights @ (means - weights @ means) ** 2)


def matches_exact_posterior(tree, data, prior):
    if isinstance(tree, Exception) or tree.attrs.get("verdict") == "untrusted":
        return False
    intercept, slopes, sigma = (tree["posterior"][name].values for name in ("intercept", "slopes", "sigma"))
    draws = np.column_stack([intercept.ravel(), slopes.reshape(-1, COLUMN_COUNT), np.log(sigma).ravel()])
    mean, sd = compute_exact_moments(**data, prior=prior)
    return bool(
        (np.abs(draws.mean(axis=0) - mean) < MEAN_TOLERANCE * sd).all()
        and (np.abs(draws.std(axis=0) / sd - 1) < SD_TOLERANCE).all()
    )


def run_vbrefine(model, datasets, options):
    import vbrefine as vb

    with ExitStack() as stack:
        client = None
        if options.workers:
            from dask.distributed import Client

            cluster = {"n_workers": options.workers, "threads_per_worker": 1, "host": "127.0.0.1"}
            client = stack.enter_context(Client(**cluster, dashboard_address=None))
        return vb.refine_many(model, datasets, client, cores=options.cores, random_seed=0, progressbar=False)


def run_nutpie(model, datasets, options):
    import nutpie

    compiled = nutpie.compile_pymc_model(model, freeze_model=False)
    return {
        name: nutpie.sample(compiled.with_data(**data), chains=4, seed=name, progress_bar=False)
        for name, data in datasets.items()
    }


def measure(options):
    datasets = simulate_datasets(options.count, options.ragged)
    model, start_time = build_model(datasets[0], options.prior), time.perf_counter()
    results = (run_nutpie if options.only == "nutpie" else run_vbrefine)(model, datasets, options)
    seconds = time.perf_counter() - start_time
    return seconds, sum(
        matches_exact_posterior(results[name], data, options.prior) for name, data in datasets.items()
    )


def report_median_run(label, method, cache, dataset_count, run_count=1):
    seconds, correct_count = run_and_select_median(method, cache, run_count)
    print(f"{label}: {correct_count} of {dataset_count} correct in {seconds:.2f} s", flush=True)
    return seconds, correct_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="data sets")
    parser.add_argument("--prior", choices=["plain", "scaled"], default="plain", help="of the coefficients")
    parser.add_argument("--ragged", action="store_true", help="give the data sets 20 to 79 rows, not 40")
    parser.add_argument("--workers", type=int, default=0, help="Dask workers to start; 0 runs locally")
    parser.add_argument("--cores", type=int, help="for refine_many; by default all")
    parser.add_argument(
        "--only", choices=["vbrefine", "nutpie"], help="time only this method, in this process"
    )
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options)))
        return 0
    with tempfile.TemporaryDirectory() as vbrefine_cache, tempfile.TemporaryDirectory() as baseline_cache:
        vbrefine_seconds, correct_count = report_median_run(
            "refine_many", "vbrefine", vbrefine_cache, options.count, REPEAT_COUNT
        )
        cold_seconds, _ = report_median_run("nutpie loop, new model", "nutpie", baseline_cache, options.count)
        cached_seconds, _ = report_median_run(
            "nutpie loop, from its cache", "nutpie", baseline_cache, options.count
        )
    print(
        f"nutpie's time over vbrefine's: {cold_seconds / vbrefine_seconds:.1f} on a new model, "
        f"{cached_seconds / vbrefine_seconds:.1f} from its cache"
    )
    return int(correct_count < options.count)


if __name__ == "__main__":
    sys.exit(main())
