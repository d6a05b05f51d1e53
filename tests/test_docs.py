"""Each page's Python examples run in order, and give the results that the page describes."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import get_protocol_members, is_protocol

import matplotlib
import numpy as np
import pytest
from scipy import stats

import vbrefine as vb
from exact import TOLERANCE
from vbrefine.target import capabilities

matplotlib.use("Agg")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DEFAULT_ESS = 1000


def read_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def assert_trusted_with_mean(tree, name, expected_mean):
    assert tree.attrs["verdict"] == "trusted", tree.attrs["reason"]
    draws = np.concatenate(tree["posterior"][name].values)
    standard_error = draws.std(axis=0) / np.sqrt(DEFAULT_ESS)
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - expected_mean), TOLERANCE * standard_error)


def compute_ridge_estimate(design, y, prior_sd):
    """Return the posterior mean of regression coefficients, given unit noise."""
    return np.linalg.solve(design.T @ design + np.eye(design.shape[1]) / prior_sd**2, design.T @ y)


# Each function below takes the page's variables as they were after each example.


def check_readme(example):
    # The example has no seed, so the tolerance is wide. The posterior mean of mu is 4.4, and its sd 3.3.
    assert example.tree["posterior"]["mu"].mean() == pytest.approx(4.4, abs=1)
    assert example.tree["posterior"]["theta"].shape[2:] == (8,)
    assert "<html" in Path("report.html").read_text(encoding="utf-8")


def check_adapters(bambi, numpyro, advi, custom):
    least_squares = np.polyval(np.polyfit(bambi.data["x"], bambi.data["y"], 1), [9, 11])
    assert_trusted_with_mean(bambi.tree, "mu", least_squares)
    assert numpyro.tree["posterior"]["theta"].dims == ("chain", "draw", "school")
    assert_trusted_with_mean(numpyro.tree, "mu", 4.4)
    assert advi.tree["stages/fit/posterior"]["x"].std() < 0.3
    assert advi.tree["posterior"]["x"].std() == pytest.approx(1, abs=0.1)
    assert_trusted_with_mean(custom.tree, "rate", 14 / 4)


def check_latent_gaussian(example):
    assert example.output.startswith("latentgaussian Trusted")
    error = example.tree["posterior"]["rate"].mean(("chain", "draw")) - example.true_rate
    assert error.std() < 0.4 * np.std(example.counts - example.true_rate)


def check_api(log_density, approximation):
    assert_trusted_with_mean(log_density.tree, "x", [1, -1])
    assert log_density.tree.attrs["log_evidence"] == pytest.approx(0, abs=0.05)
    assert approximation.output.startswith("Trusted")


def check_conjugate(schools, unsupported, mixture, em):
    assert [schools.q.mu_mean, schools.q.mu_sd] == pytest.approx([8.096, 3.326], abs=1e-3)
    assert np.sqrt(schools.q.tau_rate / schools.q.tau_shape) == pytest.approx(9.407, abs=1e-3)
    assert unsupported.output.startswith("sd has no conjugate update")
    cluster_means = [mixture.values[:300].mean(), mixture.values[300:].mean()]
    assert np.sort(mixture.q.means_mean) == pytest.approx(cluster_means, abs=0.05)  # they overlap slightly
    assert mixture.q.y_component_probabilities.shape == (500, 2)
    assert em.em.attrs["reason_code"] == "conditional"


def check_flows(fitted, refined):
    # The model is normalised, so the ELBO is minus the KL divergence.
    assert fitted.fit["stages/fit"].attrs["elbo"] == pytest.approx(0, abs=0.1)
    assert_trusted_with_mean(refined.tree, "y", 1)


def check_from_pymc(refined, sampled, patched, initialized, warm_started):
    assert sampled.idata["log_likelihood"]["y"].shape == (2, 2000, 80)
    assert patched.output.startswith("trusted")
    design = np.column_stack([np.ones(80), refined.x])
    expected = compute_ridge_estimate(design, refined.tree["observed_data"]["y"].values, 5)
    assert_trusted_with_mean(refined.tree, "beta", expected)
    assert refined.tree["log_likelihood"]["y"].shape == refined.predicted["posterior_predictive"]["y"].shape
    assert [set(start) for start in initialized.starts] == [{"beta", "sigma"}] * 4
    assert warm_started.fit.attrs["reason_code"] == "unweighted"
    assert_trusted_with_mean(warm_started.tree, "beta", expected)


def check_large_data(batch_size, minibatch, amortized):
    for example in (batch_size, minibatch):
        assert_trusted_with_mean(example.tree, "beta", compute_ridge_estimate(example.x, example.y, 10))
    # By quadrature, under the prior that generated the data.
    assert amortized.new["z_mean"].values == pytest.approx([0.27, 1.19, 1.45], abs=0.2)


def check_many_datasets(refined, with_failure, stored):
    for name, data in refined.datasets.items():
        expected = compute_ridge_estimate(data["x"][:, None], data["y"], 5)
        assert_trusted_with_mean(refined.results[name], "slope", expected)
    assert {name: type(error) for name, error in with_failure.failed.items()} == {"typo": vb.ModelError}
    assert stored.tree["posterior"].equals(refined.results["site_1"]["posterior"])


def check_report(reported, plotted):
    assert Path("report.html").read_text(encoding="utf-8") == reported.page.html
    assert reported.tree.attrs["reason"] in reported.page.html
    titles = " ".join(axes.get_title() for axes in plotted.figure.axes)
    assert "beta" in titles and "sigma" not in titles
    assert Path("changes.png").read_bytes().startswith(b"\x89PNG")


def check_result_tree(refined, continued):
    assert_trusted_with_mean(refined.tree, "rate", 14 / 4)
    assert list(continued.longer["stages"]) == ["fit", "importance", "resample", "hmc"]
    assert continued.loaded["posterior"].equals(continued.stored["posterior"])


def check_verdict(example):
    assert example.tree["stages/importance_1"].attrs["verdict"] == "untrusted"
    assert_trusted_with_mean(example.tree, "x", [0, 0])
    assert example.tree["posterior"]["x"].std() == pytest.approx(1, abs=0.1)


def check_workflow(example):
    x, y = example.x, example.y
    log_evidence, without_outlier = (
        stats.multivariate_normal.logpdf(y[:count], cov=np.eye(count) + np.outer(x[:count], x[:count]))
        for count in (8, 7)
    )
    error = example.evidence["log_evidence"] - log_evidence
    assert abs(error) < TOLERANCE * example.evidence["log_evidence_se"] + 1e-6
    assert example.loo.elpd_i[-1] == pytest.approx(log_evidence - without_outlier, abs=TOLERANCE / 10)
    assert example.calibration.attrs["verdict"] == "calibrated"


CHECKS = {
    "README.md": check_readme,
    "adapters.md": check_adapters,
    "api.md": check_api,
    "conjugate.md": check_conjugate,
    "latent-gaussian.md": check_latent_gaussian,
    "flows.md": check_flows,
    "from-pymc.md": check_from_pymc,
    "large-data.md": check_large_data,
    "many-datasets.md": check_many_datasets,
    "report.md": check_report,
    "result-tree.md": check_result_tree,
    "verdict.md": check_verdict,
    "workflow.md": check_workflow,
}


@pytest.mark.filterwarnings("ignore::vbrefine.errors.UntrustedPosteriorWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if read_examples(page)], ids=lambda page: page.name)
def test_examples_give_documented_results(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace, snapshots = {"__name__": "example"}, []
    for example in read_examples(page):
        exec(compile(example, page.name, "exec"), namespace)
        snapshots.append(SimpleNamespace(namespace, output=capsys.readouterr().out))
    CHECKS[page.name](*snapshots)


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        destination = page.parent / path if path else page
        assert destination.exists(), path
        assert not anchor or anchor in read_anchors(destination), f"{path}#{anchor}"


def test_adapters_page_lists_every_capability():
    protocols = [
        value for value in vars(capabilities).values() if isinstance(value, type) and is_protocol(value)
    ]
    members = {
        member
        for protocol in protocols
        if protocol.__module__ == capabilities.__name__
        for member in get_protocol_members(protocol)
    }
    assert "log_jacobian" in members
    assert members <= set(re.findall(r"`(\w+)`", (ROOT / "docs" / "adapters.md").read_text(encoding="utf-8")))
