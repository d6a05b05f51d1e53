"""The approximation q: a mixture of transported normals, with one component for each posterior mode.

As a proposal, q can be a defensive mixture (Hesterberg 1995) in two ways. `StudentTMixing` mixes a Student t
into every component, and `DefensiveComponent` adds one wide component that covers all the others.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from vbrefine.arrays import LOG_2PI, Array, Rng, compute_squared_norms, log_sum_exp, split_into_slices
from vbrefine.distributions.discrete import DiscreteFactors
from vbrefine.threads import map_on_cores
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.label_symmetry import LabelSymmetry
from vbrefine.transforms.transport import Transport

# Nats below the mode of largest mass. A mode beyond this has a relative mass under about 1e-4.
NEGLIGIBLE_LOG_MASS = 9.0
# Coordinates. Above this, a proposal that covers all modes at once is rarely accepted (empirical).
MAX_GLOBAL_PROPOSAL_DIMENSION = 20


class ComponentConfig(NamedTuple):
    # Of the defensive Student t: polynomial tails, but a finite variance.
    degrees_of_freedom: int = 4
    # Limits the expected number of discrete latents in a draw that come from their defensive tail, so that
    # most draws have none (empirical).
    max_discrete_tail_count: float = 0.2
    # Converts a logistic scale to roughly a standard deviation (exactly, pi / sqrt(3)).
    sd_per_logistic_scale: float = 2
    # Array elements per call of the transport (4 MiB), which bounds the size of its temporaries.
    chunk_element_count: int = 2**19


COMPONENT_CONFIG = ComponentConfig()


@runtime_checkable
class Approximation(Protocol):
    """A distribution over flat unconstrained points. Pass an implementation as `family=`."""

    def sample(self, count: int, rng: Rng) -> Array:
        """Return independent draws, of shape (count, size)."""

    def log_density(self, points: Array) -> Array:
        """Return the normalised log density of each row."""


class BlockApproximation(ABC):
    """An `Approximation` over hyperparameters and latents, with heavy tails and a sampler of its own."""

    log_density_se: float = 0.0  # the standard error of an estimated normalising constant in `log_density`

    @abstractmethod
    def sample(self, count: int, rng: Rng) -> Array: ...

    @abstractmethod
    def log_density(self, points: Array) -> Array: ...

    @abstractmethod
    def build_proposal(self, rng: Rng) -> BlockApproximation:
        """Return a wider distribution, for importance sampling."""


@dataclass(frozen=True)
class StudentTMixing:
    """The spherical distribution `(1 - fraction) * normal + fraction * Student t` of a transport's inputs.

    The methods take the squared norm of each point, and the points' dimension.

    Attributes:
        fraction: The mixture weight of the Student t.
        scale: The scale of both terms.
    """

    fraction: float = 0.0
    scale: float = 1.0

    def log_density(self, squared_radius: Array, dimension: int) -> Array:
        return np.logaddexp(
            self.compute_log_normal_term(squared_radius, dimension),
            self.compute_log_student_t_term(squared_radius, dimension),
        )

    def compute_log_normal_term(self, squared_radius: Array, dimension: int) -> Array:
        """Return the normal's log density plus the log of its mixture weight."""
        constant = np.log1p(-self.fraction) - dimension * (LOG_2PI / 2 + math.log(self.scale))
        return constant - squared_radius / (2 * self.scale**2)

    def compute_log_student_t_term(self, squared_radius: Array, dimension: int) -> Array:
        """Return the Student t's log density plus the log of its mixture weight."""
        if not self.fraction:
            return np.full(squared_radius.shape, -np.inf)
        nu = COMPONENT_CONFIG.degrees_of_freedom
        constant = math.lgamma((nu + dimension) / 2) - math.lgamma(nu / 2) + np.log(self.fraction)
        constant -= dimension * math.log(self.scale * math.sqrt(nu * math.pi))
        return constant - (nu + dimension) / 2 * np.log1p(squared_radius / (nu * self.scale**2))


GAUSSIAN_TAILS = StudentTMixing()
STUDENT_T_TAILS = StudentTMixing(fraction=1.0)


