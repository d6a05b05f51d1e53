"""Fits a family inside the map that normalises long tails, where a model has any."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple, cast

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.diagnostics.checks import Check, make_failed_check
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.gaussian import select_gaussian_family
from vbrefine.families.structured import Structured
from vbrefine.families.transport import TransportFamily
from vbrefine.modes.long_tails import LONG_TAIL, LongTailMap, fit_long_tail_map
from vbrefine.modes.scored_fit import ScoredFit
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.target.capabilities import get_sites
from vbrefine.target.separation import Separable
from vbrefine.transforms.hierarchy import maps_every_site
from vbrefine.transforms.monotone_spline import MonotoneSpline
from vbrefine.transforms.transport import Transport

logger = logging.getLogger(__name__)


class MappedFitConfig(NamedTuple):
    """The values are empirical."""

    max_slope: float = 0.35  # a steeper tail needs no map
    # For a hierarchy's latents, whose parents were estimated by a fit that omits their tails.
    max_latent_slope: float = 0.75
    max_round_count: int = 3  # the map is conditional on the other coordinates, so it is fitted again
    max_converged_shift: float = 0.6  # of any conditional's mode, in unconstrained units
    # Standard deviations. The density must be finite this far into each tail, which leaves 0.2% beyond.
    underflow_test_distance: float = 2.88


MAPPED_FIT = MappedFitConfig()


class _Selection(NamedTuple):
    """Which tails to map."""

    excluded: Sequence[Array]  # flat indices
    max_slope: float


@dataclass(frozen=True, eq=False)
class MappedEvaluator(DensityEvaluator):
    """Evaluates the target at the outputs of `transport`, as a density of its inputs."""

    transport: Transport = field(default_factory=Transport)

    def density(self, points: Array) -> Array:
        outputs, log_jacobian, _ = self.transport.forward(points)
        return np.fmax(super().density(outputs) + log_jacobian, -np.inf)

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        outputs, log_jacobian, pullback = self.transport.forward(points)
        log_densities, gradients = super().evaluate(outputs)
        return np.fmax(log_densities + log_jacobian, -np.inf), pullback(gradients)

    def compute_element_log_densities(self, variable: Separable, points: Array) -> Array:
        return super().compute_element_log_densities(variable, self.transport.forward(points)[0])


def fit_with_long_tails(
    family: TransportFamily,
    evaluator: DensityEvaluator,
    start: Array,
    rng: Rng,
    trace: OptimizationTrace,
    is_at_mode: bool,
) -> OptimizationResult[MixtureComponent]:
    """Like `family.fit`, inside the map if any coordinate has a long tail."""
    sites = get_sites(evaluator.target)
    parents = [site.parent_indices for site in sites]
    # A hierarchical layer reads its latents and their parents in the model's own coordinates.
    excluded = [*parents, *(site.indices for site in sites)]
    result = _fit_inside_map(family, evaluator, start, _Selection(excluded, MAPPED_FIT.max_slope), rng, trace)
    result = result or family.fit(evaluator, start, rng, trace, is_at_mode)
    if not (sites and isinstance(family, Structured)):
        return result

    # Whether those latents have long tails depends on their parents, which are only now known.
    centre, mapped_trace = result.value.get_centre(), OptimizationTrace()
    selection = _Selection(parents, MAPPED_FIT.max_latent_slope)
    tail_map = _fit_map(evaluator, centre, selection)
    if tail_map is None or not maps_every_site(tail_map.transport, sites):
        return result
    plain_family = select_gaussian_family(result.value.size)
    mapped = _fit_inside_map(plain_family, evaluator, centre, selection, rng, mapped_trace)
    if mapped is None or not maps_every_site(mapped.value.transport, sites):
        return result
    hierarchical_elbo, mapped_elbo = (
        ScoredFit.from_component(each.value, evaluator, False, rng).median_log_ratio
        for each in (result, mapped)
    )
    logger.debug(
        "ELBO %.1f with the latents' long tails mapped, %.1f without", mapped_elbo, hierarchical_elbo
    )
    if not mapped_elbo > hierarchical_elbo:
        return result
    trace.extend(mapped_trace)
    return mapped


def _fit_inside_map(
    family: TransportFamily,
    evaluator: DensityEvaluator,
    start: Array,
    selection: _Selection,
    rng: Rng,
    trace: OptimizationTrace,
) -> OptimizationResult[MixtureComponent] | None:
    """Return None, and leave `trace` unchanged, if no selected coordinate has a long tail."""
    tail_map = _fit_map(evaluator, start, selection)
    for round_index in range(MAPPED_FIT.max_round_count):
        if tail_map is None:
            return None
        transport, local_trace = tail_map.transport, OptimizationTrace()
        arguments = {each.name: getattr(evaluator, each.name) for each in fields(evaluator)}
        inputs = transport.inverse(start[None])[0][0]
        inputs[tail_map.indices] = 0
        component, converged = family.fit(
            MappedEvaluator(**arguments, transport=transport), inputs, rng, local_trace
        )
        component = replace(component, transport=Transport((*component.transport.layers, *transport.layers)))
        if round_index + 1 == MAPPED_FIT.max_round_count:
            break
        start = tail_map.move_to_modes(component.get_centre())
        previous, tail_map = tail_map, _fit_map(evaluator, start, selection)
        if tail_map is not None and np.array_equal(tail_map.indices, previous.indices):
            shift = np.abs(tail_map.modes - previous.modes).max()
            logger.debug(
                "the long tails' modes moved by %.2f, tolerance %g", shift, MAPPED_FIT.max_converged_shift
            )
            if shift < MAPPED_FIT.max_converged_shift:
                break
    trace.extend(local_trace, transport)
    return OptimizationResult(component, converged)


def check_underflow(evaluator: DensityEvaluator, component: MixtureComponent) -> tuple[Check, ...]:
    """Return a failed check if the density is not finite in part of a long tail that has mass.

    The exponential of -745 is zero in float64. A sampler would take that for a boundary of the support.
    """
    layers = component.transport.layers
    position = next((index for index, layer in enumerate(layers) if isinstance(layer, MonotoneSpline)), None)
    if position is None:
        return ()
    spline, outer = cast(MonotoneSpline, layers[position]), Transport(layers[position + 1 :])
    inputs = np.tile(Transport(layers[position:]).inverse(component.get_centre()[None])[0], (3, 1))
    inputs[:, spline.indices] = MAPPED_FIT.underflow_test_distance * np.array([[0], [-1], [1]])
    centre, *ends = spline.forward(inputs)[0]
    points = np.where(np.abs(ends) > 2 * LONG_TAIL.probe_distance, ends, centre)  # the scan covered the rest
    is_finite = np.isfinite(evaluator.density(outer.forward(points)[0]))
    if is_finite.all():
        return ()
    index = spline.indices[np.abs(points[is_finite.argmin(), spline.indices]).argmax()]
    return (make_failed_check("underflow", evaluator.layout.get_label(int(index))),)


def _fit_map(evaluator: DensityEvaluator, point: Array, selection: _Selection) -> LongTailMap | None:
    if not evaluator.has_gradient:
        return None
    excluded_indices = np.concatenate([[], *selection.excluded], axis=None).astype(int)
    with evaluator.ignore_nonfinite_gradients():
        return fit_long_tail_map(evaluator, evaluator.layout, point, excluded_indices, selection.max_slope)
