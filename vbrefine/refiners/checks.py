"""The convergence checks of the refiners. The name of a failed check is the result's reason code."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from vbrefine.arrays import Array, split_into_slices
from vbrefine.diagnostics.checks import Check, check_at_least, check_at_most
from vbrefine.diagnostics.mixing import MAX_RHAT, MIN_ESS_PER_CHAIN, MixingSummary, compute_bfmi
from vbrefine.diagnostics.pareto import estimate_pareto_k, get_k_threshold
from vbrefine.distributions.mixture import Mixture, MixtureComponent
from vbrefine.runtime.run import Run
from vbrefine.target.layout import Layout
from vbrefine.threads import map_on_cores

MIN_BFMI = 0.3  # recommended by Betancourt (2017)
# A chain has visited a mode if it came within this fraction of the distance between two modes (empirical).
MODE_VISIT_TOLERANCE = 0.2
MIN_MODE_CROSSING_FRACTION = 0.5  # of the chains, which must each visit both modes (empirical)
MOMENT_CHUNK_SIZE = 256  # coordinates per task, which bounds the memory of `check_moment_tails`


def check_ess(run: Run, mixing: MixingSummary) -> Check:
    return check_at_least("ess", mixing.ess, run.config.target_ess, mixing.ess_variable)


def check_mixing(run: Run, mixing: MixingSummary) -> tuple[Check, ...]:
    """Return the checks of R-hat and ESS."""
    return check_at_most("rhat", mixing.rhat, MAX_RHAT, mixing.rhat_variable), check_ess(run, mixing)


def check_pooled_mixing(run: Run, q: Mixture, points: Array, max_ess: float = np.inf) -> tuple[Check, ...]:
    """Check draws, of shape (chain, draw, flat), whose division into chains is arbitrary.

    Their R-hat measures only the sample's size. It is checked so that `az.diagnose` passes, unless that
    would reject so low a `target_ess` anyway. The ESS is at most `max_ess`.
    """
    config = run.config
    with_rhat = config.shape is not None or config.target_ess >= MIN_ESS_PER_CHAIN * config.chains
    mixing = run.compute_mixing(q, points, with_rhat)
    rhat_check, ess_check = check_mixing(run, replace(mixing, ess=min(mixing.ess, max_ess)))
    return (ess_check,) if rhat_check.passed else (ess_check, rhat_check)


def check_divergences(is_divergent: Array, max_fraction: float = 0.0) -> Check:
    """By default none is allowed, as in `az.diagnose`."""
    return check_at_most("divergences", is_divergent.mean(), max_fraction)


def check_bfmi(energies: Array) -> Check:
    """Check the Bayesian fraction of missing information of `energies`, of shape (chain, draw)."""
    return check_at_least("energy", compute_bfmi(energies), MIN_BFMI)


def check_moment_tails(layout: Layout, points: Array, log_ratios: Array) -> Check:
    """Check Pareto k for the importance-sampling estimate of each continuous coordinate's mean.

    The k of the weights alone covers only the normalising constant. This is the function-specific diagnostic
    of Vehtari et al. (2024), on standardised coordinates. `points` has shape (draw, flat).
    """
    weights = np.exp(log_ratios - log_ratios.max())
    rows = slice(None) if weights.all() else weights > 0
    weights = weights[rows] / weights.sum()

    def estimate_chunk_k(columns: slice) -> Array:
        values = np.ascontiguousarray(points[:, : layout.continuous_size][rows, columns].T)
        squares = np.square(values - (values @ weights)[:, None])
        return estimate_pareto_k(weights * np.sqrt(1 + squares / (squares @ weights)[:, None]))

    chunks = split_into_slices(layout.continuous_size, MOMENT_CHUNK_SIZE)
    # The leading -inf passes a model that has no continuous variable.
    k = np.concatenate([[-np.inf], *map_on_cores(estimate_chunk_k, chunks)])
    label = layout.get_label(max(int(k.argmax()) - 1, 0))
    return check_at_most("moment_k", k.max(), get_k_threshold(len(points)), label)


def check_secondary_modes(run: Run, q: Mixture, points: Array) -> tuple[Check, ...]:
    """Check that enough chains visited both the main mode and each secondary mode.

    `points` has shape (chain, draw, flat). Returns the worst check, or none if q has one component.
    """
    checks = []
    for projections, label in compute_mode_projections(run, q.components[1:], q, points):
        has_visited_main = projections.min(axis=1) < MODE_VISIT_TOLERANCE
        has_visited_secondary = projections.max(axis=1) > 1 - MODE_VISIT_TOLERANCE
        fraction = np.mean(has_visited_main & has_visited_secondary)
        checks.append(check_at_least("rival_mode", fraction, MIN_MODE_CROSSING_FRACTION, label))
    return (min(checks, key=lambda check: check.value),) if checks else ()


def compute_mode_projections(
    run: Run, secondary_components: Sequence[MixtureComponent], q: Mixture, points: Array
) -> Iterator[tuple[Array, str]]:
    """Project `points`, of shape (chain, draw, flat), on the line from the main mode to each secondary mode.

    Yields:
        The projections, of shape (chain, draw), which are 0 at the main mode and 1 at the secondary one,
        and the label of the whitened coordinate in which the two modes differ most.
    """
    if not secondary_components:
        return
    main = q.components[0]
    whitened = np.array([main.whiten(q.canonicalize_labels(chain)) for chain in points])
    for component in secondary_components:
        direction = main.whiten(component.get_centre()[None])[0]
        label = run.evaluator.layout.get_label(int(np.abs(direction).argmax()))
        yield whitened @ direction / (direction @ direction), label