@dataclass(frozen=True, eq=False)
class MixtureComponent:
    """The approximation around one mode. Points have their continuous coordinates first.

    Attributes:
        size: The number of continuous coordinates.
        transport: The map from a standard normal to the continuous coordinates.
        discrete_factors: The distribution of the discrete coordinates, if there are any.
        base_distribution: The fitted distribution, for a family that is not a transported normal. `transport`
            and `discrete_factors` then match its moments, and supply only the samplers' coordinates and the
            defensive tails.
    """

    size: int
    transport: Transport
    discrete_factors: DiscreteFactors | None = None
    base_distribution: Approximation | None = None

    def sample(self, count: int, rng: Rng, tails: StudentTMixing = GAUSSIAN_TAILS) -> Array:
        if self.base_distribution is not None and not tails.fraction:
            return self.base_distribution.sample(count, rng)
        points = rng.standard_normal((count, self.size))
        if tails != GAUSSIAN_TAILS:
            nu = COMPONENT_CONFIG.degrees_of_freedom
            is_student_t = rng.random(count) < tails.fraction
            radial_scale = np.where(is_student_t, np.sqrt(nu / rng.chisquare(nu, count)), 1)
            points *= tails.scale * radial_scale[:, None]

        def transform_rows(rows: slice) -> None:
            points[rows] = self.transport.forward(points[rows])[0]

        map_on_cores(transform_rows, self._split_rows(count))
        if self.discrete_factors is not None:
            discrete_values = self.discrete_factors.sample(count, rng, self._get_min_logistic_weight(tails))
            points = np.hstack([points, discrete_values])
        if self.base_distribution is not None:
            points = np.where(is_student_t[:, None], points, self.base_distribution.sample(count, rng))
        return points

    def log_density(self, points: Array, tails: StudentTMixing = GAUSSIAN_TAILS) -> Array:
        if self.base_distribution is not None and not tails.fraction:
            return self.base_distribution.log_density(points)
        squared_radius, log_offset = self.compute_squared_radius(points, tails)
        if self.base_distribution is None:
            return log_offset + tails.log_density(squared_radius, self.size)
        return np.logaddexp(
            np.log1p(-tails.fraction) + self.base_distribution.log_density(points),
            log_offset + tails.compute_log_student_t_term(squared_radius, self.size),
        )

    def compute_squared_radius(self, points: Array, tails: StudentTMixing) -> tuple[Array, Array]:
        """Split the transported log density into the parts that do and do not depend on the whitened radius.

        Returns:
            `(squared_radius, log_offset)`, both of shape (points,). The offset is the discrete log mass minus
            the transport's log Jacobian. They are `(inf, -inf)` where the transport cannot be inverted.
        """
        squared_radius, log_offset = np.zeros((2, len(points)))

        def invert_rows(rows: slice) -> None:
            whitened, log_jacobian = self.transport.inverse(points[rows, : self.size])
            squared_radius[rows], log_offset[rows] = compute_squared_norms(whitened), -log_jacobian

        map_on_cores(invert_rows, self._split_rows(len(points)))
        if self.discrete_factors is not None:
            min_weight = self._get_min_logistic_weight(tails)
            log_offset += self.discrete_factors.compute_log_masses(points[:, self.size :], min_weight).sum(1)
        is_invalid = ~np.isfinite(squared_radius) | np.isnan(log_offset)
        return np.where(is_invalid, np.inf, squared_radius), np.where(is_invalid, -np.inf, log_offset)

    def get_centre(self) -> Array:
        """Return the transport's image of zero, followed by the rounded discrete locations."""
        factors = self.discrete_factors
        discrete_centre = np.zeros(0) if factors is None else np.round(factors.location)
        return np.concatenate([self._continuous_centre, discrete_centre])

    def whiten(self, points: Array) -> Array:
        """Invert the transport on the continuous coordinates, and standardise the discrete ones."""
        whitened = self.transport.inverse(points[:, : self.size])[0]
        if (factors := self.discrete_factors) is None:
            return whitened
        sd = COMPONENT_CONFIG.sd_per_logistic_scale * factors.scale
        return np.hstack([whitened, (points[:, self.size :] - factors.location) / sd])

    @cached_property
    def _continuous_centre(self) -> Array:
        return self.transport.forward(np.zeros((1, self.size)))[0][0]

    def _get_min_logistic_weight(self, tails: StudentTMixing) -> float:
        assert self.discrete_factors is not None
        tail_count = min(tails.fraction, COMPONENT_CONFIG.max_discrete_tail_count)
        return tail_count / len(self.discrete_factors.table_start)

    def _split_rows(self, row_count: int) -> list[slice]:
        return split_into_slices(row_count, COMPONENT_CONFIG.chunk_element_count // max(self.size, 1))


@dataclass(frozen=True, eq=False)
class DefensiveComponent:
    """A wide Student t that covers all the fitted components, and the minor modes between and beyond them.

    Attributes:
        component: The location and scale of the Student t.
        weight: Its mixture weight. The default is empirical.
    """

    component: MixtureComponent
    weight: float = 0.3

    def sample(self, count: int, rng: Rng) -> Array:
        return self.component.sample(count, rng, STUDENT_T_TAILS)

    def compute_weighted_log_density(self, points: Array) -> Array:
        return np.log(self.weight) + self.component.log_density(points, STUDENT_T_TAILS)


@dataclass(frozen=True, eq=False)
class Mixture:
    """A mixture distribution over flat unconstrained points.

    Attributes:
        components: In decreasing order of weight. The first is the main component.
        weights: Shape (components,), summing to one.
        tails: The distribution of the inputs of every component's transport.
        label_symmetry: Set if q covers only the canonical one of several equivalent labellings.
        defensive_component: If set, `components` have a total weight of one minus its weight.
    """

    components: tuple[MixtureComponent, ...]
    weights: Array
    tails: StudentTMixing = GAUSSIAN_TAILS
    label_symmetry: LabelSymmetry | None = None
    defensive_component: DefensiveComponent | None = None

    @classmethod
    def from_component(cls, component: MixtureComponent) -> Self:
        return cls((component,), np.ones(1))

    @property
    def has_blocks(self) -> bool:
        return len(self.components) == 1 and isinstance(
            self.components[0].base_distribution, BlockApproximation
        )

    def with_main_component(self, component: MixtureComponent) -> Self:
        return replace(self, components=(component, *self.components[1:]))

    def with_transport(self, transport: Transport) -> Self:
        """Replace the main component's transport, and discard its `base_distribution`."""
        return self.with_main_component(
            replace(self.components[0], transport=transport, base_distribution=None)
        )

    def canonicalize_labels(self, points: Array) -> Array:
        """Permute each point into the labelling that q covers."""
        return points if self.label_symmetry is None else self.label_symmetry.canonicalize_labels(points)

    def relabel_for_output(self, points: Array) -> Array:
        """Return canonically labelled points, or randomly labelled ones if the labellings are connected."""
        if self.label_symmetry is not None and self.label_symmetry.is_connected:
            return self.label_symmetry.randomize_labels(points)
        return self.canonicalize_labels(points)

    def restrict_to_canonical_labels(self, points: Array, log_p: Array) -> Array:
        """Return `log_p`, with -inf for the points that are not canonically labelled."""
        if self.label_symmetry is None:
            return log_p
        return np.where(self.label_symmetry.is_canonical(points), log_p, -np.inf)

    def sample(self, count: int, rng: Rng) -> Array:
        points = self._sample_components(count, rng)
        if self.defensive_component is not None:
            is_defensive = rng.random(count) < self.defensive_component.weight
            points[is_defensive] = self.defensive_component.sample(int(is_defensive.sum()), rng)
        return points

    def log_density(self, points: Array) -> Array:
        terms = self.compute_component_log_densities(points)
        return self.add_defensive_log_density(
            points, terms[0] if len(terms) == 1 else log_sum_exp(terms, axis=0)
        )

    def compute_component_log_densities(self, points: Array) -> Array:
        """Return log weight plus log density, of shape (components, points)."""
        if (gaussians := self._stacked_gaussians) is not None:
            shifts, inverses, log_jacobians = gaussians
            squared_radii = np.fmin(compute_squared_norms((points - shifts) @ inverses), np.inf)
            log_densities = self.tails.log_density(squared_radii, points.shape[1]) - log_jacobians
        else:
            log_densities = np.array(
                [component.log_density(points, self.tails) for component in self.components]
            )
        return np.log(self.weights)[:, None] + log_densities

    def add_defensive_log_density(self, points: Array, fitted_log_density: Array) -> Array:
        """Return log q, given `fitted_log_density`: that of the mixture of `components` alone."""
        if self.defensive_component is None:
            return fitted_log_density
        return np.logaddexp(
            np.log1p(-self.defensive_component.weight) + fitted_log_density,
            self.defensive_component.compute_weighted_log_density(points),
        )

    @cached_property
    def _stacked_gaussians(self) -> tuple[Array, Array, Array] | None:
        """The shifts, transposed inverse factors and log Jacobians, if all components are small Gaussians."""
        gaussians = [
            layers[0]
            for component in self.components
            if component.base_distribution is component.discrete_factors is None
            and len(layers := component.transport.layers) == 1
            and isinstance(layers[0], Gaussian)
        ]
        if (
            not 2 < len(gaussians) == len(self.components)
            or len(gaussians[0].shift) > MAX_GLOBAL_PROPOSAL_DIMENSION
        ):
            return None
        return (
            np.array([[gaussian.shift] for gaussian in gaussians]),
            np.array([gaussian.inverse_factor.T for gaussian in gaussians]),
            np.array([[gaussian.log_jacobian] for gaussian in gaussians]),
        )

    def _sample_components(self, count: int, rng: Rng) -> Array:
        if len(self.components) == 1:
            return self.components[0].sample(count, rng, self.tails)
        assignments = rng.choice(len(self.components), count, p=self.weights)
        points = np.empty((count, len(self.components[0].get_centre())))
        for index in np.unique(assignments):
            is_assigned = assignments == index
            points[is_assigned] = self.components[index].sample(np.sum(is_assigned), rng, self.tails)
        return points
