"""The distinct modes found so far, and the label symmetry, if any, that makes copies of them."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng, compute_squared_norms, normalize_log_weights
from vbrefine.distributions.mixture import NEGLIGIBLE_LOG_MASS, Mixture, MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.modes.connectivity import are_connected
from vbrefine.modes.label_switching import SYMMETRY_TEST_DRAW_COUNT, find_label_symmetry
from vbrefine.modes.omitted_mass import Extension, find_omitted_mass
from vbrefine.modes.scored_fit import ScoredFit
from vbrefine.modes.symmetry import are_labellings_connected, has_label_dependent_deterministic
from vbrefine.transforms.label_symmetry import LabelSymmetry
from vbrefine.transforms.transport import TransformedDensity

logger = logging.getLogger(__name__)


class IdentityConfig(NamedTuple):
    """When two points, or two fits, belong to the same mode. The values are empirical."""

    max_coordinate: float = 3.0  # in sd of the fit
    # A squared whitened radius is near the centre below both of these functions of the dimension.
    low_dimension_radius_offset: float = 2.0
    radius_offset: float = 8.0
    radius_slope: float = 0.25
    retry_precision: float = 4.0  # a start repeats an earlier one within that radius divided by this
    divergence_draw_count: int = 32
    # Fits differ if their KL divergence, in nats, exceeds the offset plus the slope times the dimension.
    divergence_offset: float = 0.8
    divergence_slope: float = 0.25
    max_tabulated_log_weight: float = 3.0  # nats above the typical weight
    max_gain_error: float = 1.0  # nats of error in an estimate of the mass that a table adds


IDENTITY = IdentityConfig()
# The weight that follows the estimated masses, and that shared equally, as the estimates are noisy.
MASS_WEIGHT, UNIFORM_WEIGHT = 0.8, 0.2


def is_near_centre(whitened: Array) -> Any:
    """Return whether a whitened point, or each row, is nearer to the centre than most of the fit's draws.

    Every test of whether two things are the same mode is built on this.
    """
    size = whitened.shape[-1]
    limit = min(
        size + IDENTITY.low_dimension_radius_offset, IDENTITY.radius_offset + IDENTITY.radius_slope * size
    )
    return (np.vecdot(whitened, whitened) < limit) & (np.abs(whitened).max(axis=-1) < IDENTITY.max_coordinate)


def _contains(component: MixtureComponent, point: Array) -> bool:
    return is_near_centre(component.whiten(point[None])[0])


class KnownModes:
    def __init__(self, evaluator: DensityEvaluator, rng: Rng) -> None:
        self.evaluator, self.rng = evaluator, rng
        self.fits: list[ScoredFit] = []
        self.label_symmetry: LabelSymmetry | None = None
        self.permuted_starts: list[Array] = []  # images of the modes under an inexact symmetry
        self.extensions: dict[ScoredFit, Extension] = {}  # of the fits that have been scanned
        self.overflow_index: int | None = None  # a coordinate along which the log density rises to +inf
        self._connections: dict[frozenset[ScoredFit], bool] = {}
        self._tried_starts: list[Array] = []
        self._is_symmetry_refuted = False

    def build_mixture(self) -> Mixture:
        fits, symmetry = self.get_significant_fits(), self.label_symmetry
        masses = np.fmax(
            normalize_log_weights(np.array([fit.log_mass + self._get_gain(fit) for fit in fits])), 0
        )
        weights = MASS_WEIGHT * masses + UNIFORM_WEIGHT / len(fits)
        if symmetry is not None:
            is_connected = are_labellings_connected(self.evaluator, symmetry, fits, masses)
            is_connected = is_connected or has_label_dependent_deterministic(
                self.evaluator, symmetry, fits[0]
            )
            symmetry = replace(symmetry, is_connected=is_connected)
        components = tuple(self._get_extended_component(fit) for fit in fits)
        return Mixture(components, weights / weights.sum(), label_symmetry=symmetry)

    def get_significant_fits(self) -> list[ScoredFit]:
        """Return the fits whose mass may not be negligible, the heaviest first."""
        best, *others = sorted(self.fits, key=lambda fit: -fit.log_mass - self._get_gain(fit))
        min_log_mass = best.log_mass + self._get_gain(best) - NEGLIGIBLE_LOG_MASS
        others = [fit for fit in others if fit.max_log_mass + self._get_gain(fit) > min_log_mass]
        # Chains reach what no barrier separates from the best fit, so there an optimistic mass is not needed.
        return [best] + [
            fit
            for fit in others
            if fit.log_mass + self._get_gain(fit) > min_log_mass or not self._are_connected(best, fit)
        ]

    def get_modes(self) -> list[ScoredFit]:
        """Return the heaviest significant fit of each mode. Fits on one ridge or funnel share a mode."""
        groups: list[list[ScoredFit]] = []
        for fit in self.get_significant_fits():
            joined = (group for group in groups if self._are_connected(self._get_nearest(group, fit), fit))
            if (group := next(joined, None)) is None:
                groups.append([fit])
            else:
                group.append(fit)
        return [group[0] for group in groups]

    def count_modes(self) -> int:
        """Return the number of separately fitted modes or, if more, that of the best fit's tables."""
        modes = self.get_modes()
        return max(len(modes), self.extensions[modes[0]].mode_count if modes[0] in self.extensions else 1)

    @staticmethod
    def _get_nearest(fits: list[ScoredFit], fit: ScoredFit) -> ScoredFit:
        whitened = fit.component.whiten(np.array([other.component.get_centre() for other in fits]))
        return fits[int(np.argmin(compute_squared_norms(whitened)))]

    def _are_connected(self, heavier: ScoredFit, lighter: ScoredFit) -> bool:
        evaluator = self.evaluator
        if evaluator.surrogate is not None or evaluator.layout.discrete_size:
            return False  # the path needs gradients
        if (key := frozenset([heavier, lighter])) not in self._connections:
            ends = heavier.component.whiten(
                np.array([fit.component.get_centre() for fit in (heavier, lighter)])
            )
            density = TransformedDensity(evaluator, heavier.component.transport)
            self._connections[key] = are_connected(density, *ends)
        return self._connections[key]

    def extend(self, fit: ScoredFit) -> list[Array]:
        """Scan `fit` for the mass that it omits, and drop the fits that its extension covers.

        Returns the points at which the scan found modes that need fits of their own.
        """

        def is_excluded(points: Array) -> Array:
            symmetry = self.label_symmetry
            return np.zeros(len(points), bool) if symmetry is None else ~symmetry.is_canonical(points)

        with self.evaluator.ignore_nonfinite_gradients():
            extension = find_omitted_mass(self.evaluator, fit.component, is_excluded, self.rng)
        if extension.component is not None:
            # The scan measures from the density at the fit's mean, which is far too low between two modes.
            scored = ScoredFit.from_component(extension.component, self.evaluator, False, self.rng)
            max_gain = max(scored.log_mass - fit.log_mass, 0) + IDENTITY.max_gain_error
            extension = extension._replace(log_mass_gain=min(extension.log_mass_gain, max_gain))
            if self._detect_overflow(scored):
                extension = Extension(None, 0.0, [])
        self.extensions[fit] = extension
        self._drop_fits(lambda other: self._covers(fit, other.draws, other.log_p))
        return self.extensions[fit].starts

    def _detect_overflow(self, new: ScoredFit) -> bool:
        """Return whether `new` would displace every fit by an overflow. If so, set `overflow_index`."""
        best = max(self.fits, key=lambda fit: fit.log_mass, default=new)
        if not new.log_mass > best.log_mass + NEGLIGIBLE_LOG_MASS:
            return False
        if (index := new.find_overflow_index(self.evaluator, best)) is None:
            return False
        logger.debug("rejected a fit: the log density rises to +inf along coordinate %d", index)
        self.overflow_index = index
        return True

    def is_tabulated(self, point: Array) -> bool:
        """Return whether the extension of some fit already has its due density at `point`."""
        extended = filter(self._is_extended, self.fits)
        points = self.canonicalize_labels(point)[None]
        return any(self._covers(fit, points, self.evaluator.density(points)) for fit in extended)

    def _drop_fits(self, is_redundant: Callable[[ScoredFit], bool]) -> None:
        """An extended fit is kept, as it stands for mass far from its own draws."""
        self.fits = [fit for fit in self.fits if self._is_extended(fit) or not is_redundant(fit)]

    def _is_extended(self, fit: ScoredFit) -> bool:
        return self._get_extended_component(fit) is not fit.component

    def _covers(self, fit: ScoredFit, points: Array, log_p: Array) -> bool:
        """Return whether most of `points` have ordinary importance weights under the extension of `fit`."""
        if fit not in self.extensions or (component := self.extensions[fit].component) is None:
            return False
        ratios = np.where(np.isfinite(log_p), log_p - component.log_density(points), -np.inf)
        # The weights at the fit's own draws are no guide if the table has moved its mass to a heavier mode.
        typical = fit.log_mass + self._get_gain(fit)
        typical += np.clip(
            np.median(fit.log_p - component.log_density(fit.draws)) - typical, 0, IDENTITY.max_gain_error
        )
        return bool(np.mean(ratios < typical + IDENTITY.max_tabulated_log_weight) > 0.5)

    def _get_gain(self, fit: ScoredFit) -> float:
        return self.extensions[fit].log_mass_gain if fit in self.extensions else 0.0

    def _get_extended_component(self, fit: ScoredFit) -> MixtureComponent:
        """The fit remains the base distribution, so that the fit stage reports the family's own draws."""
        if fit not in self.extensions or (component := self.extensions[fit].component) is None:
            return fit.component
        return replace(component, base_distribution=fit.component)

    def add(self, new: ScoredFit) -> None:
        """Add a fit unless a better one covers it, drop those that it supersedes, and look for a symmetry."""
        if self._detect_overflow(new):
            return
        if any(
            (fit.median_log_ratio > new.median_log_ratio and fit.covers(new))
            or self._covers(fit, new.draws, new.log_p)
            for fit in self.fits
        ):
            logger.debug("a better fit covers the new one")
            return
        self._drop_fits(partial(_supersedes, new))
        self.fits.append(new)
        draws, compute_density = (
            new.draws[np.isfinite(new.log_p)],
            self.evaluator.compute_approximate_log_density,
        )
        if self.label_symmetry is not None:
            self._verify_symmetry(draws[:SYMMETRY_TEST_DRAW_COUNT], compute_density)
        elif len(draws) > SYMMETRY_TEST_DRAW_COUNT and not self._is_symmetry_refuted:
            self.label_symmetry, images = find_label_symmetry(self.evaluator.layout, compute_density, draws)
            self.permuted_starts += images
            if self.evaluator.surrogate is not None:  # its coreset may lack the few rows that fix a label
                self._verify_symmetry(draws[:1], self.evaluator.density)
            if self.label_symmetry is not None:
                logger.debug("found a label symmetry; earlier modes will be found again in one labelling")
                self.fits, self._tried_starts = [new], []

    def canonicalize_labels(self, point: Array) -> Array:
        return (
            point if self.label_symmetry is None else self.label_symmetry.canonicalize_labels(point[None])[0]
        )

    def contains_point(self, point: Array) -> bool:
        """Return whether a fit contains `point`.

        One so wide that it contains another's centre does not count.
        """
        points = np.array(
            [self.canonicalize_labels(point), *(fit.component.get_centre() for fit in self.fits)]
        )
        masks = [is_near_centre(fit.component.whiten(points)) for fit in self.fits]
        return any(is_near[0] and sum(is_near[1:]) <= 1 for is_near in masks)

    def register_start(self, start: Array) -> bool:
        """Record `start`, and return whether it repeats an earlier one, as the neck of a funnel does."""
        self._verify_symmetry(start[None], self.evaluator.compute_approximate_log_density)
        whiten, canonical = self.get_significant_fits()[0].component.whiten, self.canonicalize_labels(start)
        differences = (
            np.diff(whiten(np.array([tried, canonical])), axis=0)[0] for tried in self._tried_starts
        )
        if any(is_near_centre(IDENTITY.retry_precision * difference) for difference in differences):
            return True
        self._tried_starts.append(canonical)
        return False

    def is_new(self, component: MixtureComponent) -> bool:
        """Return whether no fit of similar width contains its centre.

        A narrow mode inside a wide fit is new.
        """
        continuous = MixtureComponent(component.size, component.transport)
        draws = continuous.sample(IDENTITY.divergence_draw_count, self.rng)
        centre = self.canonicalize_labels(component.get_centre())
        for fit in self.fits:
            if _contains(fit.component, centre):
                other = MixtureComponent(component.size, fit.component.transport)
                divergence = np.mean(continuous.log_density(draws) - other.log_density(draws))
                is_similar = (
                    divergence < IDENTITY.divergence_offset + IDENTITY.divergence_slope * component.size
                )
                if is_similar or np.any(centre != component.get_centre()):
                    return False
        return True

    def _verify_symmetry(self, points: Array, compute_density: Callable[[Array], Array]) -> None:
        """A constraint on one component breaks the symmetry at only some points."""
        symmetry = self.label_symmetry
        if symmetry is not None and len(points) and not symmetry.preserves_density(compute_density, points):
            logger.debug("the label symmetry does not hold everywhere")
            self.label_symmetry, self._is_symmetry_refuted, self._tried_starts = None, True, []


def _supersedes(new: ScoredFit, old: ScoredFit) -> bool:
    """A poorer fit adds nothing if the new one covers it, or is far better and lies within it."""
    if old.median_log_ratio < new.median_log_ratio - NEGLIGIBLE_LOG_MASS:
        return _contains(old.component, new.component.get_centre())
    return old.median_log_ratio < new.median_log_ratio and new.covers(old)
