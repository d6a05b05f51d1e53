"""Approximates the log density by a quadratic in the predictors: a Gaussian site for each row.

The site is a secant of the score over about one posterior standard deviation, which estimates the expected
curvature and gradient. It is exact for a Gaussian term. Predictors that share no term are displaced together.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from vbrefine.arrays import Array
from vbrefine.latent.ordering import colour_graph
from vbrefine.target.latent_structure import LatentStructure
from vbrefine.target.shared_pattern import replace_data


class SiteConfig(NamedTuple):
    """The values are empirical."""

    max_colour_count: int = 32  # each costs two gradients for each set of sites
    tolerance: float = 1e-6  # relative; a smaller change in an entry is rounding error
    ratio_decimals: int = 5
    probe_scale: float = 0.3  # of the perturbations that show how the sites depend on the hyperparameters
    max_scan_doubling_count: int = 12


SITES = SiteConfig()


@dataclass(frozen=True, eq=False)
class Expansion:
    """Where the sites are fitted.

    Attributes:
        hyperparameters: At which the precision matrix is known to be positive definite.
        centres: Of each predictor, or of shape (point, predictor) for the points' own sites.
        steps: Half the width of each secant.
        damping: The fraction of each row's off-diagonal magnitudes that is added to its diagonal.
        newton_step_count: How often the centres are moved to the conditional mean at other hyperparameters.
    """

    hyperparameters: Array
    centres: Array
    steps: Array
    damping: float = 0.0
    newton_step_count: int = 0


class EntryClasses(NamedTuple):
    """Each entry is a constant times the weight of its class. Class 0 has weight 1."""

    constants: Array
    indices: Array
    representatives: Array  # for each other class, an entry whose value over its constant is the weight


class SitePattern:
    """The sites' entries as one vector: the precisions in the pattern's order, then the linear terms.

    Raises:
        NotImplementedError: Too many predictors share a term.
    """

    def __init__(self, pattern: sparse.csr_array) -> None:
        self.pattern, coordinates = pattern, pattern.tocoo()
        self.rows, self.columns = coordinates.row, coordinates.col
        self.diagonal = np.flatnonzero(self.rows == self.columns)
        self.transposed = np.lexsort((self.rows, self.columns))
        degrees = np.diff(pattern.indptr)
        self.uncoupled_diagonal = self.diagonal[degrees == 1]
        if degrees.max() > SITES.max_colour_count:
            raise NotImplementedError(f"a predictor shares terms with {degrees.max() - 1} others")
        self.colours = colour_graph(pattern @ pattern, degrees > 1, len(degrees))
        self.colour_count = self.colours.max() + 1

    @cached_property
    def _signs(self) -> Array:
        masks = self.colours == np.arange(self.colour_count)[:, None]
        return np.vstack([masks, -1.0 * masks])

    def to_matrix(self, precisions: Array) -> sparse.csr_array:
        return replace_data(self.pattern, precisions)

    def compute_entries(
        self, structure: LatentStructure, expansion: Expansion, hyperparameters: Array
    ) -> Array:
        """Return the entries, of shape (point, entry), with one row for each row of `hyperparameters`."""
        precisions, scores = self._compute_secants(
            structure, expansion.centres, expansion.steps, hyperparameters
        )
        if len(self.uncoupled_diagonal) < len(self.rows):
            precisions = (precisions + precisions[:, self.transposed]) / 2
        precisions[:, self.uncoupled_diagonal] = np.maximum(precisions[:, self.uncoupled_diagonal], 0)
        starts = self.pattern.indptr[:-1]
        if expansion.damping:
            magnitudes = np.add.reduceat(np.abs(precisions), starts, axis=1) - precisions[:, self.diagonal]
            precisions[:, self.diagonal] += expansion.damping * magnitudes
        products = precisions * expansion.centres.take(self.columns, axis=-1)
        if len(starts) < len(self.rows):
            products = np.add.reduceat(products, starts, axis=1)
        return np.hstack([precisions, scores + products])

    def classify_entries(self, structure: LatentStructure, expansion: Expansion) -> EntryClasses:
        """Group the entries that change in proportion when the hyperparameters do."""
        reference = expansion.hyperparameters
        offsets = SITES.probe_scale * np.random.default_rng(0).standard_normal((3, len(reference)))
        offsets[0] = 0
        entries = self.compute_entries(structure, expansion, reference + offsets)
        entries = np.where(np.isfinite(entries), entries, entries[0])
        roots = np.sqrt(np.abs(entries[0, self.diagonal]))
        scales = np.abs(entries[0]) + np.append(roots[self.rows] * roots[self.columns], roots)
        varying = np.flatnonzero(np.ptp(entries, axis=0) > SITES.tolerance * scales)
        constants, indices = entries[0], np.zeros(len(scales), int)
        magnitudes = entries[np.abs(entries[:, varying]).argmax(axis=0), varying]
        ratios = np.round(entries[:, varying] / magnitudes, SITES.ratio_decimals)
        _, representatives, classes = np.unique(
            [1, np.e, np.pi] @ ratios, return_index=True, return_inverse=True
        )
        constants[varying], indices[varying] = magnitudes, classes + 1
        return EntryClasses(constants, indices, varying[representatives])

    def inspect_curvature(self, structure: LatentStructure, expansion: Expansion) -> tuple[bool, bool]:
        """Return whether the density is quadratic in the predictors, and whether it is concave in them.

        The test is numerical, at displacements of up to thousands of steps.
        """
        hyperparameters, steps = expansion.hyperparameters[None], expansion.steps
        (reference,), _ = self._compute_secants(structure, expansion.centres, steps, hyperparameters)
        tolerances = SITES.tolerance * (np.abs(reference) + 1 / (steps[self.rows] * steps[self.columns]))
        is_quadratic = True
        for distance in np.outer(1.5 * 2.0 ** np.arange(SITES.max_scan_doubling_count), [1, -1]).ravel():
            centres = expansion.centres + distance * steps
            (precisions,), _ = self._compute_secants(
                structure, centres, abs(distance) / 3 * steps, hyperparameters
            )
            has_changed = np.isfinite(precisions) & (np.abs(precisions - reference) > tolerances)
            is_quadratic &= not has_changed.any()
            is_negative = np.minimum(precisions, reference) < -tolerances
            if np.any(has_changed & ((self.rows != self.columns) | is_negative)):
                return False, False
        return is_quadratic, True

    def _compute_secants(
        self, structure: LatentStructure, centres: Array, steps: Array, hyperparameters: Array
    ) -> tuple[Array, Array]:
        """Return the score's negative slope at each entry of the pattern, and each predictor's mean score."""
        point_count, signs = len(hyperparameters), self._signs
        predictors = np.broadcast_to(centres[..., None, :] + signs * steps, (point_count, *signs.shape))
        scores = structure.compute_scores(
            hyperparameters.repeat(len(signs), axis=0), np.concatenate(predictors)
        )
        upper, lower = scores.reshape(point_count, 2, -1).swapaxes(0, 1)
        indices = self.colours[self.columns] * len(steps) + self.rows
        slopes = (lower - upper).take(indices, axis=1) / (2 * steps[self.columns])
        return slopes, (upper + lower).take(indices[self.diagonal], axis=1) / 2
