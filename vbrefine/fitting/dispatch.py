"""Selects the algorithm that fits one component of q: EM, minibatches, or the family's own fit."""

import logging

from vbrefine.arrays import Array, Rng
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.base import Family
from vbrefine.families.transport import TransportFamily
from vbrefine.fitting.em import fit_em
from vbrefine.fitting.long_tails import fit_with_long_tails
from vbrefine.fitting.minibatch import fit_on_minibatches
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.target.base import Target
from vbrefine.target.capabilities import SupportsMinibatches, require_capability
from vbrefine.target.rows import Batches

logger = logging.getLogger(__name__)


def fit_component(
    family: Family,
    evaluator: DensityEvaluator,
    start: Array,
    rng: Rng,
    trace: OptimizationTrace,
    is_at_mode: bool = False,
) -> OptimizationResult[MixtureComponent]:
    """Like `family.fit`, and also honours the options `point` and `batch_size`."""
    if isinstance(family, TransportFamily):
        if family.point:
            logger.debug("fitting by EM, with point estimates of %r", family.point)
            return fit_em(family, evaluator, start, rng, trace)
        if (batches := get_minibatches(family, evaluator.target)) is not None:
            logger.debug("fitting on minibatches of %d of %d rows", batches.batch_size, batches.row_count)
            return fit_on_minibatches(family, batches, evaluator, start, rng, trace, is_at_mode)
        return fit_with_long_tails(family, evaluator, start, rng, trace, is_at_mode)
    return family.fit(evaluator, start, rng, trace, is_at_mode)


def get_minibatches(family: Family, target: Target) -> Batches | None:
    """Return the minibatches that the family's `batch_size` or the model itself requests, if any."""
    if not isinstance(family, TransportFamily) or family.point:
        return None
    if family.batch_size is None and not isinstance(target, SupportsMinibatches):
        return None
    return require_capability(target, SupportsMinibatches, "batch_size=").minibatches(family.batch_size)
