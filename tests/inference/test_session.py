"""A run keeps its work after SIGKILL, Ctrl-C, `max_time` and a full disk."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import exact
import vbrefine as vb
from vbrefine.inference import session
from vbrefine.storage.objects import read_object

# The process kills itself within an evaluation, once it has evaluated `limit` points.
# The session's clock counts evaluated points, so the checkpoints are few and do not depend on timing.
SCRIPT = """
import os, signal, sys, traceback, numpy as np, vbrefine as vb
from types import SimpleNamespace
from vbrefine.inference import session

def build_skewed_model(limit=np.inf, stop=lambda: os.kill(os.getpid(), signal.SIGKILL)):
    counter = SimpleNamespace(count=0)

    def compute_log_density(values):
        x = values["x"]
        # Evaluations for the model's fingerprint are not the run's.
        modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(sys._getframe()))
        is_counted = not any(module.startswith("vbrefine.results.") for module in modules)
        counter.count += len(x) * is_counted
        if counter.count > limit and is_counted and len(x) > 4:
            counter.count = -np.inf
            stop()
        return np.sum(2 * x - np.exp(x), axis=1)

    def compute_gradient(values):
        return {"x": 2 - np.exp(values["x"])}

    model = vb.LogDensity(compute_log_density, {"x": np.zeros(3)}, gradient=compute_gradient, vectorized=True)
    return model, counter

if __name__ == "__main__":
    _, method, limit, checkpoint_interval, store = sys.argv
    model, counter = build_skewed_model(int(limit))
    session.time = SimpleNamespace(monotonic=lambda: counter.count)
    session.CHECKPOINT_SECONDS = int(checkpoint_interval)
    vb.refine(model, method=method, target_ess=300, store=store, random_seed=1)
