"""Fits the layers that reparametrise a hierarchical model: one for each Cholesky factor and each site."""

import logging
from collections.abc import Sequence

import numpy as np

from vbrefine.arrays import Array
from vbrefine.target.base import Target
from vbrefine.target.capabilities import get_sites
from vbrefine.target.hierarchy import Site
from vbrefine.transforms.cholesky_rows import CholeskyRows
from vbrefine.transforms.conditional_gaussian import ConditionalGaussian
from vbrefine.transforms.crossed_effects import CrossedEffects
from vbrefine.transforms.monotone_spline import MonotoneSpline
from vbrefine.transforms.shared_scale_effects import SharedScaleEffects
from vbrefine.transforms.transport import Transport

logger = logging.getLogger(__name__)

# Coordinates. Each adds a regression coefficient for every latent, in the fit and in each evaluation.
MAX_GLOBAL_COUNT = 32


def fit_hierarchical_layers(target: Target, points: Array, gradients: Array) -> Transport:
    """Fit the layers to `points` and the log density's `gradients`, both of shape (points, dimension)."""
    layout, global_indices = target.layout, find_global_indices(target)
    cholesky_layers = [
        CholeskyRows.from_packed_indices(layout.get_indices(block.name))
        for block in layout.blocks
        if block.is_cholesky_factor
    ]
    site_layers = [_fit_site_layer(site, global_indices, points, gradients) for site in get_sites(target)]
    return Transport((*cholesky_layers, *site_layers))


def _fit_site_layer(
    site: Site, global_indices: Array, points: Array, gradients: Array
) -> ConditionalGaussian:
    layer: ConditionalGaussian
    if site.is_crossed:
        crossed = CrossedEffects.fit(site, global_indices, points, gradients)
        layer = SharedScaleEffects.from_crossed(crossed, points) or crossed
    else:
        layer = ConditionalGaussian.fit(site, global_indices, points, gradients)
    logger.debug(
        "Fitted %s to site %r: %d latents, %d global coordinates, %d points",
        type(layer).__name__,
        site.name,
        site.indices.size,
        len(global_indices),
        len(points),
    )
    return layer


def get_hierarchical_layers(transport: Transport) -> Transport:
    """Return the layers of `transport` that belong to a site."""
    return Transport(tuple(layer for layer in transport.layers if isinstance(layer, ConditionalGaussian)))


def maps_every_site(transport: Transport, sites: Sequence[Site]) -> bool:
    """Return whether each site has latents whose long tails `transport` maps, instead of a layer."""
    mapped = np.hstack(
        [[], *(layer.indices for layer in transport.layers if isinstance(layer, MonotoneSpline))]
    )
    return all(np.isin(site.indices, mapped).any() for site in sites)


def find_global_indices(target: Target) -> Array:
    """Return the flat indices of the covariates of every site's likelihood.

    They are the variables outside all sites, smallest first, up to `MAX_GLOBAL_COUNT` coordinates.
    """
    is_outside_sites = np.ones(target.layout.continuous_size, bool)
    for site in get_sites(target):
        is_outside_sites[site.indices] = False
    global_indices = np.zeros(0, int)
    for indices in target.layout.get_indices_by_size():
        if is_outside_sites[indices].all() and len(global_indices) + len(indices) <= MAX_GLOBAL_COUNT:
            global_indices = np.append(global_indices, indices)
    return global_indices
