"""Time and memory of latent Gaussian models as they grow. Each run is a new process."""

import argparse
import json
import resource
import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from isolation import run_in_subprocess

import vbrefine as vb


def build_trend(step_count):
    """A local linear trend, written with two cumulative sums."""
    rng = np.random.default_rng(0)
    y = rng.normal(
        np.cumsum(np.cumsum(rng.normal(0, 0.01, step_count)) + rng.normal(0, 0.2, step_count)), 0.5
    )
    with pm.Model() as model:
        slope = pt.cumsum(pm.HalfNormal("slope_scale", 0.1) * pm.Normal("slope_steps", shape=step_count))
        level = pt.cumsum(slope + pm.HalfNormal("level_scale") * pm.Normal("level_steps", shape=step_count))
        pm.Normal("y", pm.Normal("start", 0, 5) + level, pm.HalfNormal("noise"), observed=y)
    return model


def build_field(area_count):
    """An intrinsic CAR field on a square lattice, with Poisson counts."""
    rng, side = np.random.default_rng(0), round(area_count**0.5)
    areas = np.arange(side**2).reshape(side, side)
    adjacency = np.zeros((side**2, side**2), np.int8)
    adjacency[areas[1:], areas[:-1]] = adjacency[areas[:, 1:], areas[:, :-1]] = 1
    rows, columns = np.divmod(areas.ravel(), side)
    exposure = rng.gamma(3, 5, side**2)
    counts = rng.poisson(exposure * np.exp(0.4 * np.sin(rows / 4) * np.cos(columns / 5)))
    with pm.Model() as model:
        field = pm.HalfNormal("scale") * pm.ICAR("field", W=adjacency | adjacency.T)
        pm.Poisson("y", exposure * pt.exp(pm.Normal("intercept") + field), observed=counts)
    return model


BUILDERS = {"trend": build_trend, "field": build_field}
SIZES = {"trend": (500, 5000), "field": (1024, 10_000)}


def measure_run(name, size):
    model, start_time = BUILDERS[name](size), time.perf_counter()
    tree = vb.refine(model, random_seed=1, progressbar=False)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (
        time.perf_counter() - start_time,
        gigabytes,
        tree["stages/fit"].attrs["family"],
        tree.attrs["reason"],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=BUILDERS)
    parser.add_argument("--size", type=int, help="run the first model at this size, in this process")
    options = parser.parse_args()
    if options.size:
        print(json.dumps(measure_run(options.models[0], options.size)))
        return
    for name in options.models or BUILDERS:
        for size in SIZES[name]:
            seconds, gigabytes, family, reason = run_in_subprocess([name, f"--size={size}"])
            print(f"{name} {size}: {seconds:.1f} s, {gigabytes:.2f} GB, {family}. {reason}", flush=True)


if __name__ == "__main__":
    main()
