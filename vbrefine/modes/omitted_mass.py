"""Extends a fit over the mass that it omits along single coordinates: plateaus, long tails and second modes.

A Gaussian mixture cannot list the combinations of many such coordinates, so each gets a tabulated marginal.
The scan runs in the inputs of the hierarchical layers, where latents follow a scale as it shrinks.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import (
    LOG_2PI,
    Array,
    Rng,
    compute_squared_norms,
    log_sum_exp,
    normalize_log_weights,
    split_into_slices,
)
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.modes.marginal_shapes import (
    SHAPE,
    build_point,
    find_far_points,
    find_mode_nodes,
    has_omitted_mass,
    is_smooth_tail,
    split_off_modes,
)
from vbrefine.modes.probes import PROBE, probe_coordinates, select_coordinates
from vbrefine.modes.profiles import Profiler
from vbrefine.modes.tabulation import (
    Marginal,
    build_quantile_map,
    refine_marginals,
)
from vbrefine.optimize.trace import OptimizationTrace
from vbrefine.target.capabilities import get_sites
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.hierarchy import get_hierarchical_layers
from vbrefine.transforms.quantile_map import QuantileMap, decouple_coordinates
from vbrefine.transforms.transport import TransformedDensity, Transport
from vbrefine.vi.base_draws import sample_rademacher
from vbrefine.vi.discrete import ConditionalDensity
from vbrefine.vi.elbo import compute_gaussian_entropy, fit_diagonal_gaussian

logger = logging.getLogger(__name__)


class OmissionConfig(NamedTuple):
    """Distances are in marginal sd of the fit. The values are empirical."""

    # Two coordinates are not both tabulated if one changes the other's location or log scale by more.
    max_mutual_shift: float = 1.5
    max_mutual_log_scale: float = 0.7
    comparison_draw_count: int = 128
    refit_draw_count: int = 8
    max_refit_evaluations: int = 40
    min_refit_gain: float = 10.0  # nats; less may be overfitting to the few draws


OMISSION = OmissionConfig()
MAX_MODE_COUNT = 2**31 - 1  # the count is stored as an integer attribute


class Extension(NamedTuple):
    component: MixtureComponent | None  # None if the fit omits nothing
    log_mass_gain: float  # of the extended component over the fit
    starts: list[Array]  # flat points that deserve a fit of their own
    mode_count: int = 1  # the combinations of the tabulated coordinates' modes


def find_omitted_mass(
    evaluator: DensityEvaluator, component: MixtureComponent, is_excluded: Callable[[Array], Array], rng: Rng
) -> Extension:
    """Scan every continuous coordinate of `component`, with its discrete latents at their centres.

    `is_excluded` returns a mask of the flat points whose mass belongs to another component or labelling.
    """
    layers, discrete_values = component.transport.layers, component.get_centre()[None, component.size :]
    position, gaussian = [
        (index, layer) for index, layer in enumerate(layers) if isinstance(layer, Gaussian)
    ][-1]
    outer = Transport(layers[position + 1 :])

    def to_flat(points: Array) -> Array:
        return np.hstack([outer.forward(points)[0], discrete_values.repeat(len(points), axis=0)])

    conditional = ConditionalDensity(evaluator, discrete_values) if discrete_values.size else evaluator
    density, cost = TransformedDensity(conditional, outer), evaluator.cost_nanoseconds
    variables = [indices for indices in evaluator.layout.get_indices_by_size() if len(indices)]
    # Without hierarchical layers a table cannot follow a funnel, and stops the samplers from adding them.
    sites = () if get_hierarchical_layers(outer).layers else get_sites(evaluator.target)
    unsupported_indices = {index for site in sites for index in site.parent_indices.tolist()}

    def scan(gaussian: Gaussian, may_refit: bool) -> tuple[Gaussian, Profiler, list[Marginal], list[Array]]:
        profiler, marginals, starts = Profiler(density, gaussian, rng), list[Marginal](), list[Array]()
        for marginal in _generate_marginals(
            profiler, variables, cost, lambda points: is_excluded(to_flat(points))
        ):
            marginal, separate_modes = split_off_modes(marginal, profiler)
            starts += separate_modes
            if marginal.coordinate not in unsupported_indices and has_omitted_mass(marginal):
                if (
                    may_refit
                    and not marginals
                    and (refit := _refit_others(profiler, gaussian, marginal, rng))
                ):
                    return scan(refit, False)
                marginals.append(marginal)
        return gaussian, profiler, marginals, starts

    gaussian, profiler, marginals, starts = scan(gaussian, component.size > 1)
    if not marginals:
        return Extension(None, 0.0, [to_flat(start[None])[0] for start in starts])

    def build_layers(marginals: list[Marginal]) -> tuple[Gaussian, QuantileMap]:
        layer = build_quantile_map(marginals, profiler.mean, profiler.sd)
        layer = replace(layer, is_optional=all(map(is_smooth_tail, marginals)))
        return decouple_coordinates(gaussian, layer.indices), layer

    normals = rng.standard_normal((OMISSION.comparison_draw_count, component.size))

    def estimate_elbo(marginal: Marginal) -> float:
        """Up to a constant, and with the worst draws bounded so that they do not decide alone."""
        points, log_jacobian, _ = Transport(build_layers([marginal])).forward(normals)
        log_ratios = profiler.density.evaluate(points)[0] + log_jacobian + compute_squared_norms(normals) / 2
        return float(np.maximum(log_ratios, np.quantile(log_ratios, 0.1, method="higher")).mean())

    candidates, marginals = marginals, _select_independent_marginals(marginals, estimate_elbo)
    tabulated = {marginal.coordinate for marginal in marginals}
    for marginal in candidates:
        if marginal.coordinate not in tabulated:  # the other tables may not cover its mass
            starts += find_far_points(marginal, profiler)
    logger.debug(
        "tabulated the marginals of %r", [evaluator.layout.get_label(each.coordinate) for each in marginals]
    )
    gain = sum(max(log_sum_exp(marginal.compute_log_masses()) - LOG_2PI / 2, 0) for marginal in marginals)
    extended = replace(
        component, transport=Transport((*build_layers(marginals), *outer.layers)), base_distribution=None
    )
    mode_count = min(math.prod(len(find_mode_nodes(each)) for each in marginals), MAX_MODE_COUNT)
    return Extension(extended, float(gain), [to_flat(start[None])[0] for start in starts], mode_count)


def generate_omitted_points(
    profiler: Profiler, variables: list[Array], cost_nanoseconds: float
) -> Iterator[list[Array]]:
    """For each coordinate along which the profiler's fit omits mass, yield a point in each region.

    `variables` partition the coordinates.
    """
    for marginal in _generate_marginals(
        profiler, variables, cost_nanoseconds, lambda points: np.zeros(len(points), bool)
    ):
        if has_omitted_mass(marginal):
            modes = [build_point(marginal, node, profiler) for node in find_mode_nodes(marginal)]
            yield modes if len(modes) > 1 else [*modes, *find_far_points(marginal, profiler)]


def _generate_marginals(
    profiler: Profiler, variables: list[Array], cost_nanoseconds: float, is_excluded: Callable[[Array], Array]
) -> Iterator[Marginal]:
    """Yield the marginal of each coordinate that the probes flag, the smallest variables first."""
    if not profiler.is_mean_in_support:
        return
    for indices, is_screened in select_coordinates(profiler, variables, cost_nanoseconds):
        node_sets = probe_coordinates(profiler, indices)
        for rows in split_into_slices(len(node_sets), PROBE.batch_size):
            yield from refine_marginals(profiler, node_sets[rows], is_excluded)
        if is_screened and not node_sets:  # the rest were flagged only because they depend on one another
            return


def _refit_others(profiler: Profiler, gaussian: Gaussian, marginal: Marginal, rng: Rng) -> Gaussian | None:
    """Return a diagonal fit of the other coordinates given `marginal`, or None if it is no better.

    The steep gradient at the end of a plateau can stall the line searches of the fit in every coordinate.
    """
    layer = build_quantile_map([marginal], profiler.mean, profiler.sd)
    decoupled, index = decouple_coordinates(gaussian, layer.indices), marginal.coordinate
    draws, trace = sample_rademacher(OMISSION.refit_draw_count, len(profiler.mean), rng), OptimizationTrace()
    points, log_jacobian, _ = Transport((decoupled, layer)).forward(draws)
    elbo = np.mean(profiler.density.evaluate(points)[0] + log_jacobian) + compute_gaussian_entropy(
        0, draws.shape[1]
    )
    start = Gaussian.diagonal(decoupled.shift, decoupled.compute_marginal_sd())
    fit = fit_diagonal_gaussian(
        profiler.density, layer, start, draws, OMISSION.max_refit_evaluations, trace
    ).value
    if not trace.elbo[-1] > elbo + OMISSION.min_refit_gain:
        return None
    logger.debug("refitted the other coordinates, from an ELBO of %.1f to %.1f", elbo, trace.elbo[-1])
    shift, scale = fit.shift.copy(), fit.scale.copy()
    shift[index], scale[index] = profiler.mean[index], profiler.sd[index]
    return Gaussian.diagonal(shift, scale)


def _select_independent_marginals(
    marginals: list[Marginal], estimate_elbo: Callable[[Marginal], float]
) -> list[Marginal]:
    """Tabulated coordinates are independent under q, so of two that move together only one can be kept."""
    conflicts = {marginal.coordinate: set[int]() for marginal in marginals}
    for marginal in marginals:
        masses = normalize_log_weights(marginal.compute_log_masses())
        is_moved = np.abs(marginal.shifts) > OMISSION.max_mutual_shift
        is_moved |= np.abs(marginal.log_scales) > OMISSION.max_mutual_log_scale
        for index in marginal.dependent_indices[masses @ is_moved[1:] > SHAPE.min_fraction].tolist():
            if index in conflicts:
                conflicts[index].add(marginal.coordinate)
                conflicts[marginal.coordinate].add(index)
    selected: dict[int, Marginal] = {}
    for marginal in sorted(
        marginals, key=lambda each: -estimate_elbo(each) if conflicts[each.coordinate] else 0
    ):
        if conflicts[marginal.coordinate].isdisjoint(selected):
            selected[marginal.coordinate] = marginal
    return list(selected.values())
