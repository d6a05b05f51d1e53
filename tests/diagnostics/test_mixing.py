import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from vbrefine.diagnostics.mixing import MIXING, compute_ess_and_rhat, summarize_mixing


@pytest.mark.parametrize("seed", range(12))
def test_statistics_match_arviz(seed):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(2, 9), rng.integers(60, 400), 5)
    draws = lfilter([1], [1, -rng.uniform(-0.5, 0.9)], rng.standard_t(4, shape), axis=1)
    draws[..., 1] = np.round(draws[..., 1])
    draws[..., 2] += rng.normal(0, 0.5, (shape[0], 1))
    axes = {"chain_axis": 0, "draw_axis": 1}
    bulk, tail, rhat = compute_ess_and_rhat(draws)
    np.testing.assert_allclose(bulk, array_stats.ess(draws, method="bulk", **axes), rtol=0.01)
    np.testing.assert_allclose(
        tail, array_stats.ess(draws, method="tail", prob=(0.055, 0.945), **axes), rtol=0.01
    )
    np.testing.assert_allclose(rhat, array_stats.rhat(draws, **axes), atol=2e-3)


def test_summary_labels_worst_element():
    draws = np.random.default_rng(0).normal(size=(4, 500, 2, 3))
    draws[0, :, 1, 2] += 3
    mixing = summarize_mixing({"constant": np.ones((4, 500)), "x": draws})
    assert (mixing.ess_variable, mixing.rhat_variable) == ("x[1, 2]", "x[1, 2]")
    assert mixing.rhat > 1.3


def test_constant_chains_at_different_values_have_large_rhat():
    assert summarize_mixing({"z": np.arange(4.0)[:, None].repeat(200, axis=1)}).rhat > 2


@pytest.mark.parametrize("fault", ["location", "scale", "autocorrelation", "none", "hidden"])
def test_screened_summary_fails_exactly_when_full_summary_does(fault, monkeypatch):
    rng = np.random.default_rng(0)
    draws = {"first": rng.normal(size=(8, 251, 3)), "x": rng.normal(size=(8, 251, 700))}
    element = draws["x"][..., 412]
    if fault == "autocorrelation":
        element[:] = lfilter([1], [1, -0.8], element)
    element[0] = {"location": element[0] + 1, "scale": 3 * element[0]}.get(fault, element[0])
    if fault == "hidden":  # an outlier dominates the moments, but not the ranks
        element[0] += 1
        element[1, 5] = 1e9
    with monkeypatch.context() as patch:
        patch.setattr("vbrefine.diagnostics.mixing.MIXING", MIXING._replace(min_screened_count=10_000))
        expected, checked_counts = summarize_mixing(draws), []

    def count_elements(chunk, **options):
        checked_counts.append(chunk.shape[-1])
        return compute_ess_and_rhat(chunk, **options)

    monkeypatch.setattr("vbrefine.diagnostics.mixing.compute_ess_and_rhat", count_elements)
    actual = summarize_mixing(draws, min_ess=600)
    assert (expected.ess < 600 or expected.rhat > 1.01) == (fault != "none")
    assert (actual.rhat, actual.rhat_variable) == (pytest.approx(expected.rhat), expected.rhat_variable)
    assert (sum(checked_counts) > 703) == (fault in ("none", "hidden"))


def test_binned_ranks_match_exact_ranks_or_give_nan():
    draws = lfilter([1], [1, -0.4], np.random.default_rng(0).normal(size=(8, 301, 24)), axis=1)
    draws[..., 0], draws[..., 1], draws[..., 2] = np.round(draws[..., 0]), np.exp(9 * draws[..., 1]), 7
    draws[0, :, 3] *= 2
    draws[..., 4] += 1e9
    actual, expected = compute_ess_and_rhat(draws, is_binned=True), compute_ess_and_rhat(draws)
    assert np.isnan(actual[:, :3]).all()
    np.testing.assert_allclose(actual[:2, 3:], expected[:2, 3:], rtol=0.02)
    np.testing.assert_allclose(actual[2, 3:] - 1, expected[2, 3:] - 1, rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("element_count", [3, 700])
def test_summary_at_indices_equals_summary_of_gathered_draws(element_count):
    rng = np.random.default_rng(0)
    draws, indices = (
        rng.normal(size=(2, 300, element_count)),
        np.sort(rng.integers(600, size=800)).reshape(4, -1),
    )
    expected = summarize_mixing({"x": np.concatenate(draws)[indices]})
    assert summarize_mixing({"x": draws}, draw_indices=indices) == expected != summarize_mixing({"x": draws})
