"""Fits a mixture to the marginal density of a few hyperparameters, from few evaluations and no gradient.

Each mode has a Laplace approximation. Further components follow each coordinate's profile for as long as it
has mass, which covers skew, plateaus and curved ridges. Importance sampling then adjusts them all.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from vbrefine.adaptation.population import get_gaussian, make_component, refit_mixture
from vbrefine.arrays import Array, Rng, compute_log_ratios, log_sum_exp, normalize_log_weights
from vbrefine.distributions.mixture import Mixture, StudentTMixing
from vbrefine.optimize.difference_newton import BatchObjective, NewtonState, apply_newton_step

logger = logging.getLogger(__name__)


class ProfileWalkConfig(NamedTuple):
    """Distances are in marginal sd of the Laplace approximation, and masses in nats. All are empirical."""

    first_distance: float = 2.0
    max_node_count: int = 24
    max_log_scale: float = 0.8  # of the other coordinates, between nodes
    min_excess: float = 0.5  # over the Laplace approximation, for a node to get a component
    max_plateau_depth: float = 16.0  # a deeper plateau needs 20,000 times the mode's volume to matter
    max_depth: float = 30.0  # a node that is lower before its maximisation is dismissed
    min_component_log_mass: float = -7.0
    relative_length: float = 0.6  # a component's sd along the profile, over the distance from the last node
    scale_range: tuple[float, float] = (0.1, 5.0)  # of the change in another coordinate's sd between nodes
    max_newton_step_count: int = 3  # to return to a curved ridge
    newton_tolerance: float = 0.5


class AdaptationConfig(NamedTuple):
    """The values are empirical."""

    tails: StudentTMixing = StudentTMixing(0.2)
    search_tails: StudentTMixing = StudentTMixing(0.5, 1.3)  # wider, to find the mass that q omits
    draw_count: int = 48  # in each round,
    draws_per_coordinate: int = 16  # plus this many
    max_round_count: int = 16
    # A draw at which the density is this multiple of q gets a component: it would fail Pareto k, or hold a
    # chain. The adaptation ends after `covered_round_count` consecutive rounds without one.
    max_weight_ratio: float = 2.5
    covered_round_count: int = 2
    min_weight: float = 1e-4  # of such a draw, among all draws
    relative_scale: float = 0.7  # of its component to the nearest one


WALK, ADAPTATION = ProfileWalkConfig(), AdaptationConfig()


class Node(NamedTuple):
    """A Gaussian that describes the density around `point`."""

    point: Array
    factor: Array
    log_mass: float  # up to a constant that all nodes share

    @classmethod
    def from_value(cls, point: Array, factor: Array, value: float) -> Node:
        return cls(point, factor, value + np.linalg.slogdet(factor)[1])


def collect_nodes(objective: BatchObjective, mode: NewtonState) -> list[Node]:
    """Return the Laplace approximation, and the nodes on each profile whose mass it underestimates."""
    centre = Node.from_value(mode.point, mode.factor, mode.value)
    directions = product(range(len(mode.point)), (1, -1))
    return [
        centre,
        *(
            node
            for index, sign in directions
            for node in _walk_profile(objective, mode, centre.log_mass, index, sign)
        ),
    ]


def _walk_profile(
    objective: BatchObjective, mode: NewtonState, log_mass: float, index: int, sign: int
) -> Iterator[Node]:
    # An orthogonal rotation of the factor, after which only its first column moves this coordinate.
    factor = mode.factor @ np.linalg.qr(mode.factor[index, :, None], mode="complete")[0]
    step, others = factor[:, 0] * sign * np.sign(factor[index, 0]) * WALK.first_distance, factor[:, 1:]
    point, is_axis = mode.point, np.arange(len(step)) == index
    for node_count in range(WALK.max_node_count):
        # The other coordinates continue along a ridge, and stay where they are on a plateau.
        values = objective(starts := point + np.array([step, step * is_axis]))
        if not values.max() > mode.value - WALK.max_depth:
            return
        new_point, value, scales = starts[values.argmax()], values.max(), np.ones(len(step) - 1)
        is_underestimated = node_count or value > mode.value - WALK.first_distance**2 / 2 + WALK.min_excess
        if is_underestimated and others.size:
            new_point, value, others, scales = _maximize_others(objective, new_point, value, others)
        step, point = new_point - point, new_point
        node = Node.from_value(point, np.column_stack([WALK.relative_length * step, others]), value)
        if node.log_mass < log_mass - WALK.max_plateau_depth:
            return
        if is_underestimated and node.log_mass > log_mass + WALK.min_component_log_mass:
            yield node
        # In a funnel the steps stay short, as a Gaussian cannot follow a change of scale.
        log_scale = np.abs(np.log(scales)).max(initial=0)
        step = step * np.clip(WALK.max_log_scale / (log_scale + 1e-9), 0.5, 2 if node_count else 1)


def _maximize_others(
    objective: BatchObjective, point: Array, value: float, axes: Array
) -> tuple[Array, float, Array, Array]:
    """Take Newton steps in the span of `axes`. Return the point, its value, the new axes and their scales."""

    def evaluate_offsets(offsets: Array) -> Array:
        return np.maximum(objective(point + offsets @ axes.T), value - WALK.max_depth)

    state = NewtonState(np.zeros(size := axes.shape[1]), value, np.ones(size), np.eye(size))
    for _ in range(WALK.max_newton_step_count):
        previous, state = state, apply_newton_step(evaluate_offsets, state)
        if not state.value > previous.value + WALK.newton_tolerance:
            break
    rotation, scales, _ = np.linalg.svd(state.factor)
    scales = np.clip(scales, *WALK.scale_range)
    return point + axes @ state.point, state.value, axes @ rotation * scales, scales


def fit_mixture(objective: BatchObjective, nodes: Sequence[Node], rng: Rng) -> Mixture:
    """Return a heavy-tailed mixture that starts from `nodes`, by adaptive multiple importance sampling."""
    config, size = ADAPTATION, len(nodes[0].point)
    components = tuple(make_component(node.point, node.factor) for node in nodes)
    q = Mixture(components, normalize_log_weights(np.array([node.log_mass for node in nodes])), config.tails)
    draw_count = config.draw_count + config.draws_per_coordinate * size
    proposals, points, log_p = list[Mixture](), np.zeros((0, size)), np.zeros(0)
    covered_round_count = 0
    for _ in range(config.max_round_count):
        proposals.append(replace(q, tails=config.search_tails))
        draws = proposals[-1].sample(draw_count, rng)
        points, log_p = np.vstack([points, draws]), np.append(log_p, objective(draws))
        log_proposal = log_sum_exp(np.array([proposal.log_density(points) for proposal in proposals]), axis=0)
        log_weights = compute_log_ratios(log_p, log_proposal)
        if not np.isfinite(log_weights.max()):
            break
        log_mass = log_sum_exp(log_weights) + np.log(len(proposals) / len(points))
        covered = _cover_heaviest_draw(q, points, log_p - log_mass, normalize_log_weights(log_weights))
        covered_round_count = covered_round_count + 1 if covered is q else 0
        q = refit_mixture(covered, points, log_weights, log_proposal)
        if covered_round_count >= config.covered_round_count:
            break
    logger.debug("fitted %d components to %d hyperparameter draws", len(q.components), len(points))
    return q


def _cover_heaviest_draw(q: Mixture, points: Array, log_p: Array, weights: Array) -> Mixture:
    """Add a copy of the nearest component at the draw that q underweights most, if it does so badly.

    `log_p` is normalised.
    """
    log_ratios = compute_log_ratios(log_p, q.log_density(points))
    index = int(np.where(weights > ADAPTATION.min_weight, log_ratios, -np.inf).argmax())
    if log_ratios[index] < np.log(ADAPTATION.max_weight_ratio):
        return q
    nearest = q.components[int(q.compute_component_log_densities(points[index, None]).argmax())]
    component = make_component(points[index], ADAPTATION.relative_scale * get_gaussian(nearest).factor)
    return replace(
        q,
        components=(*q.components, component),
        weights=np.append(q.weights, weights[index]) / (1 + weights[index]),
    )