"""
_namespace = {"__name__": "script"}
exec(SCRIPT, _namespace)
build_skewed_model = _namespace["build_skewed_model"]


def run_until_killed(method, limit, checkpoint_interval, store):
    command = [sys.executable, "-c", SCRIPT, method, str(limit), str(checkpoint_interval), store]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == -signal.SIGKILL, process.stderr


def list_stage_costs(tree):
    table = vb.summary(tree)
    return (table["gradient_evaluations"] + table["density_evaluations"]).tolist()


def assert_same_run(tree, expected):
    assert tree.attrs == expected.attrs
    assert list_stage_costs(tree) == list_stage_costs(expected)
    for stage in expected["stages"].children:
        assert tree[f"stages/{stage}/posterior"].identical(expected[f"stages/{stage}/posterior"])
    assert tree["posterior"].equals(expected["posterior"])


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("method", "fraction"),
    [
        ("hmc", -0.1),
        ("auto", 0.6),
        ("hmc", 0.1),
        ("hmc", 0.8),
        ("smc", 0.7),
        ("emcee", 0.5),
        ("metropolis", 0.3),
    ],
)
def test_killed_run_resumes_to_identical_result(method, fraction, tmp_path):
    """The process is killed after `fraction` of the refiner or, if negative, that far from the fit's end."""
    options, store = {"method": method, "target_ess": 300}, tmp_path / "run.nc"
    expected = exact.refine_quietly(build_skewed_model()[0], **options)
    fit_cost, refiner_cost = list_stage_costs(expected)[:2]
    limit = int(fit_cost + fraction * (refiner_cost if fraction > 0 else fit_cost))
    stage_start = fit_cost if fraction > 0 else 0
    run_until_killed(method, limit, (limit - stage_start) // 4, store)
    stored = vb.load(store)
    assert stored.attrs["verdict"] == "untrusted"
    assert read_object(stored["checkpoint"], ()).state is not None  # written within the stage
    model, counter = build_skewed_model()
    assert_same_run(exact.refine_quietly(model, store=store, **options), expected)
    assert_same_run(vb.load(store), expected)
    assert counter.count < refiner_cost + (20 * (method == "auto") if fraction > 0 else 0.8 * fit_cost)


@pytest.mark.parametrize("fit_cost_fraction", [0.02, 0.3, 0.7, 2.4])
def test_interrupt_returns_partial_result_and_resumes(fit_cost_fraction, tmp_path):
    expected = exact.refine_quietly(build_skewed_model()[0], method="hmc")
    limit = fit_cost_fraction * list_stage_costs(expected)[0]
    options = {"method": "hmc", "store": tmp_path / "run.nc", "random_seed": 1}
    with pytest.warns(vb.UntrustedPosteriorWarning, match="interrupted"):
        tree = vb.refine(build_skewed_model(limit, raise_interrupt)[0], **options)
    assert tree["posterior"]["x"].size > 100
    assert tree.attrs["stage"] == ("hmc" if fit_cost_fraction > 1 else "fit")
    assert vb.resample(tree, 8).attrs["verdict"] == "untrusted"
    assert_same_run(vb.refine(build_skewed_model()[0], **options), expected)


def test_fit_resumes_without_repeating_evaluations(tmp_path):
    options = {"method": "hmc", "store": tmp_path / "run.nc"}
    model, expected_counter = build_skewed_model()
    expected = exact.refine_quietly(model, method="hmc")
    fit_cost = list_stage_costs(expected)[0]
    for _ in range(2):  # each call advances by about a third
        model, _ = build_skewed_model(fit_cost // 3, raise_interrupt)
        assert exact.refine_quietly(model, **options).attrs["stage"] == "fit"
    model, counter = build_skewed_model()
    assert_same_run(exact.refine_quietly(model, **options), expected)
    assert counter.count < expected_counter.count - fit_cost // 3


def test_start_with_unfinished_fit_fits_again(tmp_path):
    store = tmp_path / "run.nc"
    run_until_killed("hmc", 50, 10, store)
    tree = exact.refine_quietly(build_skewed_model()[0], start=store)
    assert tree["stages/fit_1"].attrs["reason_code"] == "unfinished"
    assert tree.attrs["verdict"] == "trusted"


def test_unseeded_run_resumes_with_stored_entropy(tmp_path):
    first = exact.refine_quietly(
        build_skewed_model(2200, raise_interrupt)[0],
        method="hmc",
        store=tmp_path / "run.nc",
        random_seed=None,
    )
    second = exact.refine_quietly(
        build_skewed_model()[0], method="hmc", store=tmp_path / "run.nc", random_seed=None
    )
    assert second["stages/fit/posterior"].identical(first["stages/fit/posterior"])


def test_max_time_returns_an_untrusted_tree():
    with pytest.warns(vb.UntrustedPosteriorWarning, match="max_time"):
        tree = vb.refine(exact.build_schools_case().model, max_time=1e-9)
    assert tree.attrs["reason_code"] == "max_time"
    assert set(tree["posterior"].data_vars) == {"mu", "tau", "theta"}


def test_full_disk_keeps_result_and_previous_file(tmp_path, monkeypatch):
    writes, save = [], session.save

    def save_once(tree, path):
        if writes:
            raise OSError(28, "No space left on device")
        writes.append(save(tree, path))

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space"):
        patch.setattr(session, "save", save_once)
        first = vb.refine(build_skewed_model()[0], store=tmp_path / "run.nc", random_seed=1)
    assert vb.load(tmp_path / "run.nc").attrs["reason_code"] == "unfinished"
    assert_same_run(vb.refine(build_skewed_model()[0], store=tmp_path / "run.nc", random_seed=1), first)


def test_finished_store_is_returned_and_other_request_appends_stages(tmp_path):
    first = exact.refine_quietly(build_skewed_model()[0], store=tmp_path / "run.nc")
    model, counter = build_skewed_model()
    assert_same_run(exact.refine_quietly(model, store=tmp_path / "run.nc"), first)
    assert counter.count < 10
    exact.refine_quietly(model, method="hmc", store=tmp_path / "run.nc")
    assert list(vb.summary(vb.load(tmp_path / "run.nc")).index) == [*vb.summary(first).index, "hmc"]


def test_store_of_other_model_is_not_modified(tmp_path):
    store = tmp_path / "run.nc"
    exact.refine_quietly(build_skewed_model()[0], store=store)
    content = store.read_bytes()
    with pytest.raises(vb.ModelError, match="other data"):
        vb.refine(exact.build_gaussian_density(np.zeros(3), np.eye(3)), store=store)
    with pytest.raises(vb.ModelError, match="another model"):
        vb.refine(exact.build_rates_case().model, store=store)
    assert store.read_bytes() == content
    store.write_text("my notes")
    with pytest.raises(ValueError, match="not a netCDF file"):
        vb.refine(build_skewed_model()[0], store=store)
    assert store.read_text() == "my notes"


def test_unwritable_store_raises_before_any_evaluation(tmp_path):
    model, counter = build_skewed_model()
    with pytest.raises(FileNotFoundError, match="Cannot write"):
        vb.refine(model, store=tmp_path / "missing" / "run.nc")
    assert counter.count == 0
