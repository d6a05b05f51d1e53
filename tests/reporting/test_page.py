import html
import re

import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot

import vbrefine as vb


def extract_text(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page.html)).split())


@pytest.mark.parametrize(
    ("kind", "phrases"),
    [
        ("fit", ["Not trusted", "start=tree", "Pareto k is", "refinement has changed nothing"]),
        ("importance", ["Trusted", "The log evidence is", "The tail: Pareto k", "No chains were run"]),
        ("hmc", ["Trace of", "Ranks of", "E-BFMI", "Divergences: 0", "No evidence is given"]),
        ("smc", ["Tempering", "populations", "The log evidence is"]),
        ("emcee", ["Trace of", "Walkers are not independent"]),
        ("repeated", ["fit_1 meanfield", "fit fullrank"]),
        ("timeout", ["max_time was exceeded.", "no optimisation traces"]),
        ("without_replacement", ["replace=True", "because the result is not trusted"]),
        ("discrete", ["Trace of k", "metropolis"]),
        ("improper", ["At fault: unidentified", "Give it a proper prior"]),
    ],
)
def test_report_contains_expected_text_for_each_result_kind(get_result, get_report, kind, phrases):
    text = extract_text(get_report(kind))
    for phrase in (*phrases, get_result(kind).attrs["reason"], "An ELBO does not rank models"):
        assert phrase in text
    assert not re.search(r"\b(ladder|rung|rival|climb)", text)
    assert get_report(kind).html.count("<img") == get_report(kind).html.count("<figure")


def test_report_of_saved_tree_is_identical_and_leaves_no_figure_open(get_result, get_report, tmp_path):
    vb.save(get_result("fit"), tmp_path / "run.nc")
    vb.report(vb.load(tmp_path / "run.nc"), tmp_path / "run.html")
    assert (tmp_path / "run.html").read_text("utf-8") == get_report("fit").html
    assert not pyplot.get_fignums()


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Your data appears")
def test_report_handles_nonfinite_and_constant_draws(get_result):
    tree = get_result("hmc")
    for group in ("posterior", "stages/hmc/posterior"):
        tree[group]["sigma"].values[0, :2] = np.inf, np.nan
        tree[group]["beta"].values[..., 0] = 1.0
    tree["stages/hmc/sample_stats"]["energy"].values[:] = np.nan
    assert "beta[1] (slope)" in extract_text(vb.report(tree))


def test_report_of_20_000_parameters_shows_worst_and_is_under_5_mb(get_result):
    tree, rng = get_result("hmc").isel(draw=slice(40)), np.random.default_rng(0)
    for group in ("stages/fit/posterior", "stages/hmc/posterior", "posterior"):
        wide = rng.standard_normal((*tree[group]["sigma"].shape, 20_000), np.float32)
        if "fit" not in group:
            wide[..., 12_345] *= 20
            wide[0, :, 17_000] += 10
        tree[group]["wide"] = xr.DataArray(wide, dims=("chain", "draw", "wide_dim_0"))
    page = vb.report(tree)
    assert len(page.html.encode()) < 5e6
    assert "Trace of wide[17000]" in page.html
    assert re.search("What refinement changed.*?<figcaption>(.*?)<", page.html, re.DOTALL)[1] == "wide[12345]"


def test_invalid_arguments_raise(get_result, regression, tmp_path):
    with pytest.raises(ValueError, match="not a vbrefine result"):
        vb.report(xr.DataTree())
    with pytest.raises(FileNotFoundError, match="Cannot write to"):
        vb.report(get_result("fit"), tmp_path / "missing" / "run.html")
    with pytest.raises(TypeError, match="model="):
        vb.report(get_result("fit"), regression)
    with pytest.raises(vb.ModelError, match="another model"):
        vb.report(get_result("improper"), model=regression)


def test_report_opens_with_verdict_then_parameters(get_result, get_report):
    text, sigma = extract_text(get_report("hmc")), get_result("hmc")["posterior"]["sigma"]
    row = f"sigma{sigma.mean():.4g}{sigma.std():.4g}"  # the cells have no separator
    positions = [text.index(part) for part in ("What to do next", "Parameters", row, "Scalars", "Stages")]
    assert positions == sorted(positions)
    assert "These draws are not trusted" in extract_text(get_report("fit"))
    with pytest.raises(ValueError, match="Unknown variable 'bta'"):
        vb.report(get_result("hmc"), var_names="bta")


def test_plots_show_bulk_of_heavy_tailed_draws(get_result):
    tree, rng = get_result("hmc"), np.random.default_rng(0)
    for group in ("posterior", "stages/hmc/posterior"):
        sigma = tree[group]["sigma"].values
        sigma[:] = rng.standard_cauchy(sigma.shape)  # its quartiles are -1 and 1
    assert np.ptp(sigma) > 500
    assert np.ptp(vb.plot_chains(tree, "sigma").axes[0].get_ylim()) < 80
    assert np.ptp(vb.plot_changes(tree, "sigma").axes[0].get_xlim()) < 80
