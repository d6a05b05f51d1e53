"""Starting points and initial coordinates for the refiners."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vbrefine.adaptation.score_matching import ScoreSample, match_hierarchy
from vbrefine.arrays import Array, Rng
from vbrefine.distributions.mixture import Mixture, StudentTMixing
from vbrefine.runtime.run import Run
from vbrefine.target.capabilities import get_sites
from vbrefine.transforms.hierarchy import get_hierarchical_layers, maps_every_site
from vbrefine.transforms.quantile_map import get_tabulated_indices

logger = logging.getLogger(__name__)


class InitializationConfig(NamedTuple):
    """The values are empirical."""

    # Draws for fitting hierarchical coordinates. Each costs one gradient.
    min_hierarchy_draw_count: int = 32  # distinct ones
    max_hierarchy_draw_count: int = 512
    hierarchical_tail_draw_count: int = 256  # from q, where there are no posterior draws yet
    # Chain starts.
    student_t_fraction: float = 0.05
    overdispersion: float = 2.0  # the scale of alternate starts, relative to q
    high_dimension: int = (
        100  # above this, the same scale would put a start much further from the typical set
    )
    high_dimension_overdispersion: float = 1.3
    max_attempt_count: int = 60  # to find a finite log density; then the centre of q is used
    retry_scale_factor: float = 0.9  # each attempt draws nearer to the centre


INITIALIZATION = InitializationConfig()


def adopt_hierarchical_coordinates(run: Run, q: Mixture, points: Array) -> Mixture:
    """Refit the main transport to `points`, of shape (draw, flat), with layers that follow the hierarchy.

    In other coordinates a sampler can miss the neck of a funnel entirely, and no check would detect that.
    Returns `q` itself if it already has such layers, or if they cannot be fitted.
    """
    config, evaluator, main = INITIALIZATION, run.evaluator, q.components[0]
    if not evaluator.has_gradient or maps_every_site(main.transport, get_sites(evaluator.target)):
        return q
    if get_hierarchical_layers(main.transport).layers or len(get_tabulated_indices(main.transport)):
        return q
    points = q.canonicalize_labels(points[:: 1 + len(points) // config.max_hierarchy_draw_count])
    points = points[q.compute_component_log_densities(points).argmax(axis=0) == 0]
    distinct_count = len(np.unique(points[:, 0]))
    is_adopted = distinct_count >= config.min_hierarchy_draw_count
    logger.debug(
        "hierarchical coordinates adopted=%s: %d distinct draws in the main mode, minimum %d",
        is_adopted,
        distinct_count,
        config.min_hierarchy_draw_count,
    )
    if not is_adopted:
        return q
    sample = ScoreSample.from_unweighted(points[:, : main.size], evaluator.evaluate(points)[1])
    try:
        return q.with_transport(match_hierarchy(evaluator.target, sample))
    except np.linalg.LinAlgError:  # draws deep in a funnel's neck have no finite whitened coordinates
        logger.debug("hierarchical coordinates could not be fitted")
        return q


def add_hierarchical_tails(run: Run, q: Mixture, rng: Rng) -> Mixture:
    """Return q with its Student t tails in hierarchical coordinates: Pareto k can miss a funnel's neck."""
    if not get_sites(run.evaluator.target):
        return q
    main = q.components[0]
    points = main.sample(INITIALIZATION.hierarchical_tail_draw_count, rng)
    if (hierarchical_q := adopt_hierarchical_coordinates(run, q, points)) is q:
        return q
    return q.with_main_component(replace(hierarchical_q.components[0], base_distribution=main))


def sample_chain_starts(run: Run, q: Mixture, chain_count: int, rng: Rng) -> Array:
    """Draw points with a finite log density from q's main component, of shape (chain, flat).

    Alternate points are overdispersed, so that R-hat can detect a q that is too narrow.
    """
    config, main = INITIALIZATION, q.components[0]
    is_high_dimensional = main.size > config.high_dimension
    overdispersion = config.high_dimension_overdispersion if is_high_dimensional else config.overdispersion
    starts = np.tile(main.get_centre(), (chain_count, 1))
    pending_indices = np.arange(chain_count)
    for attempt in range(config.max_attempt_count):
        scale, fraction = config.retry_scale_factor**attempt, config.student_t_fraction
        overdispersed = main.sample(
            len(pending_indices), rng, StudentTMixing(fraction, scale * overdispersion)
        )
        regular = main.sample(len(pending_indices), rng, StudentTMixing(fraction, scale))
        candidates = np.where((pending_indices % 2 == 1)[:, None], overdispersed, regular)
        is_finite = np.isfinite(run.evaluator.density(candidates))
        starts[pending_indices[is_finite]] = candidates[is_finite]
        pending_indices = pending_indices[~is_finite]
        if not len(pending_indices):
            return starts
    logger.debug(
        "%d chains start at the centre of q: no finite log density in %d attempts",
        len(pending_indices),
        config.max_attempt_count,
    )
    return starts
