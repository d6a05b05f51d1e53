"""Keeps what earlier stages have shown about where the posterior's mass lies."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import LOG_2PI, Array, Rng, compute_log_ratios
from vbrefine.diagnostics.checks import Check, check_at_most
from vbrefine.distributions.mixture import Mixture, MixtureComponent
from vbrefine.kernels.coordinate import sweep_tabulated_coordinates
from vbrefine.kernels.whitened_target import WhitenedTarget
from vbrefine.runtime.run import Run
from vbrefine.runtime.stage import Stage
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.transport import Transport

logger = logging.getLogger(__name__)


class RegionConfig(NamedTuple):
    """The values are empirical."""

    min_separation: float = 8.0  # between two chains' means, in the larger of their sd along that coordinate
    min_move_fraction: float = 0.2  # a chain that moves less often is stuck, and shows no region
    draw_count: int = 64  # from each component, for its ELBO
    max_draw_count: int = 2000  # of the chains, for their entropy
    max_log_mass_deficit: float = 3.0  # nats
    coverage_margin: float = 1.0  # in sd, beyond the range of the draws
    max_uncovered_fraction: float = 0.005
    max_outlier_count: int = 3  # of a small sample, in which a rejected transition repeats a draw


REGIONS = RegionConfig()
ELBO_STREAM = 2**31  # a random stream that no round of a stage reaches


def add_chain_regions(q: Mixture, points: Array) -> Mixture:
    """Return q with a component for each further region in which some chains stayed, or `q` if there is none.

    `points` has shape (chain, draw, flat). Later stages then start from every region, and
    account for all.
    """
    main = q.components[0]
    chains = [q.canonicalize_labels(chain[len(chain) // 2 :]) for chain in points]
    moving = [
        chain for chain in chains if np.any(np.diff(chain, axis=0), axis=1).mean() > REGIONS.min_move_fraction
    ]
    regions: list[Gaussian] = []
    for chain in moving:
        whitened = main.transport.inverse(chain[:, : main.size])[0]
        mean, sd = whitened.mean(axis=0), whitened.std(axis=0)
        if np.all(sd > 0) and all(_are_separate(mean, sd, region) for region in regions):
            regions.append(Gaussian.diagonal(mean, sd))
    if len(regions) < 2:
        return q
    logger.debug("the chains stayed in %d separate regions, which become components of q", len(regions))
    components = [
        replace(main, transport=Transport((region, *main.transport.layers)), base_distribution=None)
        for region in regions
    ]
    weights = np.append(np.full(len(regions), q.weights[0] / len(regions)), q.weights[1:])
    return replace(q, components=(*components, *q.components[1:]), weights=weights)


def _are_separate(mean: Array, sd: Array, region: Gaussian) -> bool:
    return bool(np.any(np.abs(mean - region.shift) > REGIONS.min_separation * np.maximum(sd, region.scale)))


def check_retained_mass(run: Run, fit: Mixture, stage: Stage) -> Stage:
    """Fail a stage whose chains have provably left more mass behind than they cover.

    A component's ELBO is a lower bound on the log mass of its region. The chains' mean log density plus the
    entropy of a normal with their variances is an upper bound on that of theirs.
    """
    if stage.failed_checks or "lp" not in stage.stats or run.evaluator.layout.discrete_size:
        return stage
    main, points = stage.approximation.components[0], stage.points.reshape(-1, stage.points.shape[-1])
    rows = slice(None, None, 1 + len(points) // REGIONS.max_draw_count)
    whitened, log_jacobian = main.transport.inverse(points[rows])
    values = stage.stats["lp"].ravel()[rows] + log_jacobian
    upper_bound = values.mean() + np.log(whitened.std(axis=0)).sum() + main.size * (LOG_2PI + 1) / 2
    for component in fit.components:
        deficit = _estimate_elbo(run, component) - upper_bound
        if deficit > REGIONS.max_log_mass_deficit:
            distances = np.abs(component.get_centre() - points.mean(axis=0)) / points.std(axis=0)
            variable = run.evaluator.layout.get_label(int(distances.argmax()))
            logger.debug("the chains have left %.1f nats more mass behind, along %r", deficit, variable)
            check = check_at_most("rival_mode", deficit, REGIONS.max_log_mass_deficit, variable)
            return replace(stage, checks=(check, *stage.checks))
    return stage


def check_coverage(run: Run, earlier: Stage, points: Array, rng: Rng) -> Check:
    """Check that draws made without q's coordinates reach as far as other draws of the posterior do.

    Those are the later half of the chains of `earlier`, and some of `points` after the moves of any table.
    `points` has shape (chain, draw, flat).
    """
    q, draws = earlier.approximation, np.concatenate(points)
    samples = [np.concatenate(earlier.points[:, earlier.points.shape[1] // 2 :])]
    if (target := WhitenedTarget(run.evaluator, q, use_gradient=False)).tabulated_masks.any():
        starts = draws[:: 1 + len(draws) // REGIONS.max_draw_count]
        state = target.whiten_points(starts, *target.evaluate(starts))
        samples.append(sweep_tabulated_coordinates(target, state, rng).points)
    draws = q.canonicalize_labels(draws)
    margin = REGIONS.coverage_margin * draws.std(axis=0)
    lower, upper = draws.min(axis=0) - margin, draws.max(axis=0) + margin
    counts = (np.sum((x < lower) | (x > upper), axis=0) for x in map(q.canonicalize_labels, samples))
    fractions = np.max(
        [
            (count > REGIONS.max_outlier_count) * count / len(x)
            for count, x in zip(counts, samples, strict=True)
        ],
        axis=0,
    )
    variable = run.evaluator.layout.get_label(int(fractions.argmax()))
    return check_at_most("rival_mode", fractions.max(), REGIONS.max_uncovered_fraction, variable)


def _estimate_elbo(run: Run, component: MixtureComponent) -> float:
    """Return the lower quartile of the log ratios, which outliers and rounding cannot inflate."""
    draws = component.sample(REGIONS.draw_count, run.create_rng(ELBO_STREAM))
    log_ratios = compute_log_ratios(run.evaluator.density(draws), component.log_density(draws))
    return float(np.quantile(log_ratios, 0.25, method="lower"))
