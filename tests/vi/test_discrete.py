"""Models with discrete latents, against enumerated and closed-form posteriors."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import exact
import vbrefine as vb

RNG = np.random.default_rng(0)


def build_unbounded_count_case():
    """The count, its rate and the detection probability are all strongly dependent."""
    y = np.array([22, 25, 19])
    with pm.Model() as model:
        pm.Binomial("y", pm.Poisson("n", pm.Gamma("rate", 4, 0.05)), pm.Beta("p", 6, 14), observed=y)
    n = np.arange(25, 1500)
    log_mass = (
        stats.nbinom.logpmf(n, 4, 0.05 / 1.05)
        + special.betaln(6 + y.sum(), 14 + 3 * n - y.sum())
        - special.betaln(6, 14)
    )
    log_mass += np.log(special.comb(n[:, None], y)).sum(axis=1)
    n = n[exact.sample_grid_indices(log_mass, RNG)]
    draws = {"n": n, "p": RNG.beta(6 + y.sum(), 14 + 3 * n - y.sum()), "rate": RNG.gamma(4 + n, 1 / 1.05)}
    return exact.Case(model, draws, special.logsumexp(log_mass))


def build_imputed_counts_case():
    y = np.ma.masked_array([0, 0, 5, 8, 4, 7], mask=[1, 1, 0, 0, 0, 0])
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Poisson("y", pm.Gamma("rate", 2, 0.5), observed=y)
    rate = RNG.gamma(26, 1 / 4.5, 100_000)
    evidence = (
        stats.poisson.logpmf(y[2:].data, 1).sum()
        + stats.gamma.logpdf(1, 2, scale=2)
        - stats.gamma.logpdf(1, 26, scale=1 / 4.5)
    )
    return exact.Case(
        model, {"rate": rate, "y_unobserved": RNG.poisson(rate[:, None], (100_000, 2))}, evidence
    )


def build_fixed_total_case():
    """Changing any one count alone leaves the support."""
    with pm.Model() as model:
        pm.Multinomial("k", 12, [0.2, 0.3, 0.5])
    return exact.Case(model, {"k": RNG.multinomial(12, [0.2, 0.3, 0.5], 100_000)}, 0.0)


def test_unbounded_count_matches_reference():
    case = build_unbounded_count_case()
    exact.assert_trusted_and_matches_reference(exact.refine_quietly(case.model), case)


@pytest.mark.parametrize("method", ["auto", "hmc", "smc", "metropolis"])
def test_imputed_counts_match_reference(method):
    case = build_imputed_counts_case()
    tree = exact.refine_quietly(case.model, method=method)
    exact.assert_trusted_and_matches_reference(tree, case)
    assert tree["posterior"]["y_unobserved"].dtype.kind == "i"


def test_counts_with_fixed_total_match_reference_or_are_untrusted():
    case = build_fixed_total_case()
    tree = exact.refine_quietly(case.model)
    assert (
        tree.attrs["verdict"] == "untrusted"
        or exact.compute_max_z_score(tree["posterior"], case.reference) < exact.TOLERANCE
    )


def test_emcee_error_names_discrete_variable():
    with pytest.raises(vb.ModelError, match="y_unobserved"):
        vb.refine(build_imputed_counts_case().model, family="fullrank", method="emcee")
