"""The optimal bridge sampling estimate of a ratio of normalising constants (Meng and Wong 1996).

Its standard error is that of Frühwirth-Schnatter (2004), which allows for autocorrelation.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_expit

from vbrefine.arrays import Array, log_sum_exp
from vbrefine.diagnostics.mixing import compute_mean_ess

# Nats beyond the extreme log ratios, where one side of the bridge equation is negligible.
BRACKET_MARGIN = 50.0


class BridgeEstimate(NamedTuple):
    """`overlap` is the effective number of draws that lie where both densities have mass."""

    log_ratio: float
    standard_error: float
    overlap: float


def solve_bridge(numerator_log_ratios: Array, denominator_log_ratios: Array) -> BridgeEstimate:
    """Estimate log(Z1 / Z2), for unnormalised densities p1 and p2 with the integrals Z1 and Z2.

    Args:
        numerator_log_ratios: `log p1 - log p2` at draws from p1, of shape (chain, draw).
        denominator_log_ratios: The same at draws from p2.
    """
    samples = numerator_log_ratios, denominator_log_ratios
    finite = np.concatenate([sample[np.isfinite(sample)] for sample in samples])
    if np.isposinf(samples[0]).all() or np.isneginf(samples[1]).all() or not len(finite):
        return BridgeEstimate(np.nan, np.inf, 0.0)
    first_size, second_size = (
        _estimate_sample_size(np.argsort(np.argsort(x, None)).reshape(x.shape)) for x in samples
    )
    log_size_ratio = np.log(first_size / second_size)

    def compute_log_terms(log_ratio: float) -> tuple[Array, Array]:
        """Return the log probability that each draw comes from the other density."""
        offset = log_size_ratio - log_ratio
        return log_expit(-samples[0] - offset), log_expit(samples[1] + offset)

    def compute_imbalance(log_ratio: float) -> float:
        first, second = map(compute_log_mean, compute_log_terms(log_ratio))
        return log_size_ratio + first - second

    log_ratio = brentq(compute_imbalance, finite.min() - BRACKET_MARGIN, finite.max() + BRACKET_MARGIN)
    log_terms = compute_log_terms(log_ratio)
    variance = sum(estimate_relative_variance(np.exp(terms - terms.max())) for terms in log_terms)
    overlap = first_size * np.exp(compute_log_mean(log_terms[0]))
    return BridgeEstimate(float(log_ratio), float(np.sqrt(variance)), float(overlap))


def compute_log_mean(log_values: Array) -> float:
    return float(log_sum_exp(log_values.ravel()) - np.log(log_values.size))


def estimate_relative_variance(values: Array) -> float:
    """Return the variance of the mean of `values`, of shape (chain, draw), over its square."""
    return float(values.var() / values.mean() ** 2 / _estimate_sample_size(values))


def _estimate_sample_size(values: Array) -> float:
    """Return the ESS of the mean, at most the number of draws."""
    return float(np.fmin(compute_mean_ess(values[..., None])[0], values.size))
