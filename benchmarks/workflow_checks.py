"""CPU seconds of `cross_validate` and `run_calibration`, and of nutpie loops that compile once.

Run `python benchmarks/workflow_checks.py {regression,hierarchy,calibration,refit} [--count 500]
[--nutpie-count 10]`. Everything runs on one core. nutpie samples only `--nutpie-count` of the refits or data
sets, and its time is extrapolated to all of them. Its compilation is reported separately.
`refit` instead counts the fit stage's evaluations after 5% more rows, with and without `start=`.
"""

import argparse
import time
import warnings

import numpy as np
import nutpie
import pymc as pm

import vbrefine as vb
from vbrefine import cross_validate, run_calibration  # so that their imports are not timed

GROUP_COUNT, ROWS_PER_GROUP, REGRESSION_ROW_COUNT, OUTLIER_COUNT = 20, 5, 100, 3
LOGISTIC_ROW_COUNT, ROW_GROWTH_FACTOR = 400, 1.05


def build_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(REGRESSION_ROW_COUNT, 3))
    y = x @ [1, -1, 0.5] + rng.normal(size=len(x))
    x[:OUTLIER_COUNT] += 8 * np.eye(OUTLIER_COUNT)
    data = {"x": x, "y": y}
    with pm.Model() as model:
        mean = pm.Normal("intercept", 0, 3) + pm.Data("x", x) @ pm.Normal("slopes", 0, 3, shape=3)
        pm.Normal("response", mean, pm.HalfNormal("sigma", 2), observed=pm.Data("y", y))
    return model, data


def build_logistic():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(LOGISTIC_ROW_COUNT, 3))
    data = {"x": x, "y": (rng.logistic(size=len(x)) < x @ [1, -1, 0.5]).astype("int32")}
    with pm.Model() as model:
        logit = pm.Normal("intercept", 0, 3) + pm.Data("x", x) @ pm.Normal("slopes", 0, 3, shape=3)
        pm.Bernoulli("response", logit_p=logit, observed=pm.Data("y", data["y"]))
    return model, data


def build_hierarchy():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(GROUP_COUNT), ROWS_PER_GROUP)
    y = rng.normal(size=GROUP_COUNT)[groups] + rng.normal(size=len(groups))
    y[:: len(y) // OUTLIER_COUNT + 1] += 7
    data = {"groups": groups.astype("int32"), "y": y}
    with pm.Model() as model:
        offsets = pm.Normal("offsets", shape=GROUP_COUNT)
        effects = pm.Normal("mu") + pm.HalfNormal("tau") * offsets
        mean = effects[pm.Data("groups", data["groups"])]
        pm.Normal("response", mean, pm.LogNormal("sigma", 0, 0.3), observed=pm.Data("y", y))
    return model, data


def measure_cpu_seconds(function):
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def measure_nutpie(model, datasets):
    """Return the seconds of the compilation, and the mean seconds of a run at `pm.sample`'s defaults."""
    compile_seconds, compiled = measure_cpu_seconds(
        lambda: nutpie.compile_pymc_model(model, freeze_model=False)
    )

    def sample_datasets():
        for seed, data in enumerate(datasets):
            nutpie.sample(compiled.with_data(**data), chains=4, cores=1, seed=seed, progress_bar=False)

    return compile_seconds, measure_cpu_seconds(sample_datasets)[0] / len(datasets)


def compare_cross_validation(model, data, nutpie_count):
    tree, row_count = vb.refine(model, cores=1, random_seed=1), len(data["y"])
    seconds, result = measure_cpu_seconds(lambda: cross_validate(model, tree, cores=1, random_seed=1))
    # The first call also pays for imports that ArviZ and SciPy defer.
    repeat_seconds, _ = measure_cpu_seconds(lambda: cross_validate(model, tree, cores=1, random_seed=1))
    print(f"vbrefine, second call: {repeat_seconds:.2f} s")
    repaired_count = int((result.influence_pareto_k > result.good_k).sum())
    print(f"{repaired_count} rows repaired, {int((result.pareto_k == 0).sum())} by refits; {result.warning=}")
    datasets = [{name: np.delete(x, row, axis=0) for name, x in data.items()} for row in range(nutpie_count)]
    return seconds, *measure_nutpie(model, datasets), row_count


def compare_calibration(count, nutpie_count):
    model, _ = build_hierarchy()
    seconds, result = measure_cpu_seconds(lambda: run_calibration(model, count, cores=1, random_seed=1))
    print(f"{result.attrs['verdict']}: {result.attrs['reason']}")
    datasets = [{"y": y} for y in pm.draw(model["response"], nutpie_count, random_seed=1)]
    return seconds, *measure_nutpie(model, datasets), count


def compare_refit(label, model, data):
    row_count = len(data["y"])
    rows = np.random.default_rng(0).permutation(row_count)[: round(row_count / ROW_GROWTH_FACTOR)]
    pm.set_data({name: values[rows] for name, values in data.items()}, model=model)
    earlier = vb.refine(model, cores=1, random_seed=1)
    pm.set_data(data, model=model)
    stages = [
        vb.refine(model, start=start, cores=1, random_seed=2)["stages/fit"] for start in (earlier, None)
    ]
    warm, cold = (
        stage.attrs["gradient_evaluations"] + stage.attrs["density_evaluations"] for stage in stages
    )
    print(f"{label}: {warm} evaluations with start=, and {cold} without: {warm / cold:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["regression", "hierarchy", "calibration", "refit"])
    parser.add_argument("--count", type=int, default=500, help="data sets for calibration")
    parser.add_argument("--nutpie-count", type=int, default=10, help="runs of nutpie, at least 2")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", vb.UntrustedPosteriorWarning)
    if arguments.case == "refit":
        for build in (build_logistic, build_regression, build_hierarchy):
            compare_refit(build.__name__.removeprefix("build_"), *build())
        return
    if arguments.case == "calibration":
        measurements = compare_calibration(arguments.count, arguments.nutpie_count)
    else:
        build = build_regression if arguments.case == "regression" else build_hierarchy
        measurements = compare_cross_validation(*build(), arguments.nutpie_count)
    seconds, compile_seconds, run_seconds, run_count = measurements
    print(f"vbrefine: {seconds:.2f} s")
    print(f"nutpie: {run_seconds:.3f} s a run, so {run_seconds * run_count:.1f} s for {run_count}")
    print(f"nutpie's compilation: {compile_seconds:.1f} s")
    print(f"ratio without that compilation: {run_seconds * run_count / seconds:.1f}")


if __name__ == "__main__":
    main()
