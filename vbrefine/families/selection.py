"""Selects the family for "auto" from a model's structure."""

import logging
from typing import NamedTuple

import numpy as np

from vbrefine.errors import ModelError
from vbrefine.families.base import Family
from vbrefine.families.gaussian import select_gaussian_family
from vbrefine.families.structured import Structured
from vbrefine.target.base import Target
from vbrefine.target.capabilities import (
    SupportsLatentStructure,
    SupportsMinibatches,
    get_data,
    get_latent_structure,
    get_sites,
    is_expensive,
)

logger = logging.getLogger(__name__)

MIN_LATENT_DIMENSION = 40  # empirical; the structured family is faster on a smaller model


class SubsampleConfig(NamedTuple):
    """The values are empirical."""

    min_size: int = 4000  # rows
    rows_per_covariance: int = 4  # for each entry of the covariance, which then loses under 0.1 nats of ELBO
    min_saving: int = 20  # the ratio of all rows to the subsample, which must pay for a second graph


SUBSAMPLE = SubsampleConfig()


def select_family(target: Target) -> Family:
    """Return the least expensive family that can represent the model's structure."""
    return _select_latent_family(target) or select_general_family(target)


def select_general_family(target: Target) -> Family:
    """Return the family for a model that is not treated as a latent Gaussian model."""
    batch_size = _select_batch_size(target)
    if sites := get_sites(target):
        logger.debug("Selected the structured family: the model has %d hierarchical sites", len(sites))
        return Structured(batch_size=batch_size)
    dimension = target.layout.continuous_size
    family = select_gaussian_family(dimension, batch_size)
    logger.debug("Selected the %s family: dimension=%d", family.name, dimension)
    return family


def _select_batch_size(target: Target) -> int | None:
    """Return the size of a subsample that should fit as well as all rows do, if that saves much."""
    batch_size = max(SUBSAMPLE.min_size, SUBSAMPLE.rows_per_covariance * target.layout.size**2)
    row_count = max(map(np.size, get_data(target).get("observed_data", {}).values()), default=0)
    if row_count < SUBSAMPLE.min_saving * batch_size or not isinstance(target, SupportsMinibatches):
        return None
    if not is_expensive(target) or target.minibatches(None) is not None:  # the model has its own batch size
        return None
    try:
        target.minibatches(batch_size)
    except ModelError as error:
        logger.debug("Fitting on all rows: %r", error)
        return None
    return batch_size


def _select_latent_family(target: Target) -> Family | None:
    if target.layout.size < MIN_LATENT_DIMENSION:
        return None
    if not (isinstance(target, SupportsLatentStructure) and target.may_have_latent_field()):
        return None
    if isinstance(target, SupportsMinibatches) and target.minibatches(None) is not None:
        return None
    if (structure := get_latent_structure(target)) is None:
        return None
    # Imported here, as SciPy's linear algebra would slow the start of every small model.
    from vbrefine.families.latent_gaussian import (
        LatentGaussian,
        explain_faster_family,
        explain_unsupported_target,
    )

    if reason := explain_unsupported_target(target) or explain_faster_family(structure, get_sites(target)):
        logger.debug("Not selecting the latent Gaussian family: %s", reason)
        return None
    logger.debug("Selected the latent Gaussian family: %d latents", structure.latent_count)
    return LatentGaussian()
