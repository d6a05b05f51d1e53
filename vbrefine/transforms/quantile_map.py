"""A triangular map that gives some coordinates tabulated marginals, and lets the others depend on them.

Each tabulated coordinate is a piecewise linear function of a standard normal (inverse transform sampling),
so it can have several modes or a plateau. Its density is not smooth: samplers move it by Metropolis steps,
and HMC holds it fixed.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vbrefine.arrays import Array
from vbrefine.protocols import Pullback
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.transport import Transport

# Rows of knots are searched as one array, this far apart. Inputs are clipped to half of it for the search.
ROW_SPACING = 1000.0


@dataclass(frozen=True, eq=False)
class QuantileMap:
    """Beyond the end knots, a coordinate is extrapolated linearly, with a constant effect on the others."""

    indices: Array  # (tabulated,) flat indices
    input_knots: Array  # (tabulated, knot): increasing standard normal quantiles
    output_knots: Array  # (tabulated, knot): increasing
    dependent_indices: Array  # (dependent,) flat indices
    dependent_centres: Array  # (dependent,): the values about which they are scaled
    shifts: Array  # (tabulated, knot, dependent)
    log_scales: Array  # (tabulated, knot, dependent)
    is_optional: bool = False  # it adds only short, smooth tails, which HMC reaches without it

    def forward(self, inputs: Array) -> tuple[Array, Array, Pullback]:
        normals = inputs[:, self.indices]
        keys = np.clip(normals, -ROW_SPACING / 2, ROW_SPACING / 2) + self._row_offsets
        knot_count = self.input_knots.shape[1]
        cells = self._search_keys.searchsorted(keys) - knot_count * np.arange(len(self.indices))
        values, log_jacobian, shift, scale = self._interpolate(
            normals, cells, self.input_knots, self.output_knots
        )
        outputs, centres = inputs.copy(), self.dependent_centres
        outputs[:, self.indices] = values
        outputs[:, self.dependent_indices] = (
            centres + shift + scale * (inputs[:, self.dependent_indices] - centres)
        )

        def pullback(gradient: Array) -> Array:
            pulled = gradient.copy()
            pulled[:, self.dependent_indices] *= scale
            pulled[:, self.indices] = -normals  # the score of an exact table; no sampler integrates it
            return pulled

        return outputs, log_jacobian, pullback

    def inverse(self, outputs: Array) -> tuple[Array, Array]:
        values = outputs[:, self.indices]
        cells = np.transpose(
            [knots.searchsorted(row) for knots, row in zip(self.output_knots, values.T, strict=True)]
        )
        normals, log_jacobian, shift, scale = self._interpolate(
            values, cells, self.output_knots, self.input_knots
        )
        inputs, centres = outputs.copy(), self.dependent_centres
        inputs[:, self.indices] = normals
        inputs[:, self.dependent_indices] = (
            centres + (outputs[:, self.dependent_indices] - centres - shift) / scale
        )
        return inputs, log_jacobian

    @cached_property
    def _row_offsets(self) -> Array:
        return ROW_SPACING * np.arange(len(self.indices))

    @cached_property
    def _search_keys(self) -> Array:
        return (self.input_knots + self._row_offsets[:, None]).ravel()

    @cached_property
    def _log_slopes(self) -> Array:
        return np.log(np.diff(self.output_knots) / np.diff(self.input_knots))

    def _interpolate(self, values: Array, upper: Array, source: Array, image: Array) -> tuple[Array, ...]:
        """Map `values`, of shape (point, tabulated), whose next knot in `source` has the index `upper`.

        Returns their images, the forward log Jacobian, and the dependent coordinates' shifts and scales.
        """
        rows, upper = np.arange(len(self.indices)), np.clip(upper, 1, source.shape[1] - 1)
        lower = upper - 1
        fractions = (values - source[rows, lower]) / (source[rows, upper] - source[rows, lower])
        images = image[rows, lower] + fractions * (image[rows, upper] - image[rows, lower])
        weights = np.clip(fractions, 0, 1)[..., None]
        shift, log_scale = (
            np.sum((1 - weights) * table[rows, lower] + weights * table[rows, upper], axis=1)
            for table in (self.shifts, self.log_scales)
        )
        return (
            images,
            self._log_slopes[rows, lower].sum(axis=1) + log_scale.sum(axis=1),
            shift,
            np.exp(log_scale),
        )


def get_tabulated_indices(transport: Transport) -> Array:
    """Return the flat indices that a `QuantileMap` in `transport` tabulates, if it has one."""
    return next(
        (layer.indices for layer in transport.layers if isinstance(layer, QuantileMap)), np.zeros(0, int)
    )


def decouple_coordinates(gaussian: Gaussian, indices: Array) -> Gaussian:
    """Return the Gaussian that is the identity on `indices`, and elsewhere has the covariance given those."""
    if not len(indices):
        return gaussian
    shift, scale, directions = gaussian.shift.copy(), gaussian.scale.copy(), gaussian.directions.copy()
    shift[indices], scale[indices], directions[:, indices] = 0, 1, 0
    if not len(directions):
        return replace(gaussian, shift=shift, scale=scale)
    basis, triangle = np.linalg.qr(directions.T)
    eigenvalues, vectors = np.linalg.eigh((triangle * (gaussian.singular_values**-2.0 - 1)) @ triangle.T)
    return Gaussian(shift, scale, (basis @ vectors).T, np.maximum(1 + eigenvalues, 1e-24) ** -0.5)
